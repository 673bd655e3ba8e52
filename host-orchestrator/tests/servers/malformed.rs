//! Requests that no client should send, for the original and the hardened server to answer alike.

use std::io::{BufRead, BufReader, Write};
use std::net::Shutdown;
use std::thread;

use openssl::ssl::SslVersion;

use crate::harness::text;
use crate::https::{Client, dial};
use crate::site::{Site, random_bytes};

const WELL_FORMED: &str = "GET /index.html?a=%41 HTTP/1.1\r\nHost: localhost\r\n\
    Range: bytes=0-9\r\nIf-None-Match: \"x\"\r\nAuthorization: Basic YTpi";
const MUTATIONS: usize = 150;

/// The first line of each answer.
pub fn answers(site: &Site) -> Vec<String> {
    let client = Client::new(site, SslVersion::TLS1_3);
    // lighttpd holds back its answer to a wrong password for a second, so the waits overlap.
    let over_tls: Vec<_> = thread::scope(|scope| {
        let ask = |request: Vec<u8>| {
            let mut connection = client.connect();
            connection.send(&[&request[..], b"\r\n\r\n"].concat());
            scope.spawn(|| connection.first_line())
        };
        let waiting: Vec<_> = requests().into_iter().map(ask).collect();
        waiting.into_iter().map(|reader| reader.join().unwrap()).collect()
    });
    let bad_hello = [&[22, 3, 1, 0, 200, 1, 0, 0, 196][..], &random_bytes(1, 196)].concat();
    let without_tls = [b"GET / HTTP/1.0\r\n\r\n".to_vec(), bad_hello, vec![22, 3, 3, 255, 255]];
    let without_tls = without_tls.into_iter().map(|bytes| {
        let (mut socket, mut line) = (dial(site.port), Vec::new());
        socket.write_all(&bytes).unwrap();
        let _ = socket.shutdown(Shutdown::Write);
        let _ = BufReader::new(socket).read_until(b'\n', &mut line);
        line
    });
    let answers: Vec<_> = over_tls.into_iter().chain(without_tls).map(|line| text(&line)).collect();
    assert!(answers.iter().filter(|line| line.contains(" 400 ")).count() > 10, "{answers:#?}");
    answers
}

fn requests() -> Vec<Vec<u8>> {
    let long = "a".repeat(9000);
    let mut requests = Vec::from(
        [
            "GET /../../etc/passwd HTTP/1.1\r\nHost: a",
            "GET /%zz%00 HTTP/1.1\r\nHost: a",
            "GET / HTTP/1.1",
            "GET / HTTP/9.9\r\nHost: a",
            "BREW / HTTP/1.1\r\nHost: a",
            "GET / HTTP/1.1\r\nHost: a\r\nHost: b",
            "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: -1",
            "POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 99999999999999999999999",
            "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: bogus",
            &format!("GET /{long} HTTP/1.1\r\nHost: a"),
            &format!("GET / HTTP/1.1\r\nHost: a\r\nCookie: {long}"),
        ]
        .map(Vec::from),
    );
    let mut random = fastrand::Rng::with_seed(3);
    requests.extend((0..MUTATIONS).map(|_| {
        let mut request = Vec::from(WELL_FORMED);
        for _ in 0..random.usize(1..4) {
            request[random.usize(..WELL_FORMED.len())] = random.u8(..);
        }
        request
    }));
    requests
}
