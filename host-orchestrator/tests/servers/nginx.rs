//! nginx with three workers and a shared session cache, profiled on one TLS 1.3 request.

use std::collections::BTreeSet;
use std::path::Path;

use openssl::pkey::PKey;
use openssl::ssl::{SslOptions, SslVersion};
use rustix::process::{Signal, geteuid};

use crate::https::{Client, Connection, VERSIONS};
use crate::site::{Server, Site, process_figure, random_bytes};
use crate::waiting::eventually;
use crate::{core_dump, malformed};

const ORIGINAL: &str = "/usr/sbin/nginx";
pub const HARDENED: &str = "out/bin/nginx";
pub const ARGUMENTS: &str = "-e stderr -p . -c nginx.conf";
const WORKERS: usize = 3;
const NOBODY: u64 = 65534;

#[test]
fn nginx_serves_what_was_never_profiled_and_keeps_its_key_out_of_cores() {
    let site = site();
    harden(&site);
    site.sandbox.write("large", random_bytes(1, 40 << 20));
    let configuration = site.sandbox.read("nginx.conf");
    let [expected, answers] = [ORIGINAL, HARDENED].map(|program| {
        site.sandbox.write("nginx.conf", &configuration);
        let mut server = site.serve(&format!("{program} {ARGUMENTS}"));
        let answers = drive(&site, &server);
        assert_eq!(server.stop(Signal::QUIT), Some(0));
        assert!(!server.log().contains("[alert]"));
        answers
    });
    assert_eq!(answers, expected);
    site.sandbox.write("nginx.conf", &configuration);
    assert_key_is_masked_at_rest(&site);
    site.assert_verified();
}

#[test]
#[ignore = "RSA takes long under the analyzer"]
fn soak_nginx_keeps_an_rsa_key_out_of_cores() {
    let site = site();
    site.sandbox.run(
        0,
        "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=staging \
         -addext subjectAltName=IP:127.0.0.1 -keyout staging/tls.key -out staging/tls.crt",
    );
    harden(&site);
    assert_key_is_masked_at_rest(&site);
    site.assert_verified();
}

pub fn site() -> Site {
    let site = Site::of("nginx");
    site.localize("nginx.conf");
    // The kernel then spreads connections over the workers, and each says who it is.
    site.edit("nginx.conf", " ssl;", " ssl reuseport;\n        add_header Worker $pid always;");
    site
}

pub fn harden(site: &Site) {
    site.harden_for_https("--stop-signal QUIT", "", &format!("{ORIGINAL} {ARGUMENTS}"));
}

fn drive(site: &Site, server: &Server) -> Vec<String> {
    let (tls13, tls12) = (SslVersion::TLS1_3, SslVersion::TLS1_2);
    for (version, cipher) in [
        (tls13, "TLS_CHACHA20_POLY1305_SHA256"),
        (tls13, "TLS_AES_128_GCM_SHA256"),
        (tls12, "ECDHE-ECDSA-AES256-GCM-SHA384"),
        (tls12, "ECDHE-ECDSA-CHACHA20-POLY1305"),
        (tls12, "ECDHE-ECDSA-AES128-SHA"),
    ] {
        let client = Client::with(site, version, SslOptions::empty(), cipher);
        let (mut connection, large) = (client.connect(), site.sandbox.read("large"));
        connection.get("/large", "").assert_is(200, &large);
        connection.get("/large", "Range: bytes=70001-\r\n").assert_is(206, &large[70_001..]);
        assert_eq!(connection.get("/missing", "").status(), 404);
    }
    let by_cache = Client::with(site, tls12, SslOptions::NO_TICKET, "DEFAULT");
    let workers = resume_on_every_worker(site, &by_cache);
    for version in VERSIONS {
        assert_eq!(resume_on_every_worker(site, &Client::new(site, version)), workers);
    }
    if geteuid().is_root() {
        workers.iter().for_each(|pid| assert_eq!(process_figure(*pid, "Uid"), NOBODY));
    }
    let answers = malformed::answers(site);

    let mut before_reload = by_cache.connect();
    assert!(workers.contains(&worker(site, &mut before_reload)), "a worker has died");
    let session = before_reload.close();
    // Without tickets TLS 1.3 uses the cache too. A regular expression brings in PCRE2.
    let additions = "ssl_session_tickets off; location ~ ^/(a+)b$ { return 200 $1; } root ";
    site.edit("nginx.conf", "root ", additions);
    server.signal(Signal::HUP);
    let is_gone = |pid: &u32| !Path::new(&format!("/proc/{pid}")).exists();
    eventually("the old workers leave", || workers.iter().all(is_gone));
    let mut after_reload = session.resume();
    assert!(after_reload.was_resumed(), "the shared cache did not outlive the reload");
    after_reload.get("/aaab", "").assert_is(200, b"aaa");
    assert!(resume_on_every_worker(site, &Client::new(site, tls13)).is_disjoint(&workers));
    answers
}

/// Makes one session, has every worker resume it, and returns them.
fn resume_on_every_worker(site: &Site, client: &Client) -> BTreeSet<u32> {
    let mut workers = BTreeSet::new();
    let mut connection = client.connect();
    assert!(!connection.was_resumed());
    worker(site, &mut connection);
    // Chance hides a worker from so many connections once in 10^35 runs.
    for _ in 0..200 {
        connection = connection.close().resume();
        assert!(connection.was_resumed());
        workers.insert(worker(site, &mut connection));
        if workers.len() == WORKERS {
            return workers;
        }
    }
    panic!("only {workers:?} answer");
}

fn worker(site: &Site, connection: &mut Connection) -> u32 {
    let page = connection.get("/", "");
    page.assert_is(200, &site.sandbox.read("index.html"));
    page.header("worker").unwrap().parse().unwrap()
}

/// The master and every worker, after each worker has signed with the key in both TLS versions.
fn assert_key_is_masked_at_rest(site: &Site) {
    let key = PKey::private_key_from_pem(&site.sandbox.read("staging/tls.key")).unwrap();
    let secrets = match key.rsa() {
        Ok(it) => [Some(it.d()), it.p(), it.q(), it.dmp1(), it.dmq1(), it.iqmp()]
            .map(|number| number.unwrap().to_vec())
            .to_vec(),
        Err(_) => vec![key.ec_key().unwrap().private_key().to_vec()],
    };
    for program in [ORIGINAL, HARDENED] {
        let mut server = site.serve(&format!("{program} {ARGUMENTS}"));
        let mut processes = BTreeSet::from([server.pid()]);
        for client in VERSIONS.map(|version| Client::new(site, version)) {
            let mut signers = BTreeSet::new();
            eventually("every worker signs", || {
                signers.insert(worker(site, &mut client.connect()));
                signers.len() == WORKERS
            });
            processes.extend(signers);
        }
        for pid in processes {
            let core = core_dump::take(&site.sandbox, pid);
            let traces: Vec<_> =
                secrets.iter().flat_map(|it| core_dump::traces(&core, it)).collect();
            match program {
                ORIGINAL => assert!(traces.contains(&"little-endian limbs"), "{traces:?}"),
                _ => assert_eq!(traces, [""; 0], "in {pid}, under the master {}", server.pid()),
            }
        }
        assert_eq!(server.stop(Signal::TERM), Some(0));
    }
}
