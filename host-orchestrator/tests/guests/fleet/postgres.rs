//! The presets of PgBouncer and PostgreSQL, hardened, in two guests, under load through all that may happen.

use std::collections::BTreeSet;
use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use rustix::process::{Signal, kill_process};

use super::serve::Daemon;
use super::service::{qemu_of, status};
use crate::image_builder::succeed;
use crate::project::Project;

const CERTIFICATE: &str = "openssl req -x509 -nodes -subj /CN=db -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
    -addext subjectAltName=DNS:host.cfx.internal,IP:127.0.0.1 -keyout production/tls.key -out production/tls.crt";

struct Site(Project);

impl Site {
    fn shell(&self, script: &str) {
        succeed(Command::new("sh").args(["-ec", script]).current_dir(&self.0.folder));
    }

    fn run(&self, arguments: &[&str], workload: &str) {
        let mut command = self.0.cfxctl(arguments);
        command.arg("--workload").arg(self.0.folder.join(workload)).stderr(Stdio::inherit());
        println!("{}", String::from_utf8_lossy(&succeed(&mut command)));
    }

    fn port(&self, guest: &str) -> u16 {
        status(&self.0, &["--recorded", guest])[0].ports[0].host
    }

    /// Returns what psql printed, whether or not the connection lasted.
    fn sql(&self, port: u16, script: &str) -> String {
        let mut psql = Command::new("psql");
        psql.args([
            "-XqAt",
            "-v",
            "ON_ERROR_STOP=1",
            &format!("postgres://postgres:secret@127.0.0.1:{port}/postgres"),
        ]);
        psql.env("PGSSLMODE", "verify-full").env("PGSSLROOTCERT", self.0.folder.join("trusted"));
        psql.env("PGCONNECT_TIMEOUT", "20")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null());
        let mut psql = psql.spawn().unwrap();
        let _ = psql.stdin.take().unwrap().write_all(script.as_bytes());
        String::from_utf8(psql.wait_with_output().unwrap().stdout).unwrap()
    }
}

#[test]
#[ignore = "two analyses under emulation"]
fn soak_no_acknowledged_write_is_lost_behind_a_proxy_whatever_happens() {
    let site = Site(Project::plain());
    for (preset, name) in [("postgres", "db"), ("pgbouncer", "proxy")] {
        succeed(site.0.cfxctl(&["init", "--preset", preset]).arg(site.0.folder.join(name)));
        site.shell(&format!(
            "cd {name}; mkdir production; {CERTIFICATE}; sed -i '2a rollout.hold = 1' workload.toml"
        ));
    }
    site.shell(
        r#"echo secret >db/production/password; echo '"postgres" "secret"' >proxy/production/users
        cp db/production/tls.crt proxy/production/database.crt; cp proxy/production/tls.crt trusted
        sed -i 's/"15432:5432"/5432/' db/workload.toml"#,
    );
    site.run(&["harden"], "db");
    site.run(&["enroll", "vm", "db"], "db");
    site.shell(&format!(
        "sed -i s/15432/{}/ proxy/workload.toml proxy/pgbouncer.ini",
        site.port("db")
    ));
    site.run(&["harden"], "proxy");
    site.run(&["enroll", "vm", "proxy"], "proxy");
    let port = site.port("proxy");
    assert_eq!(site.sql(port, "CREATE TABLE t (n bigint PRIMARY KEY); SELECT 'made';"), "made\n");

    let (acknowledged, next, is_over) =
        (Mutex::new(BTreeSet::new()), AtomicU64::new(0), AtomicBool::new(false));
    let write = || {
        while !is_over.load(Ordering::Relaxed) {
            let first = next.fetch_add(50, Ordering::Relaxed);
            let script: String = (first..first + 50)
                .map(|n| format!("INSERT INTO t VALUES ({n}) RETURNING n;\n"))
                .collect();
            let printed = site.sql(port, &script);
            acknowledged.lock().unwrap().extend(printed.lines().map(str::to_owned));
            thread::sleep(Duration::from_millis(200));
        }
    };
    let writes_go_on = |after: &str| {
        let (count, start) = (|| acknowledged.lock().unwrap().len(), Instant::now());
        // More than the sessions that are under way can still report.
        let wanted = count() + 200;
        while count() < wanted {
            assert!(start.elapsed() < Duration::from_secs(900), "no write after {after}");
            thread::sleep(Duration::from_millis(100));
        }
        println!("after {after}: {} writes", count());
    };
    let events = || {
        let serve = Daemon::serve(&site.0, &[]);
        writes_go_on("the start");
        site.shell("echo 'work_mem = 5MB' >>db/postgresql.conf");
        site.run(&["rollout"], "db");
        writes_go_on("a rollout");
        site.shell(&format!("cd proxy; {CERTIFICATE}"));
        site.run(&["rollout"], "proxy");
        site.shell("cp proxy/production/tls.crt trusted");
        writes_go_on("a new TLS key");
        succeed(&mut site.0.cfxctl(&["key", "rotate"]));
        writes_go_on("a new operator's key");
        kill_process(qemu_of(&site.0, "db"), Signal::KILL).unwrap();
        writes_go_on("a killed database");
        drop(serve);
        writes_go_on("a killed serve");
        kill_process(qemu_of(&site.0, "proxy"), Signal::KILL).unwrap();
        let _serve = Daemon::serve(&site.0, &[]);
        writes_go_on("a killed proxy, and a new serve");
    };
    thread::scope(|scope| {
        let _writers = [scope.spawn(write), scope.spawn(write)];
        let outcome = scope.spawn(events).join();
        is_over.store(true, Ordering::Relaxed);
        outcome.unwrap();
    });

    let stored = BTreeSet::from_iter(site.sql(port, "SELECT n FROM t;").lines().map(str::to_owned));
    assert_eq!(acknowledged.into_inner().unwrap().difference(&stored).count(), 0);
    assert_eq!(site.sql(port, "SHOW work_mem;"), "5MB\n");
    assert_eq!(fs::read_dir(site.0.folder.join("state/volumes")).unwrap().count(), 1);
}
