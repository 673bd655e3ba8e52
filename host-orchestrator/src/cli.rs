//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;

use cfx_formats::settings::{Channel, Level, MaskGenerator, Masking, Optimize};
use cfx_formats::tolerance::{Pattern, Threshold, Tolerance};
use clap::{Args, Parser, Subcommand};

use crate::commands::attest::Attest;
use crate::commands::audit::AuditOptions;
use crate::commands::builds::{Firmware, Kernel};
use crate::commands::doctor::Doctor;
use crate::commands::init::Init;
use crate::commands::locate::Locate;
use crate::commands::schedule::Schedule;
use crate::commands::trust::Trust;
use crate::commands::{drift, manual, report};
use crate::fleet::commands::arguments::FleetCommand;
use crate::hosts::HostOptions;
use crate::local::Bench;
use crate::local::exercising::ExerciseOptions;
use crate::local::running::keeper::Keep;
use crate::pipeline::rewrite::cache::{BadLimit, Cache};

/// Hardens programs and container images against ciphertext, cache and timing side channels.
#[derive(Debug, Parser)]
#[command(name = "cfxctl", version)]
#[command(after_help = "Exit status: 0 done, 1 a check failed, 2 bad usage or refused input.")]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Start a workload: a commented workload.toml, or a whole working one for a known server
    Init(Init),
    /// Say what a host lacks to launch SEV-SNP guests, and how to get it
    Doctor(Doctor),
    /// Analyse a command or a workload, and rewrite it so that no secret memory block repeats
    Harden(Harden),
    /// Check that a hardened program gives the original's output and masks every secret store
    Verify(Verify),
    /// Show what hardening did and left open
    Report(report::Show),
    /// List a program's secret branches, addresses and latencies and its repeating stores, and bound
    /// the bits that they leak
    Audit(AuditOptions),
    /// Measure the time and memory that a hardened program takes, against the original
    Bench(Bench),
    /// List where a hardened program has run in slow code, and how much
    Drift(drift::Show),
    /// Map a crash address back to the original module, offset and symbol
    Locate(Locate),
    /// Build the kernel that guests boot
    #[command(subcommand)]
    Kernel(Kernel),
    /// Build the firmware that checks what guests boot
    #[command(subcommand)]
    Firmware(Firmware),
    /// Show or change the chips on which a workload's guests get their secrets
    #[command(subcommand)]
    Trust(Trust),
    /// Verify SEV-SNP attestation reports, and compute the measurements to expect
    #[command(subcommand)]
    Attest(Attest),
    #[command(flatten)]
    Fleet(FleetCommand),
    /// Have systemd or Kubernetes run `cfxctl nightly`, or systemd `cfxctl serve`
    #[command(subcommand)]
    Schedule(Schedule),
    /// Print the script that completes cfxctl's commands in a shell
    Completions(manual::Completions),
    /// Write the man pages
    Man(manual::Man),
    /// Print the licence notices of the software that cfxctl contains
    #[command(alias = "licenses")]
    Licences,
    #[command(hide = true)]
    Keep(Keep),
}

#[derive(Debug, Args)]
#[command(override_usage = "cfxctl harden --out DIR [OPTIONS] -- PROGRAM [ARG]...\n       \
                            cfxctl harden --workload FILE [OPTIONS]")]
pub struct Harden {
    /// The folder to write; DIR/bin/NAME then runs like PROGRAM
    #[arg(long, value_name = "DIR", required_unless_present = "workload")]
    pub out: Option<PathBuf>,
    /// Harden the container image that this workload.toml describes, in a staging guest
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["command", "SecretSources", "ExerciseOptions"])]
    pub workload: Option<PathBuf>,
    #[command(flatten)]
    pub host: HostOptions,
    #[command(flatten)]
    pub secrets: SecretSources,
    #[command(flatten)]
    pub masking: MaskingOptions,
    #[command(flatten)]
    pub tolerance: ToleranceOptions,
    #[command(flatten)]
    pub exercising: ExerciseOptions,
    /// Also optimize for what an earlier run saw: the profile.json of its folder (repeatable)
    #[arg(long = "profile", value_name = "FILE")]
    pub profiles: Vec<PathBuf>,
    /// Also harden this library, or all in this folder, so that the program can load it later; for a
    /// workload, a path in the image (repeatable)
    #[arg(long = "module", value_name = "PATH")]
    pub modules: Vec<PathBuf>,
    /// Also optimize the places where an earlier build drifted: its folder, its drift.log, or the
    /// JSON of `cfxctl drift` (repeatable)
    #[arg(long, value_name = "PATH")]
    pub drift: Vec<PathBuf>,
    /// The limit for the original, or for its start and each exercise; hardened and analysed runs
    /// get 30 times as long [default: 60]. For a workload it replaces timeouts.ready and
    /// timeouts.exercise
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub timeout: Option<u64>,
    /// Rewrite every module anew, and keep none for later runs
    #[arg(long)]
    pub no_cache: bool,
    /// Print the report as JSON instead of a summary
    #[arg(long)]
    pub json: bool,
    /// The program to harden, and the arguments to analyse it with
    #[arg(last = true, value_name = "PROGRAM", required_unless_present = "workload")]
    #[arg(conflicts_with = "HostOptions")]
    pub command: Vec<OsString>,
}

impl Harden {
    pub fn cache(&self) -> Result<Option<Cache>, BadLimit> {
        if self.no_cache { Ok(None) } else { Cache::of_user() }
    }
}

#[derive(Debug, Default, PartialEq, Args)]
pub struct SecretSources {
    /// A file whose contents are secret, or a folder of such (repeatable)
    #[arg(long = "secret-file", value_name = "PATH")]
    pub files: Vec<PathBuf>,
    /// A socket whose input is secret: its Unix path, or tcp:PORT (repeatable)
    #[arg(long = "secret-socket", value_name = "ADDRESS")]
    pub sockets: Vec<String>,
    /// An inherited descriptor whose input is secret; 0 is standard input (repeatable)
    #[arg(long = "secret-fd", value_name = "N")]
    pub descriptors: Vec<u32>,
    /// An environment variable whose value is secret (repeatable)
    #[arg(long = "secret-env", value_name = "NAME")]
    pub variables: Vec<String>,
    /// Do not treat the random numbers that the program draws as secret
    #[arg(long)]
    pub public_randomness: bool,
}

#[derive(Debug, Args)]
pub struct MaskingOptions {
    /// enhanced or max: at both, a secret store refreshes the aligned 64 bits [default: enhanced]
    #[arg(long, value_name = "LEVEL")]
    pub level: Option<Level>,
    /// The mask generator: weyl, aes, xorshift or rdrand [default: weyl]
    #[arg(long, value_name = "GENERATOR")]
    pub masks: Option<MaskGenerator>,
    /// Mask every store, secret or not
    #[arg(long)]
    pub mask_everything: bool,
    /// The code that gets an optimized copy: none, profiled (what the analysis saw) or all
    /// [default: profiled]
    #[arg(long, value_name = "CODE")]
    pub optimize: Option<Optimize>,
    /// The side channels to close, separated by commas: ciphertext (always closed), cache (secret
    /// addresses) and timing (secret branches and divisions) [default: ciphertext]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub channels: Vec<Channel>,
}

impl MaskingOptions {
    /// `defaults`, overridden by what the command line says.
    pub fn over(&self, defaults: Masking) -> Masking {
        Masking {
            channels: if self.channels.is_empty() {
                defaults.channels
            } else {
                self.channels.clone().into()
            },
            level: self.level.unwrap_or(defaults.level),
            masks: self.masks.unwrap_or(defaults.masks),
            mask_everything: self.mask_everything || defaults.mask_everything,
            optimize: self.optimize.unwrap_or(defaults.optimize),
        }
    }
}

#[derive(Debug, Args)]
pub struct ToleranceOptions {
    /// Accept findings as long as they leak at most this many bits together [default: 0]
    #[arg(long, value_name = "BITS", allow_negative_numbers = true)]
    threshold: Option<Threshold>,
    /// What leaks here is public by design: under a function, in a module (libz.so, ./program), or at
    /// MODULE+0xADDRESS. Takes * and ? (repeatable)
    #[arg(long, value_name = "PATTERN")]
    public: Vec<Pattern>,
}

impl ToleranceOptions {
    /// The threshold replaces that of `defaults`, and the patterns add to theirs.
    pub fn over(&self, defaults: Tolerance) -> Tolerance {
        let threshold = self.threshold.unwrap_or(defaults.threshold);
        Tolerance { threshold, public: [defaults.public, self.public.clone()].concat() }
    }
}

#[derive(Debug, Args)]
pub struct Verify {
    /// A folder that `cfxctl harden --out` wrote
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    #[command(flatten)]
    pub host: HostOptions,
    #[command(flatten)]
    pub secrets: SecretSources,
    #[command(flatten)]
    pub exercising: ExerciseOptions,
    /// The limit for the original, or for its start and each exercise; hardened and analysed runs
    /// get 30 times as long [default: 60]. For a workload it replaces timeouts.ready and
    /// timeouts.exercise
    #[arg(long, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(1..))]
    pub timeout: Option<u64>,
    /// Print the result as JSON instead of a summary
    #[arg(long)]
    pub json: bool,
    /// The arguments to run with, instead of those that were analysed
    #[arg(last = true, value_name = "ARG")]
    pub arguments: Vec<OsString>,
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    #[test]
    fn the_command_tree_is_consistent() {
        super::Cli::command().debug_assert();
    }

    fn leaves(command: &clap::Command) -> Vec<clap::Command> {
        match command.has_subcommands() {
            true => command.get_subcommands().flat_map(leaves).collect(),
            false => vec![command.clone()],
        }
    }

    #[test]
    fn every_command_that_reports_has_json_and_every_option_has_help() {
        let mut without_json = Vec::new();
        for command in leaves(&super::Cli::command()).iter().filter(|it| !it.is_hide_set()) {
            if !command.get_arguments().any(|it| it.get_long() == Some("json")) {
                without_json.push(command.get_name().to_owned());
            }
            assert!(command.get_arguments().all(|it| it.get_help().is_some()), "{command}");
        }
        assert_eq!(without_json, ["completions", "man", "licences"]);
    }
}
