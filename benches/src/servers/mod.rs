//! TLS servers under load.
//!
//! The client shares the machine and may be the slower side. So a rate is taken per second of the
//! server's processor time, which is what it would reach with a core to itself.

pub mod databases;
pub mod nginx;
pub mod tls_load;

use std::env;
use std::net::{Ipv4Addr, TcpListener};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cfx_formats::cost::Paired;
use cfx_formats::listeners::Listeners;
use cfx_formats::report::{Report, Verdict};
use cfxctl::local::running::keeper::descendants;
use cfxctl::system::interrupt;
use cfxctl::system::janitor::ProcessGroup;
use rustix::process::{Pid, Signal, kill_process};

use self::tls_load::{CONNECTIONS, HANDSHAKING_THREADS, Load};
use crate::usage;
use crate::workshop::{POLL_INTERVAL, Workshop, document, interleave, run};

const NEW_KEY: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes \
                       -subj /CN=localhost -keyout tls.key -out tls.crt";
const PATIENCE: Duration = Duration::from_secs(20);
const PAIRS: usize = 7;
const HANDSHAKES_PER_THREAD: u32 = 125;
const REQUESTS_PER_CONNECTION: u32 = 500;

/// Its texts have `PORT` where the server listens.
pub struct Subject {
    pub program: &'static str,
    /// A shell script that runs once for each port.
    pub set_up: &'static str,
    /// Becomes `PORT.conf`.
    pub configuration: &'static str,
    pub arguments: &'static str,
    /// A shell command whose load grows with `COUNT`. `OURSELVES` is this program.
    pub client: &'static str,
    /// The `COUNT` of the analysis.
    pub analysed: u32,
}

/// A subject that is set up for a free port.
struct Site {
    port: u16,
    arguments: String,
    client: String,
}

impl Site {
    fn new(workshop: &Workshop, subject: &Subject) -> Result<Self> {
        let port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let fill = |text: &str| text.replace("PORT", &port.to_string());
        workshop.write(&fill("PORT.conf"), fill(subject.configuration))?;
        workshop.shell(&fill(subject.set_up))?;
        Ok(Self { port, arguments: fill(subject.arguments), client: fill(subject.client) })
    }

    fn client(&self, count: u32) -> Result<String> {
        let ourselves = env::current_exe()?.display().to_string().replace('\'', r"'\''");
        let client = self.client.replace("COUNT", &count.to_string());
        Ok(client.replace("OURSELVES", &format!("'{ourselves}'")))
    }
}

pub struct Rate {
    pub per_second: Paired,
    seconds_each: Paired,
    /// The share of the wall-clock time in which the original ran.
    busy: f64,
}

/// The original, and a build that was verified with another key than it was analysed with.
pub fn harden_and_start(workshop: &Workshop, subject: &Subject) -> Result<[Server; 2]> {
    let name = subject.program.rsplit('/').next().unwrap_or_default();
    workshop.write("page", tls_load::PAGE)?;
    run(&mut workshop.command("openssl", NEW_KEY))?;
    let site = Site::new(workshop, subject)?;
    let mut cfxctl = workshop.cfxctl(&format!(
        "harden --json --out {name}.out --secret-file tls.key --ready tcp:{} --exercise",
        site.port
    ));
    cfxctl.args([&site.client(subject.analysed)?, "--", subject.program]);
    let report: Report = document(cfxctl.args(site.arguments.split(' ')))?;
    run(&mut workshop.command("openssl", NEW_KEY))?;
    let verdict = workshop.verify(report.verification.verdict, &format!("{name}.out"), "")?;
    ensure!(verdict == Verdict::Protected, "the build leaks");
    // The build keeps the analysed site: it would take files at other paths for secret.
    let hardened = Server::start(workshop, site, &format!("{name}.out/bin/{name}"))?;
    let original = Server::start(workshop, Site::new(workshop, subject)?, subject.program)?;
    workshop.settle()?;
    Ok([original, hardened])
}

/// The first pair warms both servers up.
pub fn rate(servers: &[Server; 2], load: impl Fn(&Server) -> Result<Burst>) -> Result<Rate> {
    let pairs = interleave(1 + PAIRS, Duration::ZERO, |is_hardened| {
        load(&servers[usize::from(is_hardened)])
    })?;
    let paired = |figure: fn(&Burst) -> f64| {
        let figures = Vec::from_iter(pairs[1..].iter().map(|pair| pair.each_ref().map(figure)));
        Paired::of(&figures).context("no load ran")
    };
    Ok(Rate {
        per_second: paired(|it| it.per_second)?,
        seconds_each: paired(|it| it.per_second.recip())?,
        busy: paired(|it| it.busy)?.original.median,
    })
}

fn wait_until(what: &str, mut is_so: impl FnMut() -> Result<bool>) -> Result<()> {
    let started = Instant::now();
    while !is_so()? {
        ensure!(started.elapsed() < PATIENCE, "waited {PATIENCE:?} for {what}");
        interrupt::sleep(POLL_INTERVAL)?;
    }
    Ok(())
}

pub struct Burst {
    per_second: f64,
    busy: f64,
}

pub struct Server {
    site: Site,
    load: Load,
    master: Pid,
    processes: ProcessGroup,
}

impl Server {
    fn start(workshop: &Workshop, site: Site, program: &str) -> Result<Self> {
        let mut command = workshop.command(workshop.path(program), &site.arguments);
        let processes = ProcessGroup::spawn(&mut command)?;
        let master = Pid::from_raw(processes.id().cast_signed()).context("the server has no ID")?;
        let mut server = Self { load: Load::new(site.port)?, site, master, processes };
        wait_until(program, || {
            ensure!(server.processes.try_wait()?.is_none(), "{program} did not start");
            Ok(Listeners::now()?.on_port(server.site.port).next().is_some())
        })?;
        // Once it has answered, it has all its lasting processes.
        server.run_client(workshop, 1)?;
        Ok(server)
    }

    fn worker(&self) -> Pid {
        descendants(self.master).pop().map_or(self.master, |it| it.pid)
    }

    fn run_client(&self, workshop: &Workshop, count: u32) -> Result<()> {
        workshop.shell(&self.site.client(count)?)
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
        let lasting = descendants(self.master).len();
        let (before, started) = (usage::processor_time(self.master)?, Instant::now());
        load()?;
        wait_until("the sessions to end", || Ok(descendants(self.master).len() <= lasting))?;
        let spent = usage::processor_time(self.master)?.saturating_sub(before);
        let busy = spent.div_duration_f64(started.elapsed());
        Ok(Burst { per_second: f64::from(count) / spent.as_secs_f64(), busy })
    }
}

impl Drop for Server {
    /// If it were only killed, PostgreSQL would leave its shared memory behind.
    fn drop(&mut self) {
        if let Ok(None) = self.processes.try_wait() {
            let _ = kill_process(self.master, Signal::TERM);
            let _ = wait_until("the server to end", || Ok(self.processes.try_wait()?.is_some()));
        }
    }
}
