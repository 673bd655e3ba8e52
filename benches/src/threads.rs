//! Threads that work apart, that are idle, that hand buffers over, and that serve TLS.

use anyhow::{Result, ensure};
use cfx_formats::report::{Report, Verdict};
use cfxctl::terminal::progress::Step;

use crate::goal::{Goal, Unit, median_ratio};
use crate::results::Section;
use crate::servers::{self, Server, Subject, tls_load};
use crate::workshop::{Workshop, document};
use crate::{commands, markdown, targets};

const HAPROXY: Subject = Subject {
    program: "/usr/sbin/haproxy",
    set_up: "",
    configuration: include_str!("../inputs/haproxy.conf"),
    arguments: "-db -f PORT.conf",
    client: tls_load::CLIENT,
    // The analysis of threads is slow.
    analysed: 1,
};

/// For each thread.
const BYTES: u64 = 96 << 20;
const HANDED_SIZES: [u64; 6] = [1 << 20, 1 << 17, 1 << 14, 1 << 11, 1 << 8, 1 << 5];
/// Small buffers are fewer bytes in all.
const MOST_HANDED: u64 = 100_000;

pub fn measure(workshop: &Workshop) -> Section {
    let step = Step::start("Hardening and timing threads");
    let (mut section, mut rows) = (Section::default(), Vec::new());
    let is_built = section.keep("threads", harden(workshop)).is_some();
    let mut time = |label: &str, arguments: String| {
        let arguments = format!("threads.key {arguments}");
        let figures = is_built.then(|| commands::time(workshop, "threads", 5, &arguments));
        let seconds = figures.and_then(|it| section.keep(label, it)).map(|it| it.wall_seconds);
        rows.push(markdown::paired(label, seconds.as_ref(), markdown::time));
        median_ratio(seconds)
    };
    let one = time("One thread", format!("apart 1 {BYTES}"));
    let two = time("Two threads, each with as much of its own", format!("apart 2 {BYTES}"));
    let idle = time("One thread, and one that is idle", format!("idle 1 {BYTES}"));
    let handed = HANDED_SIZES.map(|size| {
        let label = format!("Two threads that hand over buffers of {size} bytes");
        time(&label, format!("handed {size} {}", BYTES.min(size * MOST_HANDED)))
    });
    let served = servers::harden_and_start(workshop, &HAPROXY)
        .and_then(|servers| servers::rate(&servers, Server::requests));
    let served = section.keep("haproxy", served).map(|rate| rate.per_second);
    let label = "haproxy on four threads: TLS requests per second of processor time";
    rows.push(markdown::paired(label, served.as_ref(), |it| format!("{it:.0}")));
    step.finish();

    let percent = |part: Option<f64>, whole: Option<f64>| Some(100.0 * part? / whole?);
    let worst = handed.iter().flatten().copied().reduce(f64::max);
    let added = percent(idle, one).map(|it| it - 100.0);
    section.goals = vec![
        Goal::at_least(
            "Speed-up of two threads, of the original's",
            90.0,
            Unit::Percent,
            percent(one, two),
        ),
        Goal::at_most("Cost of an idle thread", 10.0, Unit::Percent, added),
        Goal::at_least(
            "haproxy, requests per second",
            60.0,
            Unit::Percent,
            percent(median_ratio(served), Some(1.0)),
        ),
        Goal::at_most("Buffers handed over, worst size", 3.0, Unit::Times, worst)
            .over(handed.iter().flatten().count(), handed.len()),
    ];
    section.text = format!(
        "### Threads\n\nWall-clock time to encrypt with ChaCha20 and hash with SHA-512, in libsodium.\n\n{}",
        markdown::table(&["Work", "Original", "Hardened", "Ratio"], &rows)
    );
    section
}

/// Leaves `threads` and `threads.key` in the workshop.
pub fn prepare(workshop: &Workshop) -> Result<()> {
    targets::compile(workshop, "threads", "threads")?;
    new_key(workshop)
}

fn new_key(workshop: &Workshop) -> Result<()> {
    let mut key = [0; 32];
    openssl::rand::rand_bytes(&mut key)?;
    workshop.write("threads.key", key)
}

fn harden(workshop: &Workshop) -> Result<()> {
    prepare(workshop)?;
    let harden =
        "harden --json --out threads.out --secret-file threads.key -- ./threads threads.key";
    let report: Report = document(&mut workshop.cfxctl(&format!("{harden} handed 1000 20000")))?;
    new_key(workshop)?;
    let verdict = workshop.verify(
        report.verification.verdict,
        "threads.out",
        "-- threads.key apart 2 20000",
    )?;
    ensure!(verdict == Verdict::Protected, "the build leaks");
    Ok(())
}
