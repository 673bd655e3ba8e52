//! One case's three programs: the original, one with masking alone, and one with its channels closed.

use std::process::Output;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use cfx_formats::drift::Drift;
use cfx_formats::report::Report;
use openssl::rand::rand_bytes;

use super::catalog::Case;
use super::welch;
use crate::targets::compile;
use crate::workshop::{Workshop, document, run};

/// A build that is very slow gets no more than this for a comparison or for its rounds.
const PATIENCE: Duration = Duration::from_secs(3);
const COMPARED_SECRETS: usize = 2000;
pub const ROUNDS: usize = 25;
/// Of each program, in one round.
pub const ROUND_TIME: Duration = Duration::from_millis(20);
const MOST_TIMED_SECRETS: usize = 1024;
/// Of the slowest program, for the timing test.
const SAMPLING_TIME: Duration = Duration::from_secs(2);
const LEAST_SAMPLES: usize = 500;
const MOST_SAMPLES: usize = 200_000;

#[derive(Clone, Copy, Debug)]
pub enum Build {
    Original,
    Masked,
    Closed,
}

impl Build {
    const ALL: [Self; 3] = [Self::Original, Self::Masked, Self::Closed];
}

pub struct Builds<'a> {
    workshop: &'a Workshop,
    case: &'static Case,
    /// Holds all of the case's files.
    folder: String,
}

impl<'a> Builds<'a> {
    pub fn compile(workshop: &'a Workshop, case: &'static Case) -> Result<Self> {
        let folder = format!("channels-{}-{}", case.program, case.short.replace(':', "-"));
        std::fs::create_dir(workshop.path(&folder))?;
        let builds = Self { workshop, case, folder };
        compile(workshop, &format!("channels/{}", case.program), &builds.program(Build::Original))?;
        builds.run(Build::Original, "check")?;
        Ok(builds)
    }

    /// The report of the closed build.
    pub fn harden(&self) -> Result<Report> {
        let file = self.write_secrets(&self.own_secrets(1, self.case.analysed)?)?;
        let (folder, original) = (&self.folder, self.program(Build::Original));
        let harden = |build: Build, channels| {
            document::<Report>(&mut self.workshop.cfxctl(&format!(
                "harden --json --out {folder}/{build:?} --channels {channels} --secret-file {file} \
                 -- {original} run {} {file}",
                self.case.short
            )))
        };
        harden(Build::Masked, "ciphertext")?;
        harden(Build::Closed, self.case.channels)
    }

    /// For how many secrets, none of them analysed, all builds gave the same results.
    pub fn compare_results(&self) -> Result<usize> {
        let count = self.operations_in(PATIENCE)?.clamp(1, COMPARED_SECRETS);
        self.compare(self.case.short, &self.own_secrets(2, count)?).map(|_| count)
    }

    /// For each round, the seconds that one operation takes each build.
    pub fn time(&self, target: &str) -> Result<Vec<[f64; 3]>> {
        let estimates = self.estimate(target)?;
        let fitting = |seconds: f64| (ROUND_TIME.as_secs_f64() / seconds).ceil() as usize;
        let count = fitting(estimates[Build::Closed as usize]).clamp(2, MOST_TIMED_SECRETS);
        let file = self.compare(target, &self.random_secrets(target, count)?)?;
        let (started, mut rounds) = (Instant::now(), Vec::new());
        while rounds.len() < 3 || (rounds.len() < ROUNDS && started.elapsed() < PATIENCE) {
            let mut round = [0.0; 3];
            for build in Build::ALL.into_iter().cycle().skip(rounds.len()).take(3) {
                let passes = fitting(estimates[build as usize] * count as f64);
                round[build as usize] = self.seconds(build, target, &file, passes)? / count as f64;
            }
            rounds.push(round);
        }
        Ok(rounds)
    }

    /// The number of operations, and for each build how far their times tell a fixed secret from random
    /// ones. `None` if operations are too slow for that.
    pub fn test_timing(&self) -> Result<Option<(usize, [f64; 3])>> {
        let (target, length) = (self.case.short, self.secret_bytes(self.case.short)?);
        let count = self.operations_in(SAMPLING_TIME)?.min(MOST_SAMPLES);
        if count < LEAST_SAMPLES {
            return Ok(None);
        }
        let fixed = match self.case.fixed {
            Some(number) => self.own_secrets(3, number + 1)?.split_off(number * length),
            None => vec![0; length],
        };
        let (mut secrets, mut coins) = (self.random_secrets(target, count)?, vec![0; count]);
        rand_bytes(&mut coins)?;
        let are_fixed = Vec::from_iter(coins.iter().map(|coin| coin % 2 == 0));
        for (secret, _) in secrets.chunks_mut(length).zip(&are_fixed).filter(|(_, is)| **is) {
            secret.copy_from_slice(&fixed);
        }
        let file = self.write_secrets(&secrets)?;
        let statistics = for_each_build(|build| {
            let printed = self.run(build, &format!("cycles {target} {file}"))?.stdout;
            let printed = String::from_utf8(printed)?;
            let cycles = printed.lines().next().unwrap_or_default().split_whitespace();
            let cycles: Vec<f64> = cycles.map(str::parse).collect::<Result<_, _>>()?;
            ensure!(cycles.len() == count, "expected {count} times, and got {}", cycles.len());
            welch::largest_t(&cycles, &are_fixed).context("too few times to compare")
        })?;
        Ok(Some((count, statistics)))
    }

    /// What the closed build has recorded so far.
    pub fn drift(&self) -> Result<Drift> {
        let arguments = format!("drift --json {}/{:?}", self.folder, Build::Closed);
        document(&mut self.workshop.cfxctl(&arguments))
    }

    fn operations_in(&self, time: Duration) -> Result<usize> {
        Ok((time.as_secs_f64() / self.estimate(self.case.short)?[Build::Closed as usize]) as usize)
    }

    fn estimate(&self, target: &str) -> Result<[f64; 3]> {
        const COUNT: usize = 8;
        let file = self.write_secrets(&self.random_secrets(target, COUNT)?)?;
        for_each_build(|build| Ok(self.seconds(build, target, &file, 1)? / COUNT as f64))
    }

    /// Of one pass over the file.
    fn seconds(&self, build: Build, target: &str, file: &str, passes: usize) -> Result<f64> {
        let said = self.run(build, &format!("time {target} {file} {passes}"))?.stderr;
        let said = String::from_utf8_lossy(&said);
        let nanoseconds = said.split_whitespace().last().and_then(|it| it.parse::<f64>().ok());
        let nanoseconds = nanoseconds.with_context(|| format!("expected a time, and got {said:?}"));
        Ok(nanoseconds? / 1e9 / passes as f64)
    }

    /// Returns the file that holds the secrets.
    fn compare(&self, target: &str, secrets: &[u8]) -> Result<String> {
        let file = self.write_secrets(secrets)?;
        let digest = |build| Ok(self.run(build, &format!("run {target} {file}"))?.stdout);
        let [original, masked, closed] = for_each_build(digest)?;
        ensure!(original == masked && original == closed, "the results of {target} differ");
        Ok(file)
    }

    /// The program's own include the rare cases of its target.
    fn own_secrets(&self, seed: u64, count: usize) -> Result<Vec<u8>> {
        let arguments = format!("secrets {} {seed} {count}", self.case.short);
        Ok(self.run(Build::Original, &arguments)?.stdout)
    }

    fn secret_bytes(&self, target: &str) -> Result<usize> {
        Ok(self.run(Build::Original, &format!("secrets {target} 0 1"))?.stdout.len())
    }

    fn random_secrets(&self, target: &str, count: usize) -> Result<Vec<u8>> {
        let mut secrets = vec![0; count * self.secret_bytes(target)?];
        rand_bytes(&mut secrets)?;
        Ok(secrets)
    }

    fn write_secrets(&self, secrets: &[u8]) -> Result<String> {
        let file = format!("{}/secrets", self.folder);
        self.workshop.write(&file, secrets).map(|()| file)
    }

    fn program(&self, build: Build) -> String {
        match build {
            Build::Original => format!("{}/{}", self.folder, self.case.program),
            _ => format!("{}/{build:?}/bin/{}", self.folder, self.case.program),
        }
    }

    fn run(&self, build: Build, arguments: &str) -> Result<Output> {
        run(&mut self.workshop.command(self.workshop.path(&self.program(build)), arguments))
    }
}

fn for_each_build<T>(work: impl Fn(Build) -> Result<T>) -> Result<[T; 3]> {
    let [original, masked, closed] = Build::ALL.map(work);
    Ok([original?, masked?, closed?])
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::catalog::CASES;
    use super::*;

    #[test]
    fn targets_give_known_answers_and_the_libraries_agree_on_aes() {
        let (workshop, mut aes_digests) = (Workshop::new().unwrap(), BTreeSet::new());
        for case in &CASES {
            let builds = Builds::compile(&workshop, case).unwrap();
            for (target, _) in case.timed {
                let [one, other] = [2, 3].map(|count| {
                    let file =
                        builds.write_secrets(&builds.own_secrets(1, count).unwrap()).unwrap();
                    builds.run(Build::Original, &format!("run {target} {file}")).unwrap().stdout
                });
                assert_ne!(one, other, "{}", case.name(target));
                aes_digests.extend((*target == "aes").then_some(one));
            }
        }
        assert_eq!(aes_digests.len(), 1);
    }
}
