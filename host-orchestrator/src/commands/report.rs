//! `cfxctl report DIR`

use std::path::PathBuf;

use cfx_formats::report::Report;
use clap::Args;

use crate::report::{page, summary};
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::workload::file::WorkloadFile;
use crate::workload::release;

#[derive(Debug, Args)]
pub struct Show {
    /// A folder that `cfxctl harden` wrote, or a workload.toml for its release
    #[arg(value_name = "DIR")]
    source: PathBuf,
    /// Print the report as JSON instead of a summary
    #[arg(long)]
    json: bool,
    /// Print the report as an HTML page
    #[arg(long, conflicts_with = "json")]
    html: bool,
}

pub fn show(options: &Show) -> Result<(), Failure> {
    let source = &options.source;
    let of_workload = WorkloadFile::release_of(&WorkloadFile::identify(source)?);
    let mut folders = [source, &of_workload].into_iter();
    let folder = folders.find(|it| it.join(Report::FILE_NAME).exists()).ok_or_else(|| {
        Failure::refused(format_args!(
            "{} has no report; name a folder that `cfxctl harden` wrote, or a workload that it has hardened",
            source.display()
        ))
    })?;
    let report: Report = release::read(folder, Report::FILE_NAME)?;
    if options.html {
        return Ok(terminal::write(page::render(&report).as_bytes())?);
    }
    Ok(terminal::print(&report, &summary::of_report(&report), options.json)?)
}
