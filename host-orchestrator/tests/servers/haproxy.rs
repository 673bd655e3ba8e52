//! haproxy on four threads, between many TLS clients and an application that echoes.

use std::io::{BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Instant;
use std::{fs, thread};

use cfx_abi::layout::SHADOW;
use rustix::process::Signal;

use crate::https::{Client, Connection, Message, Session, VERSIONS};
use crate::site::{Site, free_port, process_figure, random_bytes};

const ORIGINAL: &str = "/usr/sbin/haproxy";
const HARDENED: &str = "out/bin/haproxy";
const ARGUMENTS: &str = "-db -f haproxy.cfg";
const CLIENTS: u64 = 16;
const REQUESTS_PER_CONNECTION: u64 = 5;
const ROUNDS: u64 = 5;

#[test]
fn haproxy_answers_thousands_of_requests_rightly() {
    hold_under_load(3_000);
}

#[test]
#[ignore = "100,000 requests"]
fn soak_haproxy_answers_100_000_requests_rightly_without_growing() {
    hold_under_load(100_000);
}

#[derive(Debug, Default)]
struct Tally {
    requests: AtomicU64,
    bytes_each_way: AtomicU64,
    full_handshakes: AtomicU64,
    resumptions: AtomicU64,
    by_thread: [AtomicU64; 4],
}

fn hold_under_load(requests: u64) {
    let site = site();
    site.harden_for_https("", "--data profiled", &format!("{ORIGINAL} {ARGUMENTS}"));
    for program in [ORIGINAL, HARDENED] {
        let mut server = site.serve(&format!("{program} {ARGUMENTS}"));
        let (tally, started) = (Tally::default(), Instant::now());
        let per_round = requests / REQUESTS_PER_CONNECTION / ROUNDS;
        let memory = Vec::from_iter((0..ROUNDS).map(|round| {
            load(&site, round * per_round..(round + 1) * per_round, &tally);
            Memory::of(server.pid())
        }));
        println!("{program}: {:.1?}, {tally:?}\n  after each fifth: {memory:?}", started.elapsed());
        assert_eq!(tally.requests.load(Relaxed), requests);
        assert!(tally.full_handshakes.load(Relaxed) >= requests / 10);
        assert!(tally.resumptions.load(Relaxed) >= requests / 20);
        assert!(tally.by_thread.iter().all(|count| count.load(Relaxed) > 0));
        // Each thread's pools and arena grow until it has had its busiest moment. A leak of 50 bytes
        // a request would show in the long run.
        let (first, last) = (&memory[0], &memory[memory.len() - 1]);
        assert!(last.resident_kib <= first.resident_kib + 4096, "{memory:?}");
        assert!(last.mappings <= first.mappings + 16, "{memory:?}");
        assert_eq!(server.stop(Signal::USR1), Some(0));
    }
    site.assert_verified();
}

#[derive(Debug)]
struct Memory {
    resident_kib: u64,
    mappings: usize,
}

impl Memory {
    fn of(pid: u32) -> Self {
        let resident_kib = ["RssAnon", "RssShmem", "VmPTE"].map(|it| process_figure(pid, it));
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let lines = Vec::from_iter(maps.lines().map(|line| Vec::from_iter(line.split(['-', ' ']))));
        // Masks are split wherever their owner changes, which it does all the time.
        let is_split = |one: &Vec<&str>, next: &Vec<&str>| {
            let start = u64::from_str_radix(next[0], 16).unwrap();
            SHADOW.contains(&start) && one[1] == next[0] && [one[2], next[2]] == ["rw"; 2]
        };
        let mappings = lines.chunk_by(is_split).count();
        Self { resident_kib: resident_kib.iter().sum(), mappings }
    }
}

fn site() -> Site {
    let site = Site::of("haproxy");
    site.localize("haproxy.cfg");
    let application = TcpListener::bind("127.0.0.1:0").unwrap();
    let edit = |old: &str, new: &str| site.edit("haproxy.cfg", old, new);
    edit("application 127.0.0.1:8080", &format!("echo {}", application.local_addr().unwrap()));
    edit("bind 127.0.0.1:8080", &format!("bind 127.0.0.1:{}", free_port()));
    edit("default_backend", "http-response set-header thread %[thread]\n    default_backend");
    // A small cache is full at once, so its filling is not taken for growth. And haproxy would read
    // every authority of this machine, which takes long under the analyzer.
    edit(
        "global",
        "global\n    tune.ssl.cachesize 200\n    httpclient.ssl.ca-file staging/tls.crt",
    );
    thread::spawn(move || {
        for socket in application.incoming().flatten() {
            thread::spawn(move || echo(&socket));
        }
    });
    site
}

/// Answers each request with the whole of it.
fn echo(mut socket: &TcpStream) {
    socket.set_nodelay(true).unwrap();
    let mut requests = BufReader::new(socket);
    while let Some(Message { head, body }) = Message::read(&mut requests) {
        let length = head.len() + body.len();
        let ours = format!("HTTP/1.1 200 OK\r\ncontent-length: {length}\r\n\r\n{head}");
        socket.write_all(&[ours.as_bytes(), &body].concat()).unwrap();
    }
}

/// Makes the connections with these numbers, from all clients at once. Every other one resumes.
fn load(site: &Site, connections: Range<u64>, tally: &Tally) {
    let run = |index: u64| {
        let client = Client::new(site, VERSIONS[index as usize % VERSIONS.len()]);
        let mut session: Option<Session> = None;
        for number in connections.clone().filter(|number| number % CLIENTS == index) {
            let resuming = session.take();
            let mut connection =
                resuming.as_ref().map_or_else(|| client.connect(), Session::resume);
            assert_eq!(connection.was_resumed(), resuming.is_some());
            let kind = if resuming.is_some() { &tally.resumptions } else { &tally.full_handshakes };
            kind.fetch_add(1, Relaxed);
            for request in 0..REQUESTS_PER_CONNECTION {
                exchange(&mut connection, number * REQUESTS_PER_CONNECTION + request, tally);
            }
            session = Some(connection.close()).filter(|_| resuming.is_none());
        }
    };
    thread::scope(|scope| (0..CLIENTS).for_each(|index| drop(scope.spawn(move || run(index)))));
}

fn exchange(connection: &mut Connection, number: u64, tally: &Tally) {
    // Most bodies are small, and some span several TLS records and buffers.
    let mut random = fastrand::Rng::with_seed(number);
    let longest = 1 << random.usize(4..=16);
    let body = random_bytes(number, random.usize(1..longest));
    let head =
        format!("POST /{number} HTTP/1.1\r\nhost: a\r\ncontent-length: {}\r\n\r\n", body.len());
    let request = [head.as_bytes(), &body].concat();
    connection.send(&request);
    let response = connection.receive();
    response.assert_is(200, &request);
    let (length, thread) = (request.len(), response.header("thread").unwrap());
    let expected =
        format!("HTTP/1.1 200 OK\r\ncontent-length: {length}\r\nthread: {thread}\r\n\r\n");
    assert_eq!(response.head, expected);
    tally.by_thread[thread.parse::<usize>().unwrap()].fetch_add(1, Relaxed);
    tally.bytes_each_way.fetch_add(length as u64, Relaxed);
    tally.requests.fetch_add(1, Relaxed);
}
