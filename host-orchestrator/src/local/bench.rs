//! `cfxctl bench DIR [-- ARG...]`

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use cfx_formats::cost::{Cost, Figures, Paired, Spread, Unit};
use cfx_formats::report::Verdict;
use cfx_formats::settings::{Channel, Masking};
use clap::{Args, value_parser};

use super::build;
use super::command;
use super::exercising::ExerciseOptions;
use super::recorded::Recorded;
use super::running::usage::Usage;
use crate::pipeline::build::Build;
use crate::pipeline::profiles;
use crate::pipeline::rewrite::cache::Cache;
use crate::report::summary::{self, row};
use crate::system::janitor::Scratch;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress;
use crate::workload::release::is_release;

const MOST_RUNS: i64 = 1000;
/// Below this, starting the program is a large part of what is measured.
const SHORT_RUN_SECONDS: f64 = 0.1;

#[derive(Debug, Args)]
pub struct Bench {
    /// A folder that `cfxctl harden --out` wrote
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// The measured runs of each program
    #[arg(long, value_name = "N", default_value_t = 10)]
    #[arg(value_parser = value_parser!(u32).range(1..=MOST_RUNS))]
    runs: u32,
    /// The runs of each program before those
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = value_parser!(u32).range(0..=MOST_RUNS))]
    warmup: u32,
    /// Measure a temporary build that closes these channels, made from the folder's profile: a list of
    /// ciphertext, cache and timing [default: the folder as it is]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    channels: Vec<Channel>,
    #[command(flatten)]
    exercising: ExerciseOptions,
    /// The limit for the original, or for its start and each exercise; the hardened program gets 30
    /// times as long [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..))]
    timeout: Option<u64>,
    /// Print the result as JSON instead of a summary
    #[arg(long)]
    json: bool,
    /// The arguments to run with, instead of those that were analysed
    #[arg(last = true, value_name = "ARG")]
    arguments: Vec<OsString>,
}

#[derive(Debug, thiserror::Error)]
#[error(
    "{0} is a workload's release, and its guests are emulated, so their times say nothing about real \
     processors; harden the workload's program on this machine with `cfxctl harden --out DIR`, and \
     measure that folder"
)]
struct Emulated(PathBuf);

pub fn bench(options: &Bench) -> Result<(), Failure> {
    if is_release(&options.folder) {
        return Err(Emulated(options.folder.clone()).into());
    }
    let mut recorded = Recorded::open(&options.folder, &options.arguments, &options.exercising)?;
    let mut masking = recorded.report.masking;
    if !options.channels.is_empty() {
        masking.channels = options.channels.clone().into();
    }
    let scratch = Scratch::temporary()?;
    let (launcher, verdict) = match masking == recorded.report.masking {
        true => (
            recorded.folder.join(&recorded.manifest.launcher),
            recorded.report.verification.verdict,
        ),
        false => rebuild(options, masking, &scratch.path().canonicalize()?)?,
    };
    recorded.make_room()?;
    let mut trial = recorded.trial(&recorded.manifest.secrets, options.timeout)?;
    let race = trial.race(&launcher, options.warmup, options.runs)?;
    let cost = Cost {
        subject: recorded.report.subject.clone(),
        masking,
        verdict,
        is_server: race.is_server,
        runs: options.runs,
        figures: figures(&race.pairs).filter(|_| race.output.different.is_empty()),
        output: race.output,
    };
    terminal::print(&cost, &describe(&cost), options.json)?;
    let differs = "the hardened program does not behave like the original, so nothing was measured";
    cost.figures.map(drop).ok_or_else(|| Failure::check_failed(differs))
}

/// Hardens the recorded command again, into `folder`. Returns the launcher.
fn rebuild(
    options: &Bench,
    masking: Masking,
    folder: &Path,
) -> Result<(PathBuf, Verdict), Failure> {
    let mut recorded = Recorded::open(&options.folder, &[], &ExerciseOptions::default())?;
    recorded.make_room()?;
    let linker = command::linker(&recorded.invocation);
    let process = linker.preflight(&recorded.invocation.program)?;
    let profile = recorded.folder.join(profiles::FILE_NAME);
    let cache = Cache::of_user()?;
    let build = Build {
        linker: &linker,
        masking,
        tolerance: &recorded.report.leakage.tolerance,
        earlier: vec![profiles::load(&profile, &process.program.path)?],
        modules: &[],
        drift: &[],
        cache: cache.as_ref(),
        folder,
    };
    let built = build::run(
        build,
        &process,
        &mut recorded.trial(&recorded.manifest.secrets, options.timeout)?,
    )?;
    let is_open = |it: &Channel| !built.leakage.closed_channels.contains(it);
    for channel in Vec::from(masking.channels).into_iter().filter(is_open) {
        progress::line(format_args!("In this build the {channel} channel is not closed"));
    }
    Ok((folder.join(&built.store.launchers[&process.program.path]), built.verification.verdict))
}

fn figures(pairs: &[[Usage; 2]]) -> Option<Figures> {
    let paired = |figure: fn(Usage) -> f64| {
        Paired::of(&Vec::from_iter(pairs.iter().map(|pair| pair.map(figure))))
    };
    Some(Figures {
        wall_seconds: paired(|it| it.wall.as_secs_f64())?,
        processor_seconds: paired(|it| it.processor.as_secs_f64())?,
        peak_memory_bytes: paired(|it| it.peak_bytes as f64)?,
    })
}

fn describe(cost: &Cost) -> String {
    let Cost { subject, runs, output, .. } = cost;
    let Some(Figures { wall_seconds, processor_seconds, peak_memory_bytes }) = &cost.figures else {
        return format!("{subject}: FAILED\n{}", summary::outputs(output));
    };
    let [wall, processor, memory] = Usage::labels(cost.is_server);
    let mut text = [
        format!("{subject}: medians of {runs} runs each\n"),
        row("", &format!("{:>11}{:>11}   ratio (least to most)", "original", "hardened")),
        row(wall, &columns(wall_seconds, Unit::Seconds)),
        row(processor, &columns(processor_seconds, Unit::Seconds)),
        row(memory, &columns(peak_memory_bytes, Unit::Bytes)),
        summary::masking(&cost.masking),
        summary::outputs(output),
    ]
    .concat();
    if wall_seconds.original.median < SHORT_RUN_SECONDS {
        text += "The runs are short, so start-up weighs heavily. For the cost of steady work, give more of it.\n";
    }
    if cost.verdict != Verdict::Protected {
        text += "These are the figures of a build that `harden` did not find protected.\n";
    }
    text
}

fn columns(Paired { original, hardened, ratio }: &Paired, unit: Unit) -> String {
    let ratio = ratio.map_or("too small to compare".into(), |Spread { median, least, most }| {
        format!("{median:.2} ({least:.2} to {most:.2})")
    });
    format!("{:>11}{:>11}   {ratio}", unit.show(original.median), unit.show(hardened.median))
}
