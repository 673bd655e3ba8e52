//! Tags reach what secrets were computed into, and then stop. The masks are read from outside the server.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use cfx_abi::layout::{ARENA, SHADOW_BASE};
use rustix::process::Signal;

use crate::https::{Client, VERSIONS};
use crate::site::{Site, random_bytes};
use crate::{nginx, stock};

const LOOKS: u32 = 12;
const BETWEEN_LOOKS: Duration = Duration::from_secs(300);
const BETWEEN_CONNECTIONS: Duration = Duration::from_millis(100);

/// Freed buffers keep their tags, and an allocator does not always reuse the same ones.
const SLACK_BYTES: u64 = 64 << 10;

#[test]
#[ignore = "an hour"]
fn soak_tags_do_not_spread_in_an_hour_of_nginx_and_python() {
    thread::scope(|scope| {
        scope.spawn(|| {
            let site = nginx::site();
            nginx::harden(&site);
            watch(&site, &format!("{} {}", nginx::HARDENED, nginx::ARGUMENTS));
        });
        watch(&stock::python_site(), "out/bin/python3 server.py");
    });
}

fn watch(site: &Site, command: &str) {
    let pages = Vec::from_iter((0..16).map(|number| random_bytes(number, 1 << number)));
    for (number, page) in pages.iter().enumerate() {
        site.sandbox.write(&format!("page{number}"), page);
    }
    let mut server = site.serve(command);
    let clients = VERSIONS.map(|version| Client::new(site, version));
    let (mut random, mut tagged) = (fastrand::Rng::with_seed(1), Vec::new());
    for _ in 0..LOOKS {
        let (started, mut connections) = (Instant::now(), 0);
        while started.elapsed() < BETWEEN_LOOKS {
            let mut connection = random.choice(&clients).unwrap().connect();
            let (number, word) = (random.usize(..pages.len() + 1), random.u64(..));
            let answer =
                connection.get(&format!("/page{number}?{word}"), &format!("X-{word}: {word}\r\n"));
            match pages.get(number) {
                Some(page) => answer.assert_is(200, page),
                None => assert_eq!(answer.status(), 404),
            }
            connections += 1;
            thread::sleep(BETWEEN_CONNECTIONS);
        }
        let [secret, used] = census(server.pid());
        println!("{command}: {connections} more connections, {secret} of {used} bytes have a tag");
        assert!(secret > 0 && 2 * secret < used);
        tagged.push(secret);
    }
    let (early, late) = tagged.split_at(tagged.len() / 4);
    let [early, late] = [early, late].map(|looks| *looks.iter().max().unwrap());
    assert!(late <= early + early / 4 + SLACK_BYTES, "{command}: {tagged:?}");
    server.stop(Signal::TERM);
}

/// How many writable bytes of a process and its children have a tag, and how many are not zero.
fn census(pid: u32) -> [u64; 2] {
    let memory = File::open(format!("/proc/{pid}/mem")).unwrap();
    let mut counts = [0; 2];
    for line in fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines() {
        let words = Vec::from_iter(line.split(['-', ' ']));
        let [start, end] = [0, 1].map(|at| u64::from_str_radix(words[at], 16).unwrap());
        if words[2] != "rw" || end > ARENA.end {
            continue;
        }
        let mut bytes = vec![0; (end - start) as usize];
        for (count, (plane, bits)) in counts.iter_mut().zip([(SHADOW_BASE, 0x80), (0, 0xff)]) {
            memory.read_exact_at(&mut bytes, plane + start).unwrap();
            *count += bytes.iter().filter(|byte| *byte & bits != 0).count() as u64;
        }
    }
    let children = fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).unwrap();
    let children = children.split_whitespace().map(|child| census(child.parse().unwrap()));
    children.fold(counts, |sum, child| [sum[0] + child[0], sum[1] + child[1]])
}
