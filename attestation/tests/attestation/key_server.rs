//! A key server that is busy, broken or slow.

use std::io;
use std::net::TcpListener;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant, SystemTime};

use cfx_attestation::collateral::KeyServer;

use crate::site::{Site, TURIN_TARGETS};
use crate::stand_in::response;

/// Its waits take no time, and arrive as seconds.
fn limited(answers: &[&str]) -> (Site, Receiver<u64>) {
    let (mut site, (sender, waits)) = (Site::turin(), mpsc::channel());
    site.server.pause = Box::new(move |wait| sender.send(wait.as_secs()).map_err(io::Error::other));
    answers.iter().for_each(|status| site.stand_in.script(response(status, b"slow down")));
    (site, waits)
}

fn failure(site: &Site) -> String {
    site.fill(0, false).unwrap_err().to_string()
}

#[test]
fn the_rate_limit_is_waited_out() {
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(1000));
    let (mut site, waits) = limited(&[
        "429 Busy\r\nRetry-After: 7",
        "429 Busy",
        "429 Busy\r\nRetry-After: soon",
        "503 Down\r\nRetry-After: 0",
        &format!("429 Busy\r\nRetry-After: {date}"),
    ]);
    site.server.patience = Duration::from_secs(2000);
    site.fill(0, false).unwrap();
    assert!(matches!(Vec::from_iter(waits.try_iter())[..], [7, 10, 10, 1, 900..=1000]));
    assert_eq!(site.stand_in.take_requests()[..6], [TURIN_TARGETS[0]; 6]);
    site.expect(&[]);
}

#[test]
fn waiting_is_bounded_and_can_be_stopped() {
    let (site, waits) = limited(&["429 Busy\r\nRetry-After: 25"; 9]);
    assert!(failure(&site).contains("try again in 25 s"));
    assert_eq!(Vec::from_iter(waits.try_iter()), [25, 25]);

    let (site, waits) = limited(&[&format!("429 Busy\r\nRetry-After: {}", u64::MAX)]);
    assert!(failure(&site).contains("the server is busy"));
    assert_eq!((waits.try_iter().count(), site.stand_in.take_requests().len()), (0, 1));

    let (site, _) = limited(&["429 Busy"]);
    assert!(failure(&site).contains("stopped waiting"));
}

#[test]
fn a_bad_answer_ends_the_fetch_at_once() {
    let huge = vec![b'0'; 3 << 20];
    let cases = [
        (response("404 Not Found", b""), "answers 404"),
        (response("302 Found\r\nLocation: /elsewhere", b""), "answers 302"),
        (response("200 OK", &huge), "larger than 1 MiB"),
        ([&b"HTTP/1.0 200 OK\r\n\r\n"[..], &huge].concat(), "larger than 1 MiB"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\ncut".into(), "cannot fetch"),
        (b"\x00\xff no HTTP".into(), "cannot fetch"),
        (vec![], "cannot fetch"),
    ];
    for (answer, reason) in cases {
        let site = Site::turin();
        site.stand_in.script(answer);
        let message = failure(&site);
        assert!(message.contains(reason) && message.contains(TURIN_TARGETS[0]), "{message}");
        assert_eq!(site.stand_in.take_requests().len(), 1);
    }
}

#[test]
fn a_silent_server_times_out_also_in_the_tls_handshake() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for scheme in ["http", "https"] {
        let (mut site, start) = (Site::turin(), Instant::now());
        site.server =
            KeyServer::new(&format!("{scheme}://{}", silent.local_addr().unwrap())).unwrap();
        site.server.timeout = Duration::from_millis(200);
        let message = failure(&site);
        assert!(message.contains("timeout"), "{message}");
        assert!(start.elapsed() < Duration::from_secs(20));
    }
}

#[test]
fn a_mirror_may_have_a_path_and_an_address_must_be_http() {
    let mut site = Site::turin();
    site.server = KeyServer::new(&format!("{}/amd/", site.stand_in.url)).unwrap();
    assert!(failure(&site).contains("404"));
    assert_eq!(site.stand_in.take_requests(), ["/amd/vcek/v1/Turin/cert_chain"]);
    for address in ["", "localhost", "ftp://localhost", "http://", "http://localhost/?a"] {
        assert!(KeyServer::new(address).is_err(), "{address}");
    }
}
