//! `cfxctl audit -- PROGRAM [ARG]...`

mod destination;
mod gate;
mod sarif;
mod text;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use cfx_formats::audit::Audit;
use cfx_formats::document::{Document, DocumentError};
use cfx_formats::settings::Channel;
use clap::{Args, ValueEnum, value_parser};

use self::destination::Destination;
use crate::cli::{SecretSources, ToleranceOptions};
use crate::leaks::Survey;
use crate::leaks::public::Marks;
use crate::local::exercising::ExerciseOptions;
use crate::local::{self, Watched};
use crate::pipeline::verdict::findings;
use crate::symbols::Names;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress;

#[derive(Debug, Args)]
#[command(override_usage = "cfxctl audit [OPTIONS] -- PROGRAM [ARG]...")]
pub struct AuditOptions {
    #[command(flatten)]
    secrets: SecretSources,
    #[command(flatten)]
    tolerance: ToleranceOptions,
    /// Look only for the findings of these channels, separated by commas: ciphertext (repeating
    /// stores), cache (addresses) and timing (branches and latencies) [default: all three]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    channels: Vec<Channel>,
    /// Fail only for findings that this earlier JSON report lacks
    #[arg(long, value_name = "FILE")]
    baseline: Option<PathBuf>,
    /// Accept all findings of this run, and write them to FILE for a later --baseline
    #[arg(long, value_name = "FILE", conflicts_with = "baseline")]
    write_baseline: Option<PathBuf>,
    /// The form of the report
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    format: Format,
    /// The same as --format json
    #[arg(long, conflicts_with = "format")]
    json: bool,
    /// Write the report to FILE instead of standard output
    #[arg(long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// In text and SARIF, list every instruction and stack, however many there are
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    exercising: ExerciseOptions,
    /// The analysed run, or its start and each exercise, gets 30 times this long [default: 60]
    #[arg(long, value_name = "SECONDS", value_parser = value_parser!(u64).range(1..))]
    timeout: Option<u64>,
    /// The program to audit, which may be a hardened DIR/bin/NAME, and its arguments
    #[arg(last = true, value_name = "PROGRAM", required = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Text,
    Json,
    Sarif,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read the baseline {path}: {cause}; --write-baseline makes one")]
    NoBaseline { path: PathBuf, cause: io::Error },
    #[error("the baseline {path}: {cause}")]
    BadBaseline { path: PathBuf, cause: DocumentError },
    #[error(
        "the run handled no secret, so it shows nothing; name one with --secret-file, --secret-fd, \
         --secret-env, --secret-socket or cfx_classify"
    )]
    NoSecret,
}

pub fn audit(options: &AuditOptions) -> Result<(), Failure> {
    let baseline = options.baseline.as_deref().map(read_baseline).transpose()?;
    let prepare = |path: &Option<PathBuf>| path.as_deref().map(Destination::prepare).transpose();
    let (output, new_baseline) = (prepare(&options.output)?, prepare(&options.write_baseline)?);
    let Watched { subject, is_hardened, root, observation } =
        local::watch(&options.command, &options.secrets, &options.exercising, options.timeout)?;
    if !observation.profile.modules.iter().any(|module| module.program_held_secrets) {
        return Err(Error::NoSecret.into());
    }

    let tolerance = options.tolerance.over(Default::default());
    let marks = Marks::new(&tolerance.public);
    let survey = Survey::of(&observation, &mut Names::new(&root), &marks);
    let is_wanted = |it: &Channel| options.channels.is_empty() || options.channels.contains(it);
    let channels = Channel::ALL.into_iter().filter(is_wanted).collect();
    let mut audit = gate::judge(subject, survey, channels, tolerance, baseline.as_ref());
    audit.is_hardened = is_hardened;
    audit.warnings.extend(findings::warnings(&observation, None));
    audit.warnings.extend(marks.warnings());
    if let Some(file) = new_baseline {
        file.write(&audit.to_json()?)?;
        audit.passed = true;
    }

    let format = if options.json { Format::Json } else { options.format };
    let report = match format {
        Format::Text => terminal::harmless(text::report(&audit, options.all)).into_bytes(),
        Format::Json => audit.to_json()?,
        Format::Sarif => format!("{}\n", sarif::log(&audit, options.all)).into_bytes(),
    };
    if output.is_some() || !matches!(format, Format::Text) {
        audit.warnings.iter().for_each(|it| progress::line(format_args!("Warning: {it}")));
    }
    match output {
        Some(file) => file.write(&report)?,
        None => terminal::write(&report)?,
    }
    if let Some(path) = &options.write_baseline {
        progress::line(format_args!("Wrote the baseline {}", path.display()));
    }
    if audit.passed { Ok(()) } else { Err(Failure::check_failed(text::outcome(&audit))) }
}

fn read_baseline(path: &Path) -> Result<Audit, Error> {
    let file =
        fs::File::open(path).map_err(|cause| Error::NoBaseline { path: path.into(), cause })?;
    Audit::from_reader(file).map_err(|cause| Error::BadBaseline { path: path.into(), cause })
}
