//! The guests' kernel, and their initramfs, made by a script of `images/` that `cfxctl` carries.

use std::path::{Path, PathBuf};
use std::process::Command;

use super::builds::is_intact;
use super::{Build, Error};
use crate::system::carried::{self, File, carried};
use crate::system::tool;

const AGENT: &[u8] = include_bytes!(env!("CFX_GUEST_AGENT"));
const INITRAMFS_SOURCES: [File; 3] =
    carried!("images/build-initramfs.sh", "images/copy-programs.sh", "images/require.sh");

pub struct BootFiles {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
}

impl BootFiles {
    /// Fills `scratch`, an absolute path that need not exist yet. Unless `kernel` names one, the kernel
    /// is the patched one.
    pub fn prepare(kernel: Option<PathBuf>, scratch: &Path) -> Result<Self, Error> {
        carried::unpack(INITRAMFS_SOURCES.into_iter().chain([("agent", AGENT)]), scratch)?;
        let initramfs = scratch.join("initramfs");
        tool::run(script(scratch).args([&scratch.join("agent"), &initramfs]), "bash", |_| {})?;
        let kernel = match kernel {
            Some(path) if is_intact(&path)? == Some(false) => {
                return Err(Error::Damaged { path, remedy: "run `cfxctl kernel build` again" });
            }
            Some(path) => path,
            None => Build::Kernel.obtain()?,
        };
        Ok(Self { kernel: std::path::absolute(kernel)?, initramfs })
    }
}

/// Fails as making an initramfs would for want of Debian packages, and makes none.
pub fn check_initramfs_packages(scratch: &Path) -> Result<(), Error> {
    carried::unpack(INITRAMFS_SOURCES, scratch)?;
    let mut script = script(scratch);
    tool::run(script.args(["agent", "initramfs"]).env("CFX_ONLY_REQUIRE", "1"), "bash", |_| {})?;
    Ok(())
}

fn script(scratch: &Path) -> Command {
    let mut bash = Command::new("bash");
    bash.arg(scratch.join("images/build-initramfs.sh"));
    bash
}
