//! The kernel and the firmware: from the package, or else built once by the scripts of `images/`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, io};

use cfx_formats::profile::sha256_hex;

use super::Error;
use crate::system::carried::{self, File, carried};
use crate::system::janitor::Scratch;
use crate::system::tool;
use crate::terminal::progress::Step;

const UPDATE_INTERVAL: Duration = Duration::from_secs(30);

/// In the format of `sha256sum`, for every file of a build.
pub const SUMS: &str = "SHA256SUMS";

/// From the folder of the executable.
const PACKAGED: &str = "../lib/cfx";

const SOURCES: [File; 19] = carried!(
    "firmware/series/0001-OvmfPkg-AmdSev-Keep-only-what-starts-a-kernel-from-f.patch",
    "firmware/series/0002-OvmfPkg-AmdSev-Verify-every-blob-and-say-why-one-is-.patch",
    "firmware/series/0003-OvmfPkg-AmdSev-Load-no-image-that-was-not-measured.patch",
    "firmware/series/0004-BaseTools-Keep-the-build-folder-out-of-each-image.patch",
    "images/build-firmware.sh",
    "images/build-kernel.sh",
    "images/guest.config",
    "images/kata.config",
    "images/require.sh",
    "kernel-patch/series/0001-x86-entry-Save-each-general-register-beside-a-nonce.patch",
    "kernel-patch/series/0002-x86-entry-Keep-user-registers-off-the-entry-and-IST-.patch",
    "kernel-patch/series/0003-x86-entry-Move-the-saved-frame-on-each-entry-from-us.patch",
    "kernel-patch/series/0004-x86-fpu-Mask-vector-registers-before-saving-them.patch",
    "kernel-patch/series/0005-x86-Offer-CONFIG_X86_UNIQUE_REGSAVE.patch",
    "kernel-patch/series/0006-ACPI-Add-an-option-to-keep-AML-away-from-memory.patch",
    "kernel-patch/series/0007-crypto-x86-aes-Register-AES-NI-before-the-drivers-pr.patch",
    "kernel-patch/series/options.config",
    "scripts/apt.sh",
    "scripts/cache.sh"
);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Build {
    Kernel,
    /// The control.
    UnpatchedKernel,
    /// With the drivers that Kata's agent needs.
    KataKernel,
    Firmware,
}

impl Build {
    /// The kernel's patches and their options, by their names.
    pub fn kernel_series() -> impl Iterator<Item = File> {
        SOURCES
            .into_iter()
            .filter_map(|(path, bytes)| Some((path.strip_prefix("kernel-patch/series/")?, bytes)))
    }

    /// The file that a guest boots, checked against its hash.
    pub fn obtain(self) -> Result<PathBuf, Error> {
        self.packaged()?.map_or_else(|| self.cached(), Ok)
    }

    /// As [`Self::obtain`], but only if that would build nothing.
    pub fn if_ready(self) -> Result<Option<PathBuf>, Error> {
        if let Some(packaged) = self.packaged()? {
            return Ok(Some(packaged));
        }
        match self.run(Some("CFX_ONLY_CACHED"), |_| {}) {
            Err(Error::Tool(tool::Error::Failed(_))) => Ok(None),
            built => built.map(Some),
        }
    }

    /// Fails as [`Self::obtain`] would for want of Debian packages, and builds nothing.
    pub fn check_packages(self) -> Result<(), Error> {
        match self.packaged()? {
            Some(_) => Ok(()),
            None => self.run(Some("CFX_ONLY_REQUIRE"), |_| {}).map(drop),
        }
    }

    /// This machine's own build, made on first use.
    pub fn cached(self) -> Result<PathBuf, Error> {
        let (title, unit, mark) = match self {
            Self::Firmware => ("firmware, once: about 180", "modules", "\nBuilding ... "),
            _ => ("guest kernel, once: about 1,400", "files", "\n  CC "),
        };
        let announcement = format!("building {} once, into ", self.name());
        let (mut step, mut last_update) = (None, Instant::now());
        let built = self.run(None, |said| {
            let said = String::from_utf8_lossy(said);
            let Some((_, folder)) = said.rsplit_once(&announcement) else { return };
            let step = step
                .get_or_insert_with(|| Step::start(format_args!("Building the {title} {unit}")));
            if last_update.elapsed() >= UPDATE_INTERVAL {
                let log = fs::read_to_string(format!("{}.log", folder.trim_end()));
                let count = log.unwrap_or_default().matches(mark).count();
                step.update(format_args!("{count} {unit} compiled"));
                last_update = Instant::now();
            }
        })?;
        step.into_iter().for_each(Step::finish);
        Ok(built)
    }

    fn name(self) -> &'static str {
        if self == Self::Firmware { "firmware" } else { "kernel" }
    }

    fn packaged(self) -> Result<Option<PathBuf>, Error> {
        let file = match self {
            Self::Kernel => "bzImage",
            Self::Firmware => "OVMF.fd",
            Self::UnpatchedKernel | Self::KataKernel => return Ok(None),
        };
        let Ok(folder) = env::current_exe()?.with_file_name(PACKAGED).canonicalize() else {
            return Ok(None);
        };
        let path = folder.join(self.name()).join(file);
        match is_intact(&path)? {
            Some(true) => Ok(Some(path)),
            _ => Err(Error::Damaged { path, remedy: "install cfxctl's package again" }),
        }
    }

    /// `switch` is a variable that changes what the script does.
    fn run(self, switch: Option<&str>, watch: impl FnMut(&[u8])) -> Result<PathBuf, Error> {
        let scratch = Scratch::temporary()?;
        carried::unpack(SOURCES, scratch.path())?;
        let mut script = Command::new("bash");
        script.arg(scratch.path().join(format!("images/build-{}.sh", self.name())));
        script.args(match self {
            Self::UnpatchedKernel => Some("--unpatched"),
            Self::KataKernel => Some("--kata"),
            Self::Kernel | Self::Firmware => None,
        });
        let printed = tool::run(script.envs(switch.map(|name| (name, "1"))), "bash", watch)?;
        Ok(OsStr::from_bytes(printed.trim_ascii_end()).into())
    }
}

/// Whether `path` has the hash that its folder lists for it. Nothing if none is listed.
pub(super) fn is_intact(path: &Path) -> io::Result<Option<bool>> {
    let sums = fs::read_to_string(path.with_file_name(SUMS)).unwrap_or_default();
    let mut entries = sums.lines().filter_map(|line| line.split_once("  "));
    let Some((listed, _)) = entries.find(|(_, name)| path.file_name() == Some(name.as_ref()))
    else {
        return Ok(None);
    };
    match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(Some(false)),
        read => Ok(Some(sha256_hex(&read?) == listed)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_series_are_carried_whole() {
        for series in ["../kernel-patch/series", "../firmware/series"] {
            for entry in Path::new(env!("CARGO_MANIFEST_DIR")).join(series).read_dir().unwrap() {
                let name = entry.unwrap().file_name();
                let is_it = |(path, _): &File| Path::new(path).ends_with(&name);
                assert!(SOURCES.iter().any(is_it), "{name:?}");
            }
        }
    }
}
