//! `make bench`: measures what hardening costs, and holds the figures against the project's goals.
//!
//! Each part hands a [`results::Section`] to [`results::Results`], which rewrites the output at once.
//! A row that fails is shown as failed, and the run goes on.

mod analysis;
mod channels;
mod commands;
mod crypto;
mod displacement;
mod goal;
mod markdown;
mod ordinary;
mod results;
mod servers;
mod targets;
mod threads;
mod transfer;
mod usage;
mod workshop;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, ensure};
use cfxctl::system::interrupt;
use cfxctl::terminal::progress;
use clap::{Args, Parser, Subcommand, ValueEnum};

use analysis::THREADED;
use channels::{CASES, Case};
use crypto::Crypto;
use crypto::catalog::{Build, TARGETS, Target};
use ordinary::PROGRAMS;
use results::{Results, Sheet};
use servers::databases::{self, DATABASES};
use workshop::Workshop;

/// Measures what hardening costs, with the cfxctl beside this program.
#[derive(Parser)]
#[command(
    after_help = "Exit status: 0 done, whatever goals were missed; 1 a row failed; 2 no run."
)]
struct Cli {
    /// The folder for results.md, channels.md and performance.svg
    #[arg(long, value_name = "DIR", default_value = "target/bench")]
    out: PathBuf,
    #[command(flatten)]
    filters: Filters,
    #[command(subcommand)]
    instead: Option<Errand>,
}

#[derive(Args)]
struct Filters {
    /// Only these parts, separated by commas
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    parts: Vec<Part>,
    /// Only these builds of the crypto targets
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    builds: Vec<Build>,
    /// Only the targets whose name in a table contains one of these, such as sodium, rsa or perl
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    targets: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
enum Part {
    /// The paper's 16 targets
    Paper,
    /// Crypto in libraries that the paper did not measure
    Outside,
    /// Debian's interpreters, compressors and text tools
    Ordinary,
    /// Handshakes, requests and memory
    Nginx,
    /// Redis and PostgreSQL over TLS
    Databases,
    /// One system call that moves 1 GiB
    Transfer,
    /// Threads that work apart or hand buffers over, and haproxy
    Threads,
    /// The time to harden one signature, and to start
    Openssl,
    /// The steady state of the taint analysis, without and with threads
    Analysis,
    /// Whether this processor takes a value for its mask
    Displacement,
    /// Table ciphers and variable-time code, with the cache and timing channels closed
    Channels,
}

#[derive(Subcommand)]
enum Errand {
    /// Copy the last run's results into DOCS/performance.md
    Publish { docs: PathBuf },
    /// Send a little of each kind of load to a port on loopback: the exercise for servers
    #[command(hide = true)]
    Exercise { port: u16, handshakes: u32 },
}

impl Filters {
    fn has(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }

    fn names(&self, target: &str) -> bool {
        self.targets.is_empty()
            || self.targets.iter().any(|it| target.to_lowercase().contains(&it.to_lowercase()))
    }

    fn named<T>(&self, table: &'static [T], name: fn(&T) -> &str) -> Vec<&'static T> {
        table.iter().filter(|row| self.names(name(row))).collect()
    }

    fn names_any_masking(&self) -> bool {
        let programs = PROGRAMS.iter().map(|it| it.name).chain(DATABASES.iter().map(|it| it.name));
        let mut others = programs.chain(THREADED.iter().map(|it| it.name));
        !self.targets(|_| true).is_empty() || others.any(|name| self.names(name))
    }

    fn targets(&self, wanted: impl Fn(&Target) -> bool) -> Vec<&'static Target> {
        TARGETS.iter().filter(|target| self.names(&target.to_string()) && wanted(target)).collect()
    }

    fn cases(&self) -> Vec<&'static Case> {
        let is_named = |case: &&Case| case.timed.iter().any(|it| self.names(&case.name(it.0)));
        CASES.iter().filter(|case| self.has(Part::Channels) && is_named(case)).collect()
    }

    fn targets_for(&self, build: Build) -> Vec<&'static Target> {
        let is_chosen = self.builds.is_empty() || self.builds.contains(&build);
        self.targets(|target| {
            is_chosen && self.has(target.part()) && target.builds().contains(&build)
        })
    }
}

fn main() -> ExitCode {
    let Cli { out, filters, instead } = Cli::parse();
    let has_failures = match instead {
        Some(Errand::Publish { docs }) => results::publish(&out, &docs).map(|()| false),
        Some(Errand::Exercise { port, handshakes }) => {
            servers::tls_load::exercise(port, handshakes).map(|()| false)
        }
        None => measure(&filters, &out),
    };
    ExitCode::from(has_failures.map(u8::from).unwrap_or_else(|error| {
        progress::line(format_args!("cfx-bench: {error:#}"));
        2
    }))
}

/// Whether any row failed.
fn measure(filters: &Filters, out: &Path) -> Result<bool> {
    let has_masking = filters.parts != [Part::Channels] && filters.names_any_masking();
    let cases = filters.cases();
    ensure!(has_masking || !cases.is_empty(), "--targets matches no target");
    interrupt::install()?;
    let workshop = Workshop::new()?;
    results::clear(out)?;
    let mut has_failures = has_masking && measure_masking(filters, &workshop, out)?;
    if !cases.is_empty() {
        let mut results = Results::begin(out, Sheet::Channels)?;
        channels::measure(&workshop, &cases, &mut results)?;
        has_failures |= results.finish()?;
    }
    Ok(has_failures)
}

/// The default build of everything comes first, since the goals are for it.
fn measure_masking(filters: &Filters, workshop: &Workshop, out: &Path) -> Result<bool> {
    let mut results = Results::begin(out, Sheet::Masking)?;
    let mut crypto = Crypto::new(workshop);
    crypto.measure(Build::Default, &filters.targets_for(Build::Default), &mut results)?;
    let programs = filters.named(&PROGRAMS, |it| it.name);
    let databases = filters.named(&DATABASES, |it| it.name);
    let analysed = filters.targets(|it| it.paper.is_some());
    let threaded = filters.named(&THREADED, |it| it.name);
    for &part in Part::value_variants() {
        let section = match part {
            _ if !filters.has(part) => continue,
            Part::Ordinary if !programs.is_empty() => ordinary::measure(workshop, &programs),
            Part::Databases if !databases.is_empty() => databases::measure(&databases),
            Part::Transfer => transfer::measure(workshop),
            Part::Displacement => displacement::measure(),
            Part::Nginx => servers::nginx::measure(workshop),
            Part::Threads => threads::measure(workshop),
            Part::Openssl => commands::openssl(workshop),
            Part::Analysis if analysed.len() + threaded.len() > 0 => {
                analysis::measure(workshop, &analysed, &threaded)
            }
            _ => continue,
        };
        results.set(part, section)?;
    }
    for build in Build::value_variants().iter().filter(|build| **build != Build::Default) {
        crypto.measure(*build, &filters.targets_for(*build), &mut results)?;
    }
    results.finish()
}
