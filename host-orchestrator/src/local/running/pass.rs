//! Takes a command once through its start, its exercises and its end.

use std::ffi::OsStr;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use cfx_formats::manifest::Exercising;
use cfx_formats::workload::{CommandLine, Ready, Timeouts};
use rustix::process::Signal;
use sha2::{Digest, Sha256};

use super::capture::Fingerprint;
use super::input::Input;
use super::process::{Running, STRAGGLER_GRACE};
use super::readiness;
use super::usage::Usage;
use crate::system::interrupt::POLL_INTERVAL;
use crate::terminal::progress;

/// A client fails a moment before the server's death can be seen.
const DEATH_NOTICE: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the command {0}")]
    Misbehaved(Problem),
    #[error(transparent)]
    Readiness(#[from] readiness::Error),
    #[error("cannot run the command: {0}")]
    Io(#[from] io::Error),
}

/// Continues a sentence whose subject is the command.
#[derive(Debug, thiserror::Error)]
#[error("{ending}{last_words}")]
pub struct Problem {
    pub ending: String,
    /// They may be secret, so they are for messages and not for reports.
    last_words: String,
}

/// What a pass gave in which the command and its exercises succeeded.
pub struct Witnessed {
    /// Whether it was still running when its exercises were due.
    pub is_server: bool,
    /// Whether the command's own output and files are results, and not a server's logs.
    pub has_results: bool,
    pub outputs: Vec<(String, Fingerprint)>,
    /// The command's own, except that a server's wall-clock time is that of its exercises.
    pub usage: Usage,
}

pub struct Pass<'a> {
    pub exercising: Option<&'a Exercising>,
    /// For a job, for a server to get ready, and for each exercise.
    pub limit: Duration,
}

impl Pass<'_> {
    pub fn run(
        &self,
        command: &Command,
        name: &OsStr,
        inputs: &mut [Input],
    ) -> Result<Witnessed, Error> {
        self.exercising.iter().try_for_each(|it| readiness::check_vacant(&it.ready))?;
        let mut main = Running::start(command, name, inputs)?;
        let witnessed = match self.exercising {
            Some(exercising) => self.exercise(&mut main, exercising),
            None => self.run_alone(&mut main),
        };
        if matches!(witnessed, Err(Error::Misbehaved(_))) && main.family.status().is_some() {
            // A daemon that is asked to stop takes its pid file and its sockets with it.
            main.stop(Signal::TERM, STRAGGLER_GRACE)?;
        }
        main.end()?;
        witnessed
    }

    fn run_alone(&self, main: &mut Running) -> Result<Witnessed, Error> {
        self.wait_for_job(main)?;
        let outputs = own_outputs(main);
        let is_server = main.lingers()?;
        main.stop(Signal::TERM, STRAGGLER_GRACE)?;
        Ok(Witnessed { is_server, has_results: true, outputs, usage: main.family.usage() })
    }

    fn exercise(&self, main: &mut Running, exercising: &Exercising) -> Result<Witnessed, Error> {
        match exercising.ready.is_empty() {
            true => self.wait_for_job(main)?,
            false => self.wait_until_ready(main, exercising)?,
        }
        let is_server = !exercising.ready.is_empty() || main.lingers()?;
        let mut outputs = if is_server { Vec::new() } else { own_outputs(main) };
        let mut exercised = Duration::ZERO;
        for (index, line) in exercising.exercises.iter().enumerate() {
            let name = format!("exercise {} ({line})", index + 1);
            let mut client = start_unwatched(line, exercising)?;
            let problem = self.problem(client.wait(self.limit, Some(main))?);
            if problem.is_some() {
                main.wait_until(DEATH_NOTICE, None, |it| death(it).is_some())?;
            }
            // A client fails when its server does, so the server's end is the better account.
            if let Some(status) = death(main).filter(|_| is_server) {
                return Err(misbehaved(main, format!("{} during {name}", ending(status))));
            }
            if let Some(problem) = problem {
                let last_words = client.stderr.last_words("The exercise's standard error")
                    + &main.stderr.last_words("The command's standard error");
                let ending = format!("failed {name}, which {problem}");
                return Err(Error::Misbehaved(Problem { ending, last_words }));
            }
            outputs.push((format!("the output of {name}"), client.stdout.fingerprint()));
            exercised += client.family.usage().wall;
        }
        if is_server {
            let status = Sha256::digest(stop(main, exercising)?).into();
            outputs.push(("the exit status of the server".into(), status));
        }
        let own = main.family.usage();
        let usage = Usage { wall: if is_server { exercised } else { own.wall }, ..own };
        Ok(Witnessed { is_server, has_results: !is_server, outputs, usage })
    }

    fn wait_for_job(&self, main: &mut Running) -> Result<(), Error> {
        let status = main.wait(self.limit, None)?;
        let advice = match (status, self.exercising) {
            (Some(_), _) => "",
            (None, Some(_)) => "; a server that stays in the foreground needs --ready",
            (None, None) => "; a server needs --ready and --exercise",
        };
        self.problem(status).map_or(Ok(()), |problem| Err(misbehaved(main, problem + advice)))
    }

    fn wait_until_ready(&self, main: &mut Running, exercising: &Exercising) -> Result<(), Error> {
        let started = Instant::now();
        let problem = loop {
            main.wait_until(POLL_INTERVAL, None, |it| it.family.is_gone())?;
            if let Some(status) = death(main).or(main.family.last_status()) {
                main.wait(Duration::ZERO, None)?;
                break format!("{} before it was ready", ending(status));
            }
            let left = self.limit.saturating_sub(started.elapsed());
            match first_unmet(main, exercising, left.max(STRAGGLER_GRACE))? {
                None => return Ok(()),
                Some(unmet) if left.is_zero() => {
                    let seconds = self.limit.as_secs();
                    break format!("was not ready within {seconds} s (see --timeout): {unmet}");
                }
                Some(_) => {}
            }
        };
        Err(misbehaved(main, problem))
    }

    fn problem(&self, status: Option<ExitStatus>) -> Option<String> {
        let seconds = self.limit.as_secs();
        match status {
            Some(status) => (!status.success()).then(|| ending(status)),
            None => {
                Some(format!("did not finish within {seconds} s and was stopped (see --timeout)"))
            }
        }
    }
}

/// Says what is wrong, if anything is. A command gets `patience` to succeed in.
fn first_unmet(
    main: &mut Running,
    exercising: &Exercising,
    patience: Duration,
) -> Result<Option<String>, Error> {
    for ready in &exercising.ready {
        let is_met = match ready {
            Ready::Run(line) => {
                let status = start_unwatched(line, exercising)?.wait(patience, Some(main))?;
                status.is_some_and(|status| status.success())
            }
            _ => readiness::is_heard(ready)?,
        };
        if !is_met {
            return Ok(Some(readiness::unmet(ready)));
        }
    }
    Ok(None)
}

fn start_unwatched(line: &CommandLine, exercising: &Exercising) -> io::Result<Running<'static>> {
    let words = line.words();
    let (program, arguments) = words.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let mut command = Command::new(program);
    let folder = &exercising.working_folder;
    command.args(arguments).current_dir(folder).env("PWD", folder);
    Running::start(&command, program.as_ref(), &mut [])
}

/// Says how the server took its stop signal.
fn stop(main: &mut Running, exercising: &Exercising) -> io::Result<String> {
    let signal = Signal::from_named_raw(exercising.stop_signal).unwrap_or(Signal::TERM);
    let grace = Timeouts::default().stop;
    let stopped = main.stop(signal, grace.duration())?;
    for name in &stopped.survivors {
        progress::line(format_args!("  {name:?} did not stop within {} s and was killed", grace.0));
    }
    // Whether a dying process leaves a core depends on limits that are not ours to compare.
    let failure = stopped.failure.map(|it| (it.code(), it.signal()));
    Ok(format!("{failure:?} {}", stopped.survivors.is_empty()))
}

/// A server may go into the background, and an exercise may stop it, but it must not fail.
fn death(main: &Running) -> Option<ExitStatus> {
    [main.family.status(), main.family.last_status()].into_iter().flatten().find(|it| !it.success())
}

fn own_outputs(main: &Running) -> Vec<(String, Fingerprint)> {
    let streams = [("standard output", &main.stdout), ("standard error", &main.stderr)];
    streams.map(|(name, stream)| (name.into(), stream.fingerprint())).into()
}

fn ending(status: ExitStatus) -> String {
    match status.code() {
        Some(code) => format!("exited with status {code}"),
        None => format!("was killed by {status}"),
    }
}

fn misbehaved(main: &Running, ending: String) -> Error {
    Error::Misbehaved(Problem { ending, last_words: main.stderr.last_words("Its standard error") })
}
