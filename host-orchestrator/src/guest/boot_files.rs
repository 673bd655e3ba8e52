//! The guests' kernel and initramfs, made by the scripts of `images/`, which `cfxctl` carries.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::Error;
use crate::carried::{self, File, carried};
use crate::progress::Step;
use crate::tool;

const AGENT: &[u8] = include_bytes!(env!("CFX_GUEST_AGENT"));
const SOURCES: [File; 6] = carried!(
    "images/build-initramfs.sh",
    "images/build-kernel.sh",
    "images/copy-programs.sh",
    "images/guest.config",
    "images/require.sh",
    "scripts/cache.sh"
);

pub struct BootFiles {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl BootFiles {
    /// Fills `scratch`, an absolute path that need not exist yet. Unless `kernel` names one, the kernel
    /// comes from the cache, and is built into it on first use.
    pub fn prepare(kernel: Option<PathBuf>, scratch: &Path) -> Result<Self, Error> {
        // Better to hear of a missing QEMU before the kernel is built than after.
        super::qemu::check_installed()?;
        carried::unpack(SOURCES.into_iter().chain([("agent", AGENT)]), scratch)?;
        let script = |name: &str| {
            let mut bash = Command::new("bash");
            bash.arg(scratch.join("images").join(name));
            bash
        };
        let initramfs = scratch.join("initramfs");
        let arguments = [&scratch.join("agent"), &initramfs];
        tool::run(script("build-initramfs.sh").args(arguments), "bash", |_| {})?;
        let kernel = kernel.map_or_else(|| cached_kernel(script("build-kernel.sh")), Ok)?;
        Ok(Self { kernel: std::path::absolute(kernel)?, initramfs })
    }
}

fn cached_kernel(mut script: Command) -> Result<PathBuf, Error> {
    let mut step = None;
    let printed = tool::run(&mut script, "bash", |said| {
        if said.starts_with(b"cfx: building kernel once") && step.is_none() {
            step = Some(Step::start("Building the guest kernel, once, which takes many minutes"));
        }
    })?;
    step.into_iter().for_each(Step::finish);
    Ok(OsStr::from_bytes(printed.trim_ascii_end()).into())
}
