//! The options that make `harden` and `verify` drive a server.

use std::path::{self, Component, PathBuf};
use std::{env, io};

use cfx_formats::manifest::Exercising;
use cfx_formats::workload::{CommandLine, GuestPath, Ready};
use clap::Args;

use crate::system::stop_signal;

#[derive(Debug, Default, PartialEq, Args)]
pub struct ExerciseOptions {
    /// A shell command to run, unwatched, once the program is ready or has gone into the background.
    /// It must succeed, and its output is compared (repeatable)
    #[arg(long = "exercise", value_name = "COMMAND", value_parser = script)]
    exercises: Vec<CommandLine>,
    /// The program is a server, and is ready when something listens here: tcp:PORT, or a Unix
    /// socket's path (repeatable)
    #[arg(long, value_name = "ADDRESS", value_parser = address)]
    ready: Vec<Ready>,
    /// The program is a server, and is ready when this shell command succeeds
    #[arg(long, value_name = "COMMAND", value_parser = script)]
    ready_run: Option<CommandLine>,
    /// The signal that stops the server after the exercises [default: TERM]
    #[arg(long, value_name = "SIGNAL", value_parser = signal)]
    stop_signal: Option<i32>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("a server needs at least one --exercise: only what the exercises reach is verified")]
    NoExercise,
    #[error("the exercises were run in {0}, which is gone; give them again with --exercise")]
    WorkingFolderGone(PathBuf),
    #[error("cannot tell the current folder: {0}")]
    NoWorkingFolder(#[from] io::Error),
}

impl ExerciseOptions {
    /// What was `recorded`, with each part replaced that the command line gives anew. Recorded
    /// exercises run in the recorded folder, and new ones in the current.
    pub fn over(&self, recorded: Option<&Exercising>) -> Result<Option<Exercising>, Error> {
        let mut exercising = match recorded {
            Some(recorded) => recorded.clone(),
            None if *self == Self::default() => return Ok(None),
            None if self.exercises.is_empty() => return Err(Error::NoExercise),
            None => Exercising {
                ready: Vec::new(),
                exercises: Vec::new(),
                stop_signal: libc::SIGTERM,
                working_folder: PathBuf::new(),
            },
        };
        if !self.exercises.is_empty() {
            exercising.exercises = self.exercises.clone();
            exercising.working_folder = env::current_dir()?;
        }
        let ready = self.ready.iter().cloned().chain(self.ready_run.clone().map(Ready::Run));
        let ready: Vec<_> = ready.collect();
        if !ready.is_empty() {
            exercising.ready = ready;
        }
        exercising.stop_signal = self.stop_signal.unwrap_or(exercising.stop_signal);
        match exercising.working_folder.is_dir() {
            true => Ok(Some(exercising)),
            false => Err(Error::WorkingFolderGone(exercising.working_folder)),
        }
    }
}

fn script(text: &str) -> Result<CommandLine, &'static str> {
    match text.trim() {
        "" => Err("the command is empty"),
        _ => Ok(CommandLine::Script(text.into())),
    }
}

fn address(text: &str) -> Result<Ready, String> {
    let is_number = |text: &str| text.bytes().all(|byte| byte.is_ascii_digit());
    let expected = || "expected tcp:PORT with a port from 1 to 65535, or a socket's path".into();
    match text.strip_prefix("tcp:").or(is_number(text).then_some(text)) {
        Some(port) => port.parse().map(Ready::Port).map_err(|_| expected()),
        // A host and a port, or a URL.
        None if text.contains("://") || text.rsplit(':').next().is_some_and(is_number) => {
            Err(expected())
        }
        None => socket_path(text).map_err(|cause| format!("cannot find its folder: {cause}")),
    }
}

/// The server may make the socket's folder itself, so that is looked up only to resolve a `..`.
fn socket_path(text: &str) -> io::Result<Ready> {
    let mut path = PathBuf::new();
    for part in path::absolute(text)?.components() {
        path.push(part);
        if part == Component::ParentDir {
            path = path.canonicalize()?;
        }
    }
    Ok(Ready::Socket(GuestPath(path)))
}

fn signal(name: &str) -> Result<i32, &'static str> {
    stop_signal::number(name).ok_or("expected TERM, INT, QUIT, HUP, USR1, USR2, KILL or a number")
}
