//! Stock programs work on secret data in several threads or processes, and every byte is checked.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;
use std::time::Instant;

use rustix::process::Signal;

use crate::harness::{Sandbox, text};
use crate::site::{Site, random_bytes};
use crate::stock::{FOR_POSTGRESQL, assert_first_try, postgresql_site};

/// Words from a small dictionary, so that there is something to compress.
fn prose(seed: u64, length: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(seed);
    let words = Vec::from_iter((0..5000).map(|word| random_bytes(word, random.usize(2..14))));
    std::iter::repeat_with(|| &words[random.usize(..words.len())])
        .flatten()
        .copied()
        .take(length)
        .collect()
}

fn check_compressor(program: &str, options: &str, length: usize) {
    let sandbox = Sandbox::new();
    sandbox.write("secret", prose(1, 40_000));
    sandbox.harden(&format!("--secret-file secret -- {program} {options} -c secret"));
    assert_first_try(&sandbox);
    let secret = prose(2, length);
    sandbox.write("secret", &secret);
    let [original, hardened] =
        [program.into(), format!("out/bin/{program}")].map(|program: String| {
            let started = Instant::now();
            let packed = sandbox.run(0, &format!("{program} {options} -c secret")).stdout;
            println!("{program} {options}: {length} bytes in {:.1?}", started.elapsed());
            packed
        });
    assert!(original == hardened);
    sandbox.write("packed", hardened);
    assert!(sandbox.run(0, &format!("out/bin/{program} -T4 -dc packed")).stdout == secret);
}

#[test]
#[ignore = "a long run"]
fn soak_zstd_compresses_a_secret_on_four_threads() {
    check_compressor("zstd", "-T4 -B512KiB", 96 << 20);
}

#[test]
#[ignore = "a long run"]
fn soak_xz_compresses_a_secret_on_four_threads() {
    check_compressor("xz", "-T4 -1 --block-size=1MiB", 16 << 20);
}

#[test]
#[ignore = "a long run"]
fn soak_memcached_keeps_the_secrets_of_many_clients() {
    const CLIENTS: u64 = 8;
    const ROUNDS: u64 = 10_000;
    let site = Site::of("nginx");
    let (sandbox, port) = (&site.sandbox, site.port);
    sandbox.write(
        "exercise",
        "set k 0 0 6\r\nsecret\r\nget k\r\nset n 0 0 1\r\n1\r\nincr n 1\r\nquit\r\n",
    );
    let arguments = format!("-u nobody -l 127.0.0.1 -p {port} -U 0 -t 4 -m 256");
    sandbox.harden(&format!(
        "--secret-socket tcp:{port} --ready tcp:{port} --exercise 'nc 127.0.0.1 {port} <exercise' \
         -- memcached {arguments}"
    ));
    assert_first_try(sandbox);
    let mut server = site.serve(&format!("out/bin/memcached {arguments}"));
    let connect = || BufReader::new(TcpStream::connect(("127.0.0.1", port)).unwrap());
    let ask = |socket: &mut BufReader<TcpStream>, request: &[&[u8]]| {
        socket.get_mut().write_all(&request.concat()).unwrap();
        socket.lines().next().unwrap().unwrap()
    };
    assert_eq!(ask(&mut connect(), &[b"set count 0 0 1\r\n0\r\n"]), "STORED");
    let client = |number: u64| {
        let (mut socket, mut random) = (connect(), fastrand::Rng::with_seed(number));
        for _ in 0..ROUNDS {
            // A value starts with its seed, so whoever reads it can check it.
            let (seed, key) = (random.u64(..), random.u8(..));
            let value = |seed: u64| {
                [&seed.to_le_bytes()[..], &random_bytes(seed, seed as usize % 3000)].concat()
            };
            let set = format!("set {key} 0 0 {}\r\n", value(seed).len());
            assert_eq!(ask(&mut socket, &[set.as_bytes(), &value(seed), b"\r\n"]), "STORED");
            let head = ask(&mut socket, &[format!("get {key}\r\n").as_bytes()]);
            let mut rest = vec![0; head.rsplit(' ').next().unwrap().parse::<usize>().unwrap() + 7];
            socket.read_exact(&mut rest).unwrap();
            let seed = u64::from_le_bytes(*rest.first_chunk().unwrap());
            assert!(rest == [&value(seed)[..], b"\r\nEND\r\n"].concat());
            ask(&mut socket, &[b"incr count 1\r\n"]);
        }
    };
    thread::scope(|scope| {
        (0..CLIENTS).for_each(|number| drop(scope.spawn(move || client(number))))
    });
    assert_eq!(ask(&mut connect(), &[b"incr count 0\r\n"]), (CLIENTS * ROUNDS).to_string());
    assert_eq!(server.stop(Signal::TERM), Some(0));
}

#[test]
#[ignore = "a long run"]
fn soak_postgresql_keeps_the_secrets_of_many_clients() {
    let (Site { sandbox, port }, arguments, database) = postgresql_site();
    sandbox.write(
        "transaction.sql",
        "with drawn as (select gen_random_bytes(1 + (random() * 900)::int) as bytes) \
         insert into kept select bytes, digest(bytes, 'sha256') from drawn;\n\
         update total set count = count + 1;\n",
    );
    // The last query has workers, which share its state through /dev/shm.
    let script = format!(
        r#"{FOR_POSTGRESQL}
        $user out/bin/postgres {arguments} 2>server.log &
        trap 'kill -INT $!; wait' EXIT
        for _ in $(seq 600); do pg_isready -q -h 127.0.0.1 -p {port} && break; sleep 0.1; done
        ask() {{ psql -qXAt -v ON_ERROR_STOP=1 -c "$1" '{database}'; }}
        ask 'create table kept (bytes bytea, hash bytea); create table total as select 0 as count'
        pgbench -n -c 8 -t 1000 -f transaction.sql '{database}' >&2
        ask 'select count from total'
        ask "set parallel_setup_cost = 0; set parallel_tuple_cost = 0; set min_parallel_table_scan_size = 0;
            select count(*) from kept one join kept two using (hash) where digest(two.bytes, 'sha256') = hash"
        ask "select encode(bytes || hash, 'hex') from kept" >rows"#
    );
    let output = sandbox.shell(0, &script);
    eprintln!("{}", text(&output.stderr));
    assert!(!text(&sandbox.read("server.log")).contains("cfx:"));
    let rows =
        Vec::from_iter(text(&sandbox.read("rows")).lines().map(|row| hex::decode(row).unwrap()));
    let mut copies = std::collections::HashMap::<_, usize>::new();
    for row in &rows {
        let (bytes, hash) = row.split_last_chunk().unwrap();
        assert_eq!(openssl::sha::sha256(bytes), *hash);
        *copies.entry(hash).or_default() += 1;
    }
    let pairs: usize = copies.values().map(|count| count * count).sum();
    assert_eq!((rows.len(), text(&output.stdout)), (8000, format!("8000\n{pairs}\n")));
}
