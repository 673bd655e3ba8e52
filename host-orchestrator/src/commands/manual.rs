//! `cfxctl completions`, `man` and `licences`: what a package installs beside the program.

use std::fs;
use std::path::PathBuf;

use clap::{Args, CommandFactory};
use clap_complete::Shell;

use crate::cli::Cli;
use crate::terminal;
use crate::terminal::failure::Failure;

const NOTICES: &str = include_str!(env!("CFX_NOTICES"));

#[derive(Debug, Args)]
pub struct Completions {
    /// The shell to complete for
    shell: Shell,
}

#[derive(Debug, Args)]
pub struct Man {
    /// The folder to write, such as ~/.local/share/man/man1
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
}

pub fn completions(options: &Completions) -> Result<(), Failure> {
    // The generators panic when a write fails, and offer hidden commands.
    let (mut script, whole) = (Vec::new(), Cli::command());
    let shown = whole.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command =
        clap::Command::new("cfxctl").version(env!("CARGO_PKG_VERSION")).subcommands(shown);
    clap_complete::generate(options.shell, &mut command, whole.get_name(), &mut script);
    Ok(terminal::write(&script)?)
}

pub fn man(Man { out }: &Man) -> Result<(), Failure> {
    let written =
        fs::create_dir_all(out).and_then(|()| clap_mangen::generate_to(Cli::command(), out));
    written
        .map_err(|cause| Failure::refused(format_args!("cannot write {}: {cause}", out.display())))
}

pub fn licences() -> Result<(), Failure> {
    Ok(terminal::write(NOTICES.as_bytes())?)
}
