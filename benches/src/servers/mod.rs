//! TLS servers under load.
//!
//! The client shares the machine and may be the slower side. So a rate is taken per second of the
//! worker's processor time, which is what the worker would reach with a core to itself.

pub mod nginx;
pub mod tls_load;

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cfx_formats::cost::{Paired, Spread};
use cfx_formats::listeners::Listeners;
use cfx_formats::report::{Report, Verdict};
use cfxctl::local::running::keeper::descendants;
use cfxctl::system::interrupt;
use cfxctl::system::janitor::ProcessGroup;
use rustix::process::Pid;

use self::tls_load::{CONNECTIONS, HANDSHAKING_THREADS, Load};
use crate::usage;
use crate::workshop::{POLL_INTERVAL, Workshop, document, interleave, run};

const NEW_KEY: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                       -subj /CN=localhost -keyout tls.key -out tls.crt";
const START_LIMIT: Duration = Duration::from_secs(20);
const PAIRS: usize = 7;
const HANDSHAKES_PER_THREAD: u32 = 125;
const REQUESTS_PER_CONNECTION: u32 = 500;

pub struct Subject {
    /// In `/usr/sbin`.
    pub name: &'static str,
    /// With `PORT` where it listens.
    pub configuration: &'static str,
    /// Those before the configuration's path.
    pub arguments: &'static str,
    /// Whether a child process serves.
    pub has_worker: bool,
    /// For each of the client's threads, in the analysis.
    pub handshakes: u32,
}

pub struct Rate {
    pub per_second: Paired,
    /// The share of the wall-clock time in which the original's worker ran.
    busy: f64,
}

/// The original, and a build that was verified with another key than it was analysed with.
pub fn harden_and_start(workshop: &Workshop, subject: &Subject) -> Result<[Server; 2]> {
    let (name, original) = (subject.name, format!("/usr/sbin/{}", subject.name));
    workshop.write("page", tls_load::PAGE)?;
    run(&mut workshop.command("openssl", NEW_KEY))?;
    let (port, arguments) = configure(workshop, subject)?;
    let mut cfxctl = workshop.cfxctl(&format!(
        "harden --json --out {name}.out --secret-file tls.key --ready tcp:{port} --exercise"
    ))?;
    let ourselves = env::current_exe()?.display().to_string().replace('\'', r"'\''");
    cfxctl.args([
        &format!("'{ourselves}' exercise {port} {}", subject.handshakes),
        "--",
        &original,
    ]);
    let report: Report = document(cfxctl.args(arguments.split(' ')))?;
    run(&mut workshop.command("openssl", NEW_KEY))?;
    let verdict = workshop.verify(report.verification.verdict, &format!("{name}.out"), "")?;
    ensure!(verdict == Verdict::Protected, "the build leaks");
    workshop.settle()?;
    let start = |program: &str| Server::start(workshop, subject, program);
    Ok([start(&original)?, start(&format!("{name}.out/bin/{name}"))?])
}

/// A free port, and the arguments that make the server listen there.
fn configure(workshop: &Workshop, subject: &Subject) -> Result<(u16, String)> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    workshop
        .write(&format!("{port}.conf"), subject.configuration.replace("PORT", &port.to_string()))?;
    Ok((port, format!("{} {port}.conf", subject.arguments)))
}

/// The first pair warms both servers up.
pub fn rate(servers: &[Server; 2], load: fn(&Server) -> Result<Burst>) -> Result<Rate> {
    let pairs = interleave(1 + PAIRS, Duration::ZERO, |is_hardened| {
        load(&servers[usize::from(is_hardened)])
    })?;
    let rates = pairs[1..].iter().map(|pair| pair.each_ref().map(|it| it.per_second));
    let busy = Spread::of(pairs[1..].iter().map(|[original, _]| original.busy));
    let measured = Paired::of(&Vec::from_iter(rates)).zip(busy);
    measured.map(|(per_second, busy)| Rate { per_second, busy: busy.median }).context("no load ran")
}

pub struct Burst {
    per_second: f64,
    busy: f64,
}

pub struct Server {
    load: Load,
    worker: Pid,
    _processes: ProcessGroup,
}

impl Server {
    fn start(workshop: &Workshop, subject: &Subject, program: &str) -> Result<Self> {
        let (port, arguments) = configure(workshop, subject)?;
        let mut group =
            ProcessGroup::spawn(&mut workshop.command(workshop.path(program), &arguments))?;
        let master = Pid::from_raw(group.id().cast_signed()).context("the server has no ID")?;
        let started = Instant::now();
        loop {
            let is_listening = Listeners::now()?.on_port(port).next().is_some();
            let worker = descendants(master).pop().map(|it| it.pid);
            let worker = if subject.has_worker { worker } else { Some(master) };
            if let Some(worker) = worker.filter(|_| is_listening) {
                return Ok(Self { load: Load::new(port)?, worker, _processes: group });
            }
            let may_start = group.try_wait()?.is_none() && started.elapsed() < START_LIMIT;
            ensure!(may_start, "{program} did not start");
            interrupt::sleep(POLL_INTERVAL)?;
        }
    }

    fn handshakes(&self) -> Result<Burst> {
        let count = HANDSHAKES_PER_THREAD * HANDSHAKING_THREADS;
        self.time(count, || self.load.handshakes(HANDSHAKES_PER_THREAD))
    }

    pub fn requests(&self) -> Result<Burst> {
        let mut connections: Vec<_> =
            (0..CONNECTIONS).map(|_| self.load.connect()).collect::<Result<_>>()?;
        // The server's part of a handshake ends only before its first response.
        tls_load::requests(&mut connections, 1)?;
        let count = REQUESTS_PER_CONNECTION * CONNECTIONS;
        self.time(count, || tls_load::requests(&mut connections, REQUESTS_PER_CONNECTION))
    }

    fn time(&self, count: u32, load: impl FnOnce() -> Result<()>) -> Result<Burst> {
        let (before, started) = (usage::processor_time(self.worker)?, Instant::now());
        load()?;
        let spent = usage::processor_time(self.worker)?.saturating_sub(before);
        let busy = spent.div_duration_f64(started.elapsed());
        Ok(Burst { per_second: f64::from(count) / spent.as_secs_f64(), busy })
    }
}
