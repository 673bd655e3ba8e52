//! `cfxctl drift DIR`

use std::fmt::Write;
use std::path::{Path, PathBuf};

use cfx_formats::drift::Drift;
use clap::Args;

use crate::fleet;
use crate::pipeline::drift::Events;
use crate::report::drift::{places, totals};
use crate::system::root::Root;
use crate::terminal;
use crate::terminal::failure::Failure;

#[derive(Debug, Args)]
pub struct Show {
    /// A folder that `cfxctl harden --out` wrote, or a copy of its drift.log
    #[arg(value_name = "DIR", required_unless_present = "workload")]
    pub source: Option<PathBuf>,
    /// Instead, ask this workload's guests, and list what its release does not cover yet
    #[arg(long, value_name = "FILE", conflicts_with = "source")]
    pub workload: Option<PathBuf>,
    /// Print the events as JSON, which `harden --drift` also takes
    #[arg(long)]
    pub json: bool,
}

pub fn show(options: &Show) -> Result<(), Failure> {
    if let Some(workload) = &options.workload {
        return fleet::commands::drift::show(workload, options.json)
            .map_err(fleet::Error::into_failure);
    }
    let Events { path, drift } = Events::load(options.source.as_deref().unwrap_or(Path::new(".")))?;
    Ok(terminal::print(&drift, &describe(&drift, &path.unwrap_or_default()), options.json)?)
}

fn describe(drift: &Drift, log: &Path) -> String {
    let (mut text, log) =
        (places(drift, Some(&Root::new(Path::new("/"), Path::new("/")))), terminal::quoted(log));
    if drift.lost > 0 {
        let _ = writeln!(text, "{} more events found no room in the log", drift.lost);
    }
    let _ = match (drift.event_count(), drift.starts) {
        (0, 0) => {
            writeln!(text, "Nothing is known: no hardened program that can write {log} has run")
        }
        (0, starts) => writeln!(text, "No drift (starts recorded: {starts})"),
        _ => writeln!(
            text,
            "{} To cover these places, harden again with --drift {log}",
            totals(drift)
        ),
    };
    text
}
