//! The root file system of a test guest: `guest/init.c` and the programs that it runs.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use crate::symbols::Symbols;
use crate::{output_of, package_path, secret};

pub struct Initramfs {
    root: TempDir,
    /// In the order in which init runs them.
    pub programs: Vec<String>,
}

impl Initramfs {
    pub fn new() -> Result<Self> {
        let initramfs = Self { root: TempDir::new()?, programs: Vec::new() };
        initramfs.link("init", &["init.c"])?;
        Ok(initramfs)
    }

    /// Adds a program built from files in `guest/`.
    pub fn compile(mut self, name: &str, sources: &[&str]) -> Result<Self> {
        self.link(name, sources)?;
        self.programs.push(name.to_owned());
        Ok(self)
    }

    /// Adds a static program under its file name.
    pub fn copy(mut self, program: &Path) -> Result<Self> {
        let name = program.file_name().context("a program needs a name")?.to_string_lossy();
        fs::copy(program, self.path(&name))?;
        self.programs.push(name.into_owned());
        Ok(self)
    }

    pub fn symbols(&self, program: &str) -> Result<Symbols> {
        Ok(Symbols::parse(&output_of(Command::new("nm").arg(self.path(program)))?))
    }

    pub(crate) fn pack(&self, archive: &Path) -> Result<()> {
        let script = r#"find . | cpio --quiet --create --format newc --owner 0:0 >"$0""#;
        output_of(Command::new("sh").args(["-c", script]).arg(archive).current_dir(&self.root))?;
        Ok(())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn link(&self, name: &str, sources: &[&str]) -> Result<()> {
        let mut cc = Command::new("cc");
        cc.args(["-O2", "-static", "-no-pie", "-pthread", "-D_GNU_SOURCE"]);
        cc.args(["-Wall", "-Wextra", "-Werror", "-Wa,--noexecstack"]).args(secret::definitions());
        output_of(
            cc.args(sources).arg("-o").arg(self.path(name)).current_dir(package_path("guest")),
        )?;
        Ok(())
    }
}
