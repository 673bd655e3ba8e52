//! One `[[exercise]]` table.

use std::fmt;
use std::num::NonZeroU16;

use serde::Deserialize;

use super::CommandLine;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "Table")]
pub struct Exercise {
    pub action: Action,
    /// A command's standard input, or what is sent to a port.
    pub input: String,
    /// The exit status that means success.
    pub status: u8,
    pub compare_output: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    /// Runs in the container, under the analyzer.
    Run(CommandLine),
    /// Runs in the container, unwatched.
    Client(CommandLine),
    /// Runs on this machine, unwatched.
    Host(CommandLine),
    /// Connects to this port of the workload.
    Port(NonZeroU16),
}

impl fmt::Display for Action {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Run(line) | Self::Client(line) | Self::Host(line) => line.fmt(formatter),
            Self::Port(port) => write!(formatter, "a request to port {port}"),
        }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    run: Option<CommandLine>,
    client: Option<CommandLine>,
    host: Option<CommandLine>,
    port: Option<NonZeroU16>,
    #[serde(default)]
    input: String,
    status: Option<u8>,
    compare_output: Option<bool>,
}

impl TryFrom<Table> for Exercise {
    type Error = &'static str;

    fn try_from(table: Table) -> Result<Self, Self::Error> {
        let commands = [&table.run, &table.client, &table.host];
        if commands.into_iter().flatten().any(|line| line.words().is_empty()) {
            return Err("the exercise's command is empty");
        }
        let action = match (table.run, table.client, table.host, table.port) {
            (Some(line), None, None, None) => Action::Run(line),
            (None, Some(line), None, None) => Action::Client(line),
            (None, None, Some(line), None) => Action::Host(line),
            (None, None, None, Some(port)) if table.status.is_none() => Action::Port(port),
            (None, None, None, Some(_)) => return Err("a request to a port has no `status`"),
            _ => return Err("an exercise needs exactly one of `run`, `client`, `host` and `port`"),
        };
        Ok(Self {
            action,
            input: table.input,
            status: table.status.unwrap_or(0),
            compare_output: table.compare_output.unwrap_or(true),
        })
    }
}
