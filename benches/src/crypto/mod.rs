//! Hardens, verifies and times the crypto targets, one build at a time.

pub mod catalog;
pub mod chart;
pub mod tables;

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use cfx_formats::report::{Report, Verdict};
use cfxctl::terminal::progress::Step;

use self::catalog::{Build, Target};
use self::tables::{Cell, Table};
use crate::Part;
use crate::results::Results;
use crate::targets::{Key, Prepared};
use crate::workshop::{Workshop, document, in_parallel};

pub const OPERATIONS: u64 = 1000;
pub const ANALYSED_OPERATIONS: u64 = 10;
/// `verify` is some thousand times slower than the original, and gets this much of its work.
pub const VERIFIED_WORK: Duration = Duration::from_millis(2);
/// The work of the original in one timed run of a build other than the default.
pub const SHORT_RUN: Duration = Duration::from_millis(20);

pub struct Crypto<'a> {
    workshop: &'a Workshop,
    table: Table,
}

impl<'a> Crypto<'a> {
    pub fn new(workshop: &'a Workshop) -> Self {
        Self { workshop, table: Table::default() }
    }

    /// Builds on all processors, then times with nothing else running.
    pub fn measure(
        &mut self,
        build: Build,
        targets: &[&'static Target],
        results: &mut Results,
    ) -> Result<()> {
        if targets.is_empty() {
            return Ok(());
        }
        let mut ready = Vec::new();
        for target in targets.iter().filter(|_| build == Build::Elsewhere) {
            // Makes its keys.
            Prepared::new(self.workshop, target.sibling())?;
        }
        for target in targets {
            match Prepared::new(self.workshop, target) {
                Ok(prepared) => ready.push(prepared),
                Err(error) => self.record(target, build, Err(error), results)?,
            }
        }
        // The slowest first, so that the processors finish together.
        ready.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));
        let step = Step::start(format_args!("Hardening and verifying: {build:?}"));
        let verdicts = in_parallel(&ready, |prepared| self.harden(prepared, build));
        self.workshop.settle()?;
        step.finish();

        let step = Step::start(format_args!("Timing: {build:?}"));
        for (prepared, verdict) in ready.iter().zip(verdicts) {
            let cell = verdict.and_then(|verdict| self.time(prepared, build, verdict));
            step.update(format_args!("{}: {}", prepared.target, Cell::describe(&cell)));
            self.record(prepared.target, build, cell, results)?;
            let _ = fs::remove_dir_all(self.workshop.path(&folder(prepared.target)));
        }
        step.finish();
        Ok(())
    }

    fn harden(&self, prepared: &Prepared, build: Build) -> Result<Verdict> {
        let (workshop, target) = (self.workshop, prepared.target);
        let (folder, program) = (folder(target), target.program);
        let verdict = match build {
            Build::Unprofiled => {
                let line = format!("harden --json --out {folder} -- ./{program}");
                document::<Report>(&mut workshop.cfxctl(&line))?;
                // That run met no secret, so all is left to `verify`.
                Verdict::Protected
            }
            Build::Elsewhere => self.analyse(target.sibling(), build, &folder)?,
            _ => self.analyse(target, build, &folder)?,
        };
        let operations = prepared.operations_in(VERIFIED_WORK, 1, ANALYSED_OPERATIONS);
        let arguments = format!(
            "--secret-file {} -- {}",
            target.key_file(Key::Production),
            target.arguments(Key::Production, operations)
        );
        workshop.verify(verdict, &folder, &arguments)
    }

    /// The first build from a target analyses it. The others take over that profile.
    fn analyse(&self, target: &Target, build: Build, out: &str) -> Result<Verdict> {
        let (workshop, profile) = (self.workshop, format!("{}.json", folder(target)));
        let (earlier, operations) = match workshop.path(&profile).exists() {
            true => (format!("--profile {profile}"), 1),
            false => (String::new(), ANALYSED_OPERATIONS),
        };
        let report: Report = document(&mut workshop.cfxctl(&format!(
            "harden --json --out {out} {} {earlier} --secret-file {} -- ./{} {}",
            build.options(),
            target.key_file(Key::Throwaway),
            target.program,
            target.arguments(Key::Throwaway, operations),
        )))?;
        if earlier.is_empty() {
            fs::copy(workshop.path(out).join("profile.json"), workshop.path(&profile))?;
        }
        Ok(report.verification.verdict)
    }

    fn time(&self, prepared: &Prepared, build: Build, verdict: Verdict) -> Result<Cell> {
        let target = prepared.target;
        let launcher = self.workshop.path(&folder(target)).join("bin").join(target.program);
        let (operations, budget) = match build {
            Build::Default => (OPERATIONS, Duration::from_secs(1)),
            _ => (prepared.operations_in(SHORT_RUN, 5, OPERATIONS), Duration::from_millis(400)),
        };
        let seconds = prepared.race(operations, budget, || Command::new(&launcher))?;
        Ok(Cell {
            original_seconds: seconds.original.median,
            ratio: seconds.ratio.context("the original took no time")?,
            leaks: verdict != Verdict::Protected,
        })
    }

    fn record(
        &mut self,
        target: &'static Target,
        build: Build,
        cell: Result<Cell>,
        results: &mut Results,
    ) -> Result<()> {
        self.table.insert(target, build, cell.map_err(|error| format!("{error:#}")));
        if target.part() == Part::Paper {
            results.set_chart(&chart::draw(&self.table))?;
        }
        results.set(target.part(), self.table.section(target.part()))
    }
}

fn folder(target: &Target) -> String {
    format!("{}-{}", target.program, target.name)
}
