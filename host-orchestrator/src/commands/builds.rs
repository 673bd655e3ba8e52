//! `cfxctl kernel build` and `cfxctl firmware build`

use std::fs;
use std::path::{Path, PathBuf};

use cfx_formats::kernel::{BuiltFirmware, BuiltKernel};
use cfx_formats::profile::sha256_hex;
use clap::{Args, Subcommand};

use crate::guest::{Build, SUMS};
use crate::system::output_folder::OutputFolder;
use crate::terminal;
use crate::terminal::failure::Failure;

const KERNEL_FILES: [&str; 5] = ["bzImage", "config", "System.map", "inputs.txt", SUMS];
const FIRMWARE_FILES: [&str; 4] = ["OVMF.fd", "licences.txt", "inputs.txt", SUMS];

#[derive(Debug, Subcommand)]
pub enum Kernel {
    /// Build the guest kernel reproducibly, or take it from the cache
    Build(BuildKernel),
}

#[derive(Debug, Args)]
pub struct BuildKernel {
    /// The folder to write; the kernel is DIR/bzImage
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Leave out cfx's patches, for comparison; production guests refuse this kernel
    #[arg(long)]
    unpatched: bool,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Debug, Subcommand)]
pub enum Firmware {
    /// Build the guests' firmware reproducibly, or take it from the cache
    Build(BuildFirmware),
}

#[derive(Debug, Args)]
pub struct BuildFirmware {
    /// The folder to write; the firmware is DIR/OVMF.fd
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

pub fn kernel(options: &BuildKernel) -> Result<(), Failure> {
    let (build, state) = match options.unpatched {
        true => (Build::UnpatchedKernel, "unpatched, not for production"),
        false => (Build::Kernel, "patched"),
    };
    let (image, sha256) = deliver(build, &KERNEL_FILES, &options.out)?;
    let text = format!("{}: {state}, SHA-256 {sha256}\n", image.display());
    let kernel = BuiltKernel { image, sha256, patched: !options.unpatched };
    Ok(terminal::print(&kernel, &text, options.json)?)
}

pub fn firmware(options: &BuildFirmware) -> Result<(), Failure> {
    let (image, sha256) = deliver(Build::Firmware, &FIRMWARE_FILES, &options.out)?;
    let text = format!("{}: SHA-256 {sha256}\n", image.display());
    Ok(terminal::print(&BuiltFirmware { image, sha256 }, &text, options.json)?)
}

/// Returns the place and the hash of the first of `files`.
fn deliver(build: Build, files: &[&str], folder: &Path) -> Result<(PathBuf, String), Failure> {
    let out = OutputFolder::begin(folder)?;
    let cached = build.cached()?;
    for name in files {
        let source = cached.with_file_name(name);
        fs::copy(&source, out.path().join(name)).map_err(|cause| {
            let (source, folder) = (source.display(), folder.display());
            Failure::refused(format_args!("cannot copy {source} to {folder}: {cause}"))
        })?;
    }
    let image = out.destination().join(files[0]);
    let sha256 = sha256_hex(&fs::read(out.path().join(files[0]))?);
    out.commit()?;
    Ok((image, sha256))
}
