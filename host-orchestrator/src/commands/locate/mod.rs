//! `cfxctl locate DIR [PLACE]...`: from an address in a hardened program to the original's.

mod folder;
mod places;
mod process;
mod symbols;

use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

use cfx_formats::document::Document;
use clap::Args;
use serde::{Deserialize, Serialize};

use crate::terminal;
use crate::terminal::failure::Failure;
use folder::Folder;
use places::Place;
use process::Process;

#[derive(Debug, Args)]
pub struct Locate {
    /// A folder that `cfxctl harden` wrote
    #[arg(value_name = "DIR")]
    pub folder: PathBuf,
    /// The kernel's line about a crash, FILE+0xOFFSET, or a run-time address with --core or --pid.
    /// With none: where each thread of the core file was, or else the kernel's lines on standard input
    #[arg(value_name = "PLACE")]
    pub places: Vec<String>,
    /// The core file that the addresses belong to
    #[arg(long, value_name = "FILE", conflicts_with = "pid")]
    pub core: Option<PathBuf>,
    /// The running process that the addresses belong to
    #[arg(long, value_name = "N", requires = "places")]
    pub pid: Option<u32>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("cannot read {path}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error("{0} is not the core file of an x86-64 process, or is cut short")]
    NotCore(PathBuf),
    #[error("cannot understand `{0}`: give the kernel's whole line, FILE+0xOFFSET, or an address")]
    Unclear(String),
    #[error("{0:#x} depends on where the program was loaded: add --core FILE or --pid N")]
    NoProcess(u64),
    #[error(
        "{0:#x} is in no file: the program jumped to a bad address, and gdb may show from where"
    )]
    Unmapped(u64),
    #[error("{0} is not one of the folder's hardened files")]
    Foreign(String),
    #[error("the {0} that ran is not the one in this folder; give the folder that it came from")]
    OtherBuild(String),
    #[error("{file} has no code of the program at {address:#x}")]
    NotCode { file: String, address: u64 },
    #[error("give a place or --core FILE, or pipe in the kernel's log")]
    NothingAsked,
    #[error("standard input has no line about a crash in one of the folder's files")]
    NoCrash,
}

#[derive(Serialize, Deserialize)]
struct Locations {
    locations: Vec<Location>,
}

impl Document for Locations {
    const KIND: &'static str = "list of locations";
    const VERSION: u32 = 1;
}

#[derive(Serialize, Deserialize)]
struct Location {
    /// The place as it was given, or the thread.
    asked: String,
    /// The original file, or for cfx's own runtime the launcher.
    module: PathBuf,
    address: u64,
    symbol: Option<String>,
    symbol_offset: Option<u64>,
    in_runtime: bool,
    /// For the kernel's line about a segmentation fault, the address that the program meant.
    accessed: Option<u64>,
}

pub fn locate(options: &Locate) -> Result<(), Failure> {
    let folder = Folder::open(&options.folder)?;
    let process = match (&options.core, options.pid) {
        (Some(core), _) => Some(Process::of_core(core)?),
        (_, Some(pid)) => Some(Process::running(pid)?),
        _ => None,
    };
    let one = |asked: &String| {
        let place = Place::parse(asked).ok_or_else(|| Error::Unclear(asked.clone()))?;
        folder.locate(asked, &place, process.as_ref())
    };
    let locations = match &process {
        _ if !options.places.is_empty() => options.places.iter().map(one).collect(),
        Some(process) => threads(&folder, process),
        None => logged(&folder),
    }?;
    let text: String = locations.iter().map(|it| line(it, locations.len() > 1)).collect();
    Ok(terminal::print(&Locations { locations }, &text, options.json)?)
}

/// The thread that took the signal comes first. Another may be anywhere, as in the vDSO.
fn threads(folder: &Folder, process: &Process) -> Result<Vec<Location>, Error> {
    let located = process.threads.iter().map(|thread| {
        let asked = format!("thread {}", thread.id);
        let at = |address| folder.locate(&asked, &Place::Address(address), Some(process));
        let own = at(thread.instruction_pointer)?;
        // In a system call for the program, the runtime keeps the address after that call in R13.
        let is_calling = own.in_runtime && thread.is_in_system_call;
        let caller = at(thread.r13.wrapping_sub(1)).ok().filter(|it| is_calling && !it.in_runtime);
        Ok(caller.unwrap_or(own))
    });
    let wanted = located.enumerate().filter(|(position, found)| *position == 0 || found.is_ok());
    wanted.map(|(_, found)| found).collect()
}

/// A log holds other programs' crashes too, and those of earlier builds.
fn logged(folder: &Folder) -> Result<Vec<Location>, Error> {
    if io::stdin().is_terminal() {
        return Err(Error::NothingAsked);
    }
    let mut log = Vec::new();
    let unreadable = |cause| Error::Read { path: "standard input".into(), cause };
    io::stdin().read_to_end(&mut log).map_err(unreadable)?;
    let found: Vec<_> = String::from_utf8_lossy(&log)
        .lines()
        .filter_map(|line| folder.locate(line, &Place::of_kernel_line(line)?, None).ok())
        .collect();
    if found.is_empty() { Err(Error::NoCrash) } else { Ok(found) }
}

fn line(location: &Location, says_what_was_asked: bool) -> String {
    let Location { asked, module, address, .. } = location;
    let asked = if says_what_was_asked { format!("{asked}\n  ") } else { String::new() };
    let symbol = location.symbol.as_ref().zip(location.symbol_offset);
    let symbol = symbol.map(|(name, offset)| format!(" in {name}+{offset:#x}")).unwrap_or_default();
    let accessed = location.accessed.map(|it| format!(", accessing {it:#x}")).unwrap_or_default();
    let remark = if location.in_runtime { " (cfx's runtime)" } else { "" };
    format!("{asked}{}+{address:#x}{symbol}{remark}{accessed}\n", module.display())
}
