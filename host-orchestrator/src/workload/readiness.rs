//! Starts a workload's own command, and tells whether it is well.

use std::time::{Duration, Instant};

use cfx_formats::agent::{Outcome, Process, Request, Slot, Stream};
use cfx_formats::checks::{Check, ending};
use cfx_formats::network::Protocol;
use cfx_formats::workload::{Ready, Seconds, Workload};

use super::Error;
use super::container::Container;
use crate::guest::Agent;
use crate::system::tool::last_lines;

const CHECK_INTERVAL: Duration = Duration::from_millis(300);

/// A job has none.
pub fn checks(workload: &Workload, container: &Container) -> Result<Vec<Check>, Error> {
    let ports = workload.ports.iter().map(|port| match port.protocol {
        Protocol::Tcp => Ok(Check::Published(port.guest.get())),
        Protocol::Udp => Ok(Check::Datagrams(port.guest.get())),
    });
    let ready = workload.ready.iter().map(|ready| match ready {
        Ready::Port(port) => Ok(Check::Port(port.get())),
        Ready::Socket(path) => Ok(Check::Socket(path.0.clone())),
        Ready::Run(command) => container.process(command).map(Check::Succeeds),
    });
    ports.chain(ready).collect()
}

/// Creates the container and starts `main` in it. Returns when a server is ready, or with the outcome
/// of a job that has succeeded.
pub fn start(
    agent: &mut Agent,
    main: Option<Process>,
    checks: &[Check],
    workload: &Workload,
) -> Result<Option<Outcome>, Error> {
    agent.order(&Request::CreateContainer, |_| Ok(()))?;
    let Some(main) = main else { return Ok(None) };
    agent.spawn(Slot::Main, main, b"")?;
    if workload.is_server() {
        return wait_until_ready(agent, checks, workload.timeouts.ready).map(|()| None);
    }
    let timeout = workload.timeouts.exercise;
    let problem = match agent.wait(Slot::Main, timeout.duration())? {
        Some(outcome) if outcome.status == 0 => return Ok(Some(outcome)),
        Some(outcome) => format!("failed with {}", ending(outcome.status)),
        None => format!("{}; a server needs `ports` or `ready`", overdue(timeout)),
    };
    Err(misbehaved(agent, Slot::Main, format!("the workload's command {problem}")))
}

fn wait_until_ready(agent: &mut Agent, checks: &[Check], timeout: Seconds) -> Result<(), Error> {
    let start = Instant::now();
    let problem = loop {
        if let Some(outcome) = agent.wait(Slot::Main, CHECK_INTERVAL)? {
            break format!("ended with {} before it was ready", ending(outcome.status));
        }
        let left = timeout.duration().saturating_sub(start.elapsed());
        match first_unmet(agent, checks, left.max(CHECK_INTERVAL))? {
            None => return Ok(()),
            Some(unmet) if start.elapsed() >= timeout.duration() => {
                break format!("was not ready within {} s (timeouts.ready): {unmet}", timeout.0);
            }
            Some(_) => {}
        }
    };
    Err(misbehaved(agent, Slot::Main, format!("the server {problem}")))
}

/// Says what is wrong, if anything is. A command gets `patience` to succeed in.
fn first_unmet(
    agent: &mut Agent,
    checks: &[Check],
    patience: Duration,
) -> Result<Option<String>, Error> {
    cfx_formats::checks::first_unmet(checks, &agent.listeners()?, |process| {
        agent.spawn(Slot::Helper, process.clone(), b"")?;
        Ok(agent.wait(Slot::Helper, patience)?.map(|outcome| outcome.status))
    })
}

pub fn overdue(timeout: Seconds) -> String {
    format!("did not end within {} s (timeouts.exercise)", timeout.0)
}

/// `problem`, with the last words of the process that had it.
pub fn misbehaved(agent: &mut Agent, slot: Slot, problem: String) -> Error {
    let [stderr, stdout] = [Stream::Stderr, Stream::Stdout]
        .map(|stream| agent.output(slot, stream, 0).map(|(bytes, _)| bytes).unwrap_or_default());
    quoting(problem, &stderr, &stdout)
}

pub fn quoting(problem: String, stderr: &[u8], stdout: &[u8]) -> Error {
    let mut said = [stderr, stdout].into_iter().map(last_lines);
    Error::Misbehaved(match said.find(|lines| !lines.is_empty()) {
        Some(lines) => format!("{problem}; its output ends with:\n  {lines}"),
        None => problem,
    })
}
