//! Compiles the programs in `targets/`, makes their keys, and times them.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use cfx_formats::cost::Paired;
use openssl::rand::rand_bytes;
use openssl::rsa::Rsa;

use crate::crypto::catalog::Target;
use crate::workshop::{Workshop, interleave, run};

const LEAST_PAIRS: usize = 3;

/// As in production, a build is verified and timed with a key that its analysis never saw.
#[derive(Clone, Copy, Debug)]
pub enum Key {
    Throwaway,
    Production,
}

impl Target {
    pub fn key_file(&self, key: Key) -> String {
        let kind = if matches!(self.name, "rsa" | "base64") { self.name } else { "random" };
        format!("{kind}-{key:?}.key")
    }

    pub fn arguments(&self, key: Key, operations: u64) -> String {
        format!("{} {} {operations}", self.name, self.key_file(key))
    }
}

/// A target whose program and keys are in the workshop.
pub struct Prepared<'a> {
    pub target: &'static Target,
    workshop: &'a Workshop,
    /// Roughly, of one operation of the original.
    pub seconds: f64,
}

impl<'a> Prepared<'a> {
    pub fn new(workshop: &'a Workshop, target: &'static Target) -> Result<Self> {
        if !workshop.path(target.program).exists() {
            compile(workshop, target.program, target.program)?;
        }
        for file in [Key::Throwaway, Key::Production].map(|key| target.key_file(key)) {
            if !workshop.path(&file).exists() {
                workshop.write(&file, new_key(target)?)?;
            }
        }
        let mut prepared = Self { target, workshop, seconds: 0.0 };
        prepared.seconds = prepared.time(prepared.original(), 10)?.1;
        Ok(prepared)
    }

    pub fn original(&self) -> Command {
        Command::new(self.workshop.path(self.target.program))
    }

    /// As many operations as the original does in `time`, within the bounds.
    pub fn operations_in(&self, time: Duration, least: u64, most: u64) -> u64 {
        ((time.as_secs_f64() / self.seconds) as u64).clamp(least, most)
    }

    fn time(&self, program: Command, operations: u64) -> Result<Timed> {
        let arguments = self.target.arguments(Key::Production, operations);
        let (output, seconds) = time(self.workshop, program, &arguments)?;
        Ok((output, seconds / operations as f64))
    }

    /// Seconds for one operation, in the original and in `other`.
    pub fn race(
        &self,
        operations: u64,
        budget: Duration,
        other: impl Fn() -> Command,
    ) -> Result<Paired> {
        race(budget, |is_other| {
            self.time(if is_other { other() } else { self.original() }, operations)
        })
    }
}

/// What a program printed, and its processor seconds.
type Timed = (Vec<u8>, f64);

/// Of a program that tells its own time.
pub fn time(workshop: &Workshop, program: Command, arguments: &str) -> Result<Timed> {
    let output = run(workshop.adopt(program).args(arguments.split(' ')).arg("-"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    let nanoseconds = said.split_whitespace().last().and_then(|it| it.parse::<f64>().ok());
    let nanoseconds = nanoseconds.with_context(|| format!("expected times, and got {said:?}"))?;
    Ok((output.stdout, nanoseconds / 1e9))
}

/// The original, `time(false)`, against another that has to print the same.
pub fn race(budget: Duration, time: impl Fn(bool) -> Result<Timed>) -> Result<Paired> {
    let pairs = interleave(LEAST_PAIRS, budget, time)?;
    ensure!(pairs.iter().all(|[one, other]| one.0 == other.0), "the results differ");
    let seconds = Vec::from_iter(pairs.iter().map(|[one, other]| [one.1, other.1]));
    Paired::of(&seconds).context("nothing was timed")
}

/// Builds `targets/SOURCE.c` as `program` in the workshop.
pub fn compile(workshop: &Workshop, source: &str, program: &str) -> Result<()> {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("targets/{source}.c"));
    let text = std::fs::read_to_string(&source)?;
    let libraries = text.lines().next().and_then(|line| line.strip_prefix("// cc:"));
    let mut compiler = workshop.command("cc", &format!("-O2 -Wall -Wextra -o {program}"));
    run(compiler.arg(source).args(libraries.unwrap_or_default().split_whitespace())).map(drop)
}

fn new_key(target: &Target) -> Result<Vec<u8>> {
    let mut random = vec![0; 3200];
    rand_bytes(&mut random)?;
    Ok(match target.name {
        "rsa" => Rsa::generate(2048)?.private_key_to_der()?,
        "base64" => openssl::base64::encode_block(&random[..96]).into_bytes(),
        _ => random,
    })
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::crypto::catalog::TARGETS;

    /// So each does the operation that its name says, on all of its input.
    #[test]
    fn libraries_agree_on_every_operation() {
        let workshop = Workshop::new().unwrap();
        let mut results = BTreeMap::new();
        for target in &TARGETS {
            let prepared = Prepared::new(&workshop, target).unwrap();
            let [once, twice] = [1, 2].map(|it| prepared.time(prepared.original(), it).unwrap().0);
            assert_eq!(once == twice, once == b"verified\n", "{target}");
            assert_eq!(*results.entry(target.name).or_insert(twice.clone()), twice, "{target}");
        }
    }

    #[test]
    fn a_program_with_another_result_gets_no_figure() {
        let workshop = Workshop::new().unwrap();
        let prepared = Prepared::new(&workshop, &TARGETS[0]).unwrap();
        prepared.race(1, Duration::ZERO, || prepared.original()).unwrap();
        let wrong = || {
            let mut shell = Command::new("sh");
            shell.args(["-c", "echo 0; echo 1 1 >&2"]);
            shell
        };
        let error = prepared.race(1, Duration::ZERO, wrong).unwrap_err();
        assert_eq!(error.to_string(), "the results differ");
    }
}
