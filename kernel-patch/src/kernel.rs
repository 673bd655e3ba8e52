//! The two kernels under comparison.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};

use crate::symbols::Symbols;
use crate::{output_of, package_path};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// The control: the same configuration without the series.
    Unpatched,
    Patched,
}

impl Kernel {
    pub fn image(self) -> Result<PathBuf> {
        Ok(self.folder()?.join("bzImage"))
    }

    /// The addresses hold because every guest boots with `nokaslr`.
    pub fn symbols(self) -> Result<Symbols> {
        let path = self.folder()?.join("System.map");
        let map = fs::read_to_string(&path);
        Ok(Symbols::parse(&map.with_context(|| format!("cannot read {}", path.display()))?))
    }

    /// The variables let someone who works on the series test an incremental build.
    fn folder(self) -> Result<PathBuf> {
        let (variable, arguments): (_, &[&str]) = match self {
            Self::Unpatched => ("CFX_UNPATCHED_KERNEL", &["--unpatched"]),
            Self::Patched => ("CFX_PATCHED_KERNEL", &[]),
        };
        if let Some(folder) = env::var_os(variable) {
            return Ok(folder.into());
        }
        let script = package_path("../images/build-kernel.sh");
        let mut image = PathBuf::from(output_of(Command::new(script).args(arguments))?);
        image.pop();
        Ok(image)
    }
}
