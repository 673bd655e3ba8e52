//! `cfxctl serve`: keeps guests running, and admits those that Kubernetes starts.
//!
//! It takes the same locks and writes the same records as any other `cfxctl`, and what it knows besides
//! only decides when it next looks. So it may end at any moment, and every command works beside it.

mod agenda;
mod guests;
mod metrics;
mod pods;
mod workloads;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, BufRead, Read};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use cfx_formats::document::Document;
use cfx_formats::enrollment::Health;
use cfx_formats::receipts::History;

use self::agenda::{Agenda, Subject};
use super::commands::arguments::Serve;
use super::deploy::Deployment;
use super::operator::Keyring;
use super::revision::Revision;
use super::state::event;
use super::{Error, Fleet};
use crate::guest::{Link, persist};
use crate::hosts;
use crate::system::interrupt;
use crate::terminal::{self, progress};

const WORKERS: usize = 32;
/// These look at recorded guests even while pods wait to be admitted.
const KEEPERS: usize = 2;
/// For each port. A client gets [`CLIENT_PATIENCE`] of one's time.
const RECEPTIONISTS: usize = 8;
const CLIENT_PATIENCE: Duration = Duration::from_secs(2);

/// How often the records are read, and QEMU's processes on this machine looked for.
const ROUND: Duration = Duration::from_secs(1);
/// How long values are used again, so that a thousand guests are not a thousand calls to a vault.
const VALUES_LIFETIME: Duration = Duration::from_secs(5);

/// With the time at which its values were read.
type Prepared = Option<(Instant, Arc<Deployment>)>;

struct Server {
    interval: Duration,
    json: bool,
    agenda: Agenda,
    keys: Mutex<Arc<Keyring>>,
    /// By revision.
    deployments: Mutex<BTreeMap<i64, Arc<Mutex<Prepared>>>>,
    deeds: AtomicU64,
    failures: AtomicU64,
}

pub fn serve(options: &Serve) -> Result<(), Error> {
    let fleet = Fleet::of_user()?;
    let _alone = fleet.state.lock_job("`serve` for this state")?;
    let server = &Server {
        interval: Duration::from_secs(options.interval.get().into()),
        json: options.json,
        agenda: Agenda::default(),
        keys: Arc::clone(&fleet.keys).into(),
        deployments: Mutex::default(),
        deeds: 0.into(),
        failures: 0.into(),
    };
    type Answer = fn(&Server, &Fleet, &TcpStream) -> Result<(), Error>;
    let ports: [(_, _, Answer); 2] =
        [(options.metrics, "metrics", metrics::answer), (options.listen, "pods", pods::answer)];
    let mut desks = Vec::new();
    for (address, what, answer) in ports {
        let Some(address) = address else { continue };
        let listener = listen(address)
            .map_err(|cause| Error::Unfit(format!("cannot listen on {address}: {cause}")))?;
        progress::line(format_args!("Listening for {what} on {}", listener.local_addr()?));
        for _ in 0..RECEPTIONISTS {
            desks.push((listener.try_clone()?, fleet.duplicate()?, answer));
        }
    }
    let workers = (0..WORKERS).map(|_| fleet.duplicate()).collect::<Result<Vec<_>, _>>()?;
    if let Err(lost) = fleet.state.check_whole() {
        progress::line(lost);
    }
    server.tell(&fleet, "began to serve");
    thread::scope(|scope| {
        for (listener, fleet, answer) in desks {
            // A client that fails is no concern of the fleet's.
            scope.spawn(move || receive(&listener, |client| drop(answer(server, &fleet, &client))));
        }
        for (index, fleet) in workers.into_iter().enumerate() {
            scope.spawn(move || server.work(fleet, index >= KEEPERS));
        }
        // A signal is the ordinary way to end this. Guests that are attested keep running.
        while interrupt::check().is_ok() {
            server.plan(&fleet).unwrap_or_else(|error| server.complain("the records", &error));
            let _ = interrupt::sleep(ROUND);
        }
    });
    Ok(())
}

/// Its `accept` gives up after a moment, so that signals are heeded.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    rustix::net::listen(&listener, 4096)?;
    let timeout = rustix::net::sockopt::Timeout::Recv;
    rustix::net::sockopt::set_socket_timeout(
        &listener,
        timeout,
        Some(4 * interrupt::POLL_INTERVAL),
    )?;
    Ok(listener)
}

/// Until a signal comes.
pub fn receive(listener: &TcpListener, mut answer: impl FnMut(TcpStream)) {
    while interrupt::check().is_ok() {
        match persist(Duration::MAX, || listener.accept()) {
            Ok((client, _)) => answer(client),
            // There may be no descriptor left.
            Err(_) => drop(interrupt::sleep(ROUND)),
        }
    }
}

/// The client's first line, of at most 4 KiB.
pub fn first_line(client: &TcpStream) -> io::Result<Vec<u8>> {
    let mut link = Link::over(hosts::as_stream(client.try_clone()?))?;
    link.deadline = Some(Instant::now() + CLIENT_PATIENCE);
    let mut line = Vec::new();
    io::BufReader::new(link.take(4096)).read_until(b'\n', &mut line)?;
    client.set_write_timeout(Some(CLIENT_PATIENCE))?;
    Ok(line)
}

impl Server {
    fn plan(&self, fleet: &Fleet) -> Result<(), Error> {
        let mut subjects = BTreeMap::new();
        for guest in fleet.state.guests(None)? {
            let is_news = guest.observed.health != Health::Down && guest.handle.is_local();
            let has_just_ended = is_news && guest.handle.is_up().is_ok_and(|is_up| !is_up);
            subjects.insert(Subject::Guest(guest.name), has_just_ended);
            subjects.insert(Subject::Workload(guest.workload), false);
        }
        self.agenda.review(subjects);
        lock(&self.deployments).retain(|_, slot| {
            slot.try_lock().map_or(true, |it| {
                it.as_ref().is_some_and(|(at, _)| at.elapsed() < VALUES_LIFETIME)
            }) || Arc::strong_count(slot) > 1
        });
        Ok(())
    }

    fn work(&self, mut fleet: Fleet, pods_first: bool) {
        while let Some((subject, mut care)) = self.agenda.take(pods_first) {
            care.due = Instant::now() + self.interval;
            let outcome = self.update_keys(&mut fleet).and_then(|()| match &subject {
                Subject::Guest(name) => guests::tend(self, &fleet, name, &mut care),
                Subject::Workload(path) => workloads::tend(self, &fleet, path, &mut care),
                Subject::Pod(pod) => pods::tend(self, &fleet, pod, &mut care),
            });
            outcome.unwrap_or_else(|error| self.complain(&subject, &error));
            self.agenda.give_back(subject, care);
        }
    }

    /// Another `cfxctl` may have rotated the key.
    fn update_keys(&self, fleet: &mut Fleet) -> Result<(), Error> {
        let mut keys = lock(&self.keys);
        if keys.is_outdated() {
            *keys = Keyring::of(&fleet.state)?.into();
        }
        fleet.keys = Arc::clone(&keys);
        Ok(())
    }

    /// One revision's slow command holds up no other's guests.
    fn deployment(&self, fleet: &Fleet, revision: i64) -> Result<Arc<Deployment>, Error> {
        let slot = Arc::clone(lock(&self.deployments).entry(revision).or_default());
        let mut slot = lock(&slot);
        if let Some((_, known)) = slot.as_ref().filter(|(at, _)| at.elapsed() < VALUES_LIFETIME) {
            return Ok(Arc::clone(known));
        }
        let deployment = Arc::new(Deployment::prepare(fleet, Revision::load(fleet, revision)?)?);
        *slot = Some((Instant::now(), Arc::clone(&deployment)));
        Ok(deployment)
    }

    /// Prints what it does, and adds that to the history. Neither failure may keep a guest down.
    fn tell(&self, fleet: &Fleet, what: impl Display) {
        self.deeds.fetch_add(1, Ordering::Relaxed);
        let event = event(format_args!("serve: {what}"));
        let _ = fleet.state.note(&event.what);
        let _ = match self.json {
            true => {
                History { events: vec![event] }.to_json_line().map(|it| terminal::write(&it)).ok()
            }
            false => Some(terminal::write(terminal::harmless(event.what + "\n").as_bytes())),
        };
    }

    fn complain(&self, subject: impl Display, error: &Error) {
        if interrupt::check().is_ok() {
            self.failures.fetch_add(1, Ordering::Relaxed);
            progress::line(format_args!("{subject}: {}", error.headline()));
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
