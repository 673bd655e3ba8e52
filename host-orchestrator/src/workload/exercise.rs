//! Takes a loaded guest once through the workload's command and its exercises.

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpStream};
use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::time::{Duration, Instant};

use cfx_analyzer::{Launch, Session};
use cfx_formats::agent::{Outcome, Process, Slot};
use cfx_formats::checks::ending;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::profile::sha256_hex;
use cfx_formats::workload::{Action, CommandLine, Exercise, Seconds};
use sha2::{Digest, Sha256};

use super::Error;
use super::container::Container;
use super::file::WorkloadFile;
use super::readiness::{self, misbehaved, overdue, quoting};
use super::witnessed::Witnessed;
use crate::guest::{Agent, persist};
use crate::system::interrupt::POLL_INTERVAL;
use crate::system::tool;
use crate::terminal::progress::{self, Step};

const COMMAND: &str = "the workload's command";

pub struct Pass<'a> {
    pub workload: &'a WorkloadFile,
    pub container: &'a Container,
    pub ports: &'a [PublishedPort],
    pub agent: &'a mut Agent,
    /// Watches the workload's command and its `run` exercises.
    pub session: Option<&'a Session>,
}

#[derive(Default)]
pub struct Passed {
    pub witnessed: Vec<Witnessed>,
    /// Of the start and of each exercise, by name.
    pub durations: Vec<(String, Duration)>,
}

impl Pass<'_> {
    pub fn run(&mut self, step: &Step) -> Result<Passed, Error> {
        let settings = &self.workload.settings;
        let main = self.container.command().map(|command| self.watched(&command)).transpose()?;
        let checks = readiness::checks(settings, self.container)?;
        let Passed { mut witnessed, mut durations } = Passed::default();
        let (has_command, started) = (main.is_some(), Instant::now());
        if let Some(outcome) = readiness::start(self.agent, main, &checks, settings)? {
            witnessed.extend(Witnessed::both(COMMAND, outcome));
        }
        let start = if settings.is_server() { "until the server is ready" } else { COMMAND };
        durations.extend(has_command.then(|| (start.into(), started.elapsed())));
        for (index, exercise) in settings.exercises.iter().enumerate() {
            let name = format!("exercise {} ({})", index + 1, exercise.action);
            step.update(&name);
            let started = Instant::now();
            let outcome = self.exercise(&name, exercise);
            durations.push((name.clone(), started.elapsed()));
            // A client fails when its server does, so the server's end is the better account.
            self.check_server()?;
            let [status, output] = Witnessed::both(&name, outcome?);
            let output = if exercise.compare_output { output } else { output.waived() };
            let has_status = !matches!(exercise.action, Action::Port(_));
            witnessed.extend([has_status.then_some(status), Some(output)].into_iter().flatten());
        }
        witnessed.extend(self.stop()?);
        Ok(Passed { witnessed, durations })
    }

    fn stop(&mut self) -> Result<Option<Witnessed>, Error> {
        let settings = &self.workload.settings;
        let grace = settings.timeouts.stop;
        let killed = self.agent.stop_container(self.container.stop_signal, grace.0)?;
        for name in &killed {
            progress::line(format_args!(
                "  {name:?} did not stop within {} s and was killed",
                grace.0
            ));
        }
        if !settings.is_server() {
            return Ok(None);
        }
        let outcome = self.agent.wait(Slot::Main, grace.duration())?;
        let status = outcome.map(|outcome| Witnessed::status("the server", outcome.status));
        // The analyzer can slow a server past its grace period. A real hang shows in the plain pass.
        let was_cut_short = self.session.is_some() && !killed.is_empty();
        Ok(status.map(|status| if was_cut_short { status.waived() } else { status }))
    }

    fn check_server(&mut self) -> Result<(), Error> {
        if !self.workload.settings.is_server() {
            return Ok(());
        }
        match self.agent.wait(Slot::Main, Duration::ZERO)? {
            Some(Outcome { status, .. }) if status != 0 => {
                let problem = format!("the server ended with {}", ending(status));
                Err(misbehaved(self.agent, Slot::Main, problem))
            }
            _ => Ok(()),
        }
    }

    fn watched(&self, command: &CommandLine) -> Result<Process, Error> {
        let mut process = self.container.process(command)?;
        if let Some(session) = self.session {
            let Launch { executable, environment } = session.launch(&process.executable);
            let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
            process.executable = executable;
            process.environment.extend(environment.into_iter().map(|it| (text(it.0), text(it.1))));
        }
        Ok(process)
    }

    fn exercise(&mut self, name: &str, exercise: &Exercise) -> Result<Outcome, Error> {
        let timeout = self.workload.settings.timeouts.exercise;
        let process = match &exercise.action {
            Action::Run(command) => self.watched(command)?,
            Action::Client(command) => self.container.process(command)?,
            Action::Host(command) => return self.on_host(name, exercise, command, timeout),
            Action::Port(port) => return self.request(name, port.get(), &exercise.input, timeout),
        };
        self.agent.spawn(Slot::Helper, process, exercise.input.as_bytes())?;
        let problem = match self.agent.wait(Slot::Helper, timeout.duration())? {
            Some(outcome) if outcome.status == i32::from(exercise.status) => return Ok(outcome),
            Some(outcome) => wrong_status(exercise, outcome.status),
            None => overdue(timeout),
        };
        Err(misbehaved(self.agent, Slot::Helper, format!("{name} {problem}")))
    }

    fn on_host(
        &self,
        name: &str,
        exercise: &Exercise,
        command: &CommandLine,
        timeout: Seconds,
    ) -> Result<Outcome, Error> {
        let words = command.words();
        let (program, arguments) = words.split_first().ok_or(Error::NoCommand)?;
        let is_path = program.contains('/');
        let mut command = Command::new(if is_path {
            self.workload.locate(program.as_ref())
        } else {
            program.into()
        });
        let variable = |it: &PublishedPort| {
            let suffix = if it.protocol.is_tcp() { "" } else { "_UDP" };
            (format!("CFX_PORT_{}{suffix}", it.guest), it.host.to_string())
        };
        command.args(arguments).envs(self.ports.iter().map(variable));
        command.current_dir(self.workload.folder());
        let output =
            tool::capture(&mut command, exercise.input.as_bytes(), timeout.duration(), |_| {})
                .map_err(|cause| Error::Misbehaved(format!("{name} cannot run: {cause}")))?
                .ok_or_else(|| Error::Misbehaved(format!("{name} {}", overdue(timeout))))?;
        let status = output.status.code().unwrap_or(128 + output.status.signal().unwrap_or(0));
        if status != i32::from(exercise.status) {
            let problem = format!("{name} {}", wrong_status(exercise, status));
            return Err(quoting(problem, &output.stderr, &output.stdout));
        }
        Ok(Outcome { status, stdout_sha256: sha256_hex(&output.stdout) })
    }

    fn request(
        &mut self,
        name: &str,
        port: u16,
        input: &str,
        timeout: Seconds,
    ) -> Result<Outcome, Error> {
        let published = self
            .ports
            .iter()
            .find(|it| it.guest == port && it.protocol.is_tcp())
            .map_or(0, |it| it.host);
        let problem = match exchange(published, input.as_bytes(), timeout.duration()) {
            Ok(Some(stdout_sha256)) => return Ok(Outcome { status: 0, stdout_sha256 }),
            Ok(None) => "got no answer".into(),
            Err(cause) if cause.kind() == io::ErrorKind::TimedOut => overdue(timeout),
            Err(cause) => format!("failed: {cause}"),
        };
        Err(misbehaved(self.agent, Slot::Main, format!("{name} to the server {problem}")))
    }
}

fn wrong_status(exercise: &Exercise, status: i32) -> String {
    match exercise.status {
        0 => format!("failed with {}", ending(status)),
        wanted => format!("ended with {}, not {wanted}", ending(status)),
    }
}

/// Sends `input`, closes that direction, and hashes the whole answer if there is one.
fn exchange(port: u16, mut input: &[u8], patience: Duration) -> io::Result<Option<String>> {
    let start = Instant::now();
    let left = || patience.checked_sub(start.elapsed()).ok_or(io::ErrorKind::TimedOut);
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_read_timeout(Some(POLL_INTERVAL))?;
    socket.set_write_timeout(Some(POLL_INTERVAL))?;
    while !input.is_empty() {
        input = &input[persist(left()?, || socket.write(input))?..];
    }
    socket.shutdown(Shutdown::Write)?;
    let (mut answer, mut buffer) = (None, [0; 8192]);
    while let count @ 1.. = persist(left()?, || socket.read(&mut buffer))? {
        answer.get_or_insert_with(Sha256::new).update(&buffer[..count]);
    }
    Ok(answer.map(|hash| format!("{:x}", hash.finalize())))
}
