//! A launcher is the runtime followed by a manifest.

use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use cfx_abi::cpuid::WORD_COUNT;
use cfx_abi::manifest::{self, Kind};

use crate::Error;

const RUNTIME: &[u8] = include_bytes!(env!("CFX_RUNTIME"));

pub struct LauncherSpec {
    /// The folder of hardened modules: absolute, or relative to the launcher's own folder.
    pub store: PathBuf,
    /// An index into `modules`, as `interpreter` is.
    pub program: usize,
    pub interpreter: Option<usize>,
    pub cpu_features: [u32; WORD_COUNT],
    pub modules: Vec<LauncherModule>,
}

#[derive(Clone, Debug)]
pub struct LauncherModule {
    /// The canonical path first, then aliases.
    pub original_paths: Vec<PathBuf>,
    /// The hardened file's name in the store.
    pub file_name: String,
    /// For a program, what `execve` runs in its place: absolute, or relative as the store is.
    pub launcher: Option<PathBuf>,
}

pub fn launcher(spec: &LauncherSpec) -> Result<Vec<u8>, Error> {
    let mut list = Vec::new();
    let mut add = |kind: Kind, content: &[u8]| {
        let record =
            manifest::record(kind, content).ok_or(Error::TooLarge("a path exceeds 64 KiB"))?;
        list.extend(record);
        Ok(())
    };
    add(Kind::CpuFeatures, spec.cpu_features.map(u32::to_le_bytes).as_flattened())?;
    for (index, module) in spec.modules.iter().enumerate() {
        add(Kind::Module, spec.store.join(&module.file_name).as_os_str().as_bytes())?;
        for path in &module.original_paths {
            add(Kind::Original, path.as_os_str().as_bytes())?;
        }
        if let Some(path) = &module.launcher {
            add(Kind::Launcher, path.as_os_str().as_bytes())?;
        }
        if index == spec.program {
            add(Kind::IsProgram, &[])?;
        }
        if Some(index) == spec.interpreter {
            add(Kind::IsInterpreter, &[])?;
        }
    }
    let length = list.len() as u64;
    Ok([RUNTIME, &list, &length.to_le_bytes(), &manifest::MAGIC.to_le_bytes()].concat())
}

pub(crate) fn is_launcher(file: &[u8]) -> bool {
    file.ends_with(&manifest::MAGIC.to_le_bytes())
}
