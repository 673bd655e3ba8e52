//! `cfxctl kernel build --out DIR`

use std::fs;
use std::path::PathBuf;

use cfx_formats::kernel::BuiltKernel;
use cfx_formats::profile::sha256_hex;
use clap::{Args, Subcommand};

use crate::guest::{Flavour, cached_kernel};
use crate::system::janitor::Scratch;
use crate::system::output_folder::OutputFolder;
use crate::terminal;
use crate::terminal::failure::Failure;

const IMAGE: &str = "bzImage";
const FILES: [&str; 4] = [IMAGE, "config", "System.map", "inputs.txt"];

#[derive(Debug, Subcommand)]
pub enum Kernel {
    /// Build the guest kernel reproducibly, or take it from the cache
    Build(Build),
}

#[derive(Debug, Args)]
pub struct Build {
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

pub fn build(options: &Build) -> Result<(), Failure> {
    let out = OutputFolder::begin(&options.out)?;
    let flavour = if options.unpatched { Flavour::Unpatched } else { Flavour::Patched };
    let cached = cached_kernel(flavour, Scratch::temporary()?.path())?;
    for name in FILES {
        let source = cached.with_file_name(name);
        fs::copy(&source, out.path().join(name)).map_err(|cause| {
            let (source, out) = (source.display(), options.out.display());
            Failure::refused(format_args!("cannot copy {source} to {out}: {cause}"))
        })?;
    }
    let kernel = BuiltKernel {
        image: out.destination().join(IMAGE),
        sha256: sha256_hex(&fs::read(out.path().join(IMAGE))?),
        patched: !options.unpatched,
    };
    out.commit()?;

    let state = if kernel.patched { "patched" } else { "unpatched, not for production" };
    let text = format!("{}: {state}, SHA-256 {}\n", kernel.image.display(), kernel.sha256);
    Ok(terminal::print(&kernel, &text, options.json)?)
}
