//! nginx with one worker: its rates of handshakes and of requests, and its memory.
//!
//! The client shares the machine and may be the slower side. So a rate is taken per second of the
//! worker's processor time, which is what the worker would reach with a core to itself.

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
use cfxctl::terminal::progress::Step;
use rustix::process::Pid;

use self::tls_load::{CONNECTIONS, HANDSHAKING_THREADS, Load};
use crate::goal::{Goal, Unit};
use crate::markdown;
use crate::results::Section;
use crate::usage::{self, Memory};
use crate::workshop::{POLL_INTERVAL, Workshop, document, interleave, run};

const ORIGINAL: &str = "/usr/sbin/nginx";
const CONFIGURATION: &str = include_str!("../../inputs/nginx.conf");
const NEW_KEY: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                       -subj /CN=localhost -keyout tls.key -out tls.crt";
const START_LIMIT: Duration = Duration::from_secs(20);
const PAIRS: usize = 7;
const HANDSHAKES_PER_THREAD: u32 = 125;
const REQUESTS_PER_CONNECTION: u32 = 500;

struct Rate {
    per_second: Paired,
    /// The share of the wall-clock time in which the original's worker ran.
    busy: f64,
}

pub fn measure(workshop: &Workshop) -> Section {
    let step = Step::start("Hardening and loading nginx");
    let mut section = Section::default();
    let servers = section.keep("nginx", harden_and_start(workshop));
    let mut rate = |row, load| section.keep(row, rate(servers.as_ref()?, load));
    let handshakes = rate("nginx, handshakes", Server::handshakes as fn(&Server) -> _);
    let requests = rate("nginx, requests", Server::requests);
    let memory = servers.as_ref().and_then(|servers| {
        let [original, hardened] =
            servers.each_ref().map(|it| Memory::of(it.worker, &workshop.path("nginx.out")));
        section.keep("nginx, memory", original.and_then(|original| Ok([original, hardened?])))
    });
    step.finish();

    let share = |rate: &Option<Rate>| Some(rate.as_ref()?.per_second.ratio?.median * 100.0);
    let growth = memory.map(|[original, ours]| (ours.peak - ours.translated_text) / original.peak);
    section.goals = vec![
        Goal::at_least(
            "nginx, full handshakes per second",
            50.0,
            Unit::Percent,
            share(&handshakes),
        ),
        Goal::at_least(
            "nginx, keep-alive requests per second",
            70.0,
            Unit::Percent,
            share(&requests),
        ),
        Goal::at_most("nginx, peak memory less translated text", 2.2, Unit::Times, growth),
    ];
    let mut rows = Vec::new();
    for (what, rate) in [("Full handshakes", handshakes), ("Keep-alive requests", requests)] {
        let busy = rate.as_ref().map(|it| format!(" (original {:.0}% busy)", it.busy * 100.0));
        let label = format!("{what} per second{}", busy.unwrap_or_default());
        rows.push(markdown::paired(&label, rate.map(|it| it.per_second).as_ref(), |it| {
            format!("{it:.0}")
        }));
    }
    rows.extend(memory.into_iter().flat_map(Memory::rows));
    let table = markdown::table(&["The worker's", "Original", "Hardened", "Ratio"], &rows);
    section.text = format!("### nginx\n\n{table}");
    section
}

/// The original, and a build that was verified with another key than it was analysed with.
fn harden_and_start(workshop: &Workshop) -> Result<[Server; 2]> {
    workshop.write("page", tls_load::PAGE)?;
    run(&mut workshop.command("openssl", NEW_KEY))?;
    let (port, arguments) = configure(workshop)?;
    let mut cfxctl = workshop.cfxctl(&format!(
        "harden --json --out nginx.out --secret-file tls.key --ready tcp:{port} --exercise"
    ))?;
    let ourselves = env::current_exe()?.display().to_string().replace('\'', r"'\''");
    cfxctl.args([&format!("'{ourselves}' exercise {port}"), "--", ORIGINAL]);
    let report: Report = document(cfxctl.args(arguments.split(' ')))?;
    run(&mut workshop.command("openssl", NEW_KEY))?;
    let verdict = workshop.verify(report.verification.verdict, "nginx.out", "")?;
    ensure!(verdict == Verdict::Protected, "the build leaks");
    workshop.settle()?;
    Ok([Server::start(workshop, ORIGINAL)?, Server::start(workshop, "nginx.out/bin/nginx")?])
}

/// A free port, and the arguments that make nginx listen there.
fn configure(workshop: &Workshop) -> Result<(u16, String)> {
    let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
    workshop.write(&format!("{port}.conf"), CONFIGURATION.replace("PORT", &port.to_string()))?;
    Ok((port, format!("-e stderr -p . -c {port}.conf")))
}

/// The first pair warms both servers up.
fn rate(servers: &[Server; 2], load: fn(&Server) -> Result<Burst>) -> Result<Rate> {
    let pairs = interleave(1 + PAIRS, Duration::ZERO, |is_hardened| {
        load(&servers[usize::from(is_hardened)])
    })?;
    let rates = pairs[1..].iter().map(|pair| pair.each_ref().map(|it| it.per_second));
    let busy = Spread::of(pairs[1..].iter().map(|[original, _]| original.busy));
    let measured = Paired::of(&Vec::from_iter(rates)).zip(busy);
    measured.map(|(per_second, busy)| Rate { per_second, busy: busy.median }).context("no load ran")
}

struct Burst {
    per_second: f64,
    busy: f64,
}

struct Server {
    load: Load,
    worker: Pid,
    _processes: ProcessGroup,
}

impl Server {
    fn start(workshop: &Workshop, program: &str) -> Result<Self> {
        let (port, arguments) = configure(workshop)?;
        let mut group =
            ProcessGroup::spawn(&mut workshop.command(workshop.path(program), &arguments))?;
        let master = Pid::from_raw(group.id().cast_signed()).context("nginx has no ID")?;
        let started = Instant::now();
        loop {
            let is_listening = Listeners::now()?.on_port(port).next().is_some();
            if let Some(worker) = descendants(master).pop().filter(|_| is_listening) {
                return Ok(Self { load: Load::new(port)?, worker: worker.pid, _processes: group });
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

    fn requests(&self) -> Result<Burst> {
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
