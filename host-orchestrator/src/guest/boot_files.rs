//! The guests' kernel and initramfs, made by the scripts of `images/`, which `cfxctl` carries.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use super::Error;
use crate::system::carried::{self, File, carried};
use crate::system::tool;
use crate::terminal::progress::Step;

const UPDATE_INTERVAL: Duration = Duration::from_secs(30);

const AGENT: &[u8] = include_bytes!(env!("CFX_GUEST_AGENT"));
const INITRAMFS_SOURCES: [File; 3] =
    carried!("images/build-initramfs.sh", "images/copy-programs.sh", "images/require.sh");
const KERNEL_SOURCES: [File; 12] = carried!(
    "images/build-kernel.sh",
    "images/guest.config",
    "images/require.sh",
    "kernel-patch/series/0001-x86-entry-Save-each-general-register-beside-a-nonce.patch",
    "kernel-patch/series/0002-x86-entry-Keep-user-registers-off-the-entry-and-IST-.patch",
    "kernel-patch/series/0003-x86-entry-Move-the-saved-frame-on-each-entry-from-us.patch",
    "kernel-patch/series/0004-x86-fpu-Mask-vector-registers-before-saving-them.patch",
    "kernel-patch/series/0005-x86-Offer-CONFIG_X86_UNIQUE_REGSAVE.patch",
    "kernel-patch/series/0006-ACPI-Add-an-option-to-keep-AML-away-from-memory.patch",
    "kernel-patch/series/0007-crypto-x86-aes-Register-AES-NI-before-the-drivers-pr.patch",
    "kernel-patch/series/options.config",
    "scripts/cache.sh"
);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flavour {
    Patched,
    Unpatched,
}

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
        let arguments = [&scratch.join("agent"), &initramfs];
        tool::run(script(scratch, "build-initramfs.sh").args(arguments), "bash", |_| {})?;
        let kernel = kernel.map_or_else(|| cached_kernel(Flavour::Patched, scratch), Ok)?;
        Ok(Self { kernel: std::path::absolute(kernel)?, initramfs })
    }
}

/// The bzImage in the cache, which is built on first use. The scripts are unpacked into `scratch`.
pub fn cached_kernel(flavour: Flavour, scratch: &Path) -> Result<PathBuf, Error> {
    carried::unpack(KERNEL_SOURCES, scratch)?;
    let mut script = script(scratch, "build-kernel.sh");
    script.args((flavour == Flavour::Unpatched).then_some("--unpatched"));
    let (mut step, mut last_update) = (None, Instant::now());
    let printed = tool::run(&mut script, "bash", |said| {
        let said = String::from_utf8_lossy(said);
        let Some((_, folder)) = said.rsplit_once("building kernel once, into ") else { return };
        let step = step.get_or_insert_with(|| {
            Step::start("Building the guest kernel, once: about 1,350 files")
        });
        if last_update.elapsed() >= UPDATE_INTERVAL {
            let log = fs::read_to_string(format!("{}.log", folder.trim_end())).unwrap_or_default();
            step.update(format_args!("{} files compiled", log.matches("\n  CC ").count()));
            last_update = Instant::now();
        }
    })?;
    step.into_iter().for_each(Step::finish);
    Ok(OsStr::from_bytes(printed.trim_ascii_end()).into())
}

#[derive(Clone, Copy)]
pub enum Product {
    Kernel,
    Initramfs,
}

/// Fails as building would for want of Debian packages, and builds nothing.
pub fn check_packages(product: Product, scratch: &Path) -> Result<(), Error> {
    carried::unpack(KERNEL_SOURCES.into_iter().chain(INITRAMFS_SOURCES), scratch)?;
    let (name, arguments): (_, &[&str]) = match product {
        Product::Kernel => ("build-kernel.sh", &[]),
        Product::Initramfs => ("build-initramfs.sh", &["agent", "initramfs"]),
    };
    let mut script = script(scratch, name);
    tool::run(script.args(arguments).env("CFX_ONLY_REQUIRE", "1"), "bash", |_| {})?;
    Ok(())
}

fn script(scratch: &Path, name: &str) -> Command {
    let mut bash = Command::new("bash");
    bash.arg(scratch.join("images").join(name));
    bash
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_whole_series_is_carried() {
        let series = Path::new(env!("CARGO_MANIFEST_DIR")).join("../kernel-patch/series");
        for entry in series.read_dir().unwrap() {
            let name = entry.unwrap().file_name();
            let is_it = |(path, _): &File| Path::new(path).ends_with(&name);
            assert!(KERNEL_SOURCES.iter().any(is_it), "{name:?}");
        }
    }
}
