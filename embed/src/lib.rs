//! For build scripts: builds a workspace member, and gathers licence [`notices`].
//!
//! `cfxctl` is one file that carries the DynamoRIO client, the runtime and the guest agent. Each needs
//! its own features and link flags, which one Cargo invocation cannot give, so each gets its own.

pub mod notices;

use std::env;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const TARGET: &str = "x86_64-unknown-linux-gnu";

/// A workspace member to build with the `embedded` profile.
pub struct Embedded<'a> {
    pub package: &'a str,
    /// The name of the file that Cargo produces.
    pub artifact: &'a str,
    pub rustflags: &'a [&'a str],
    pub environment: &'a [(&'a str, &'a Path)],
}

impl Embedded<'_> {
    /// Builds the member and returns its artifact. The calling build script runs again whenever one
    /// of the artifact's sources changes.
    pub fn build(&self) -> Result<PathBuf, String> {
        let target_folder = target_folder()?.join("embedded").join(self.package);
        let status = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()))
            .current_dir(workspace_root())
            .args(["build", "--profile", "embedded", "--target", TARGET, "--package", self.package])
            .args(["--locked", "--target-dir"])
            .arg(&target_folder)
            .env("CARGO_ENCODED_RUSTFLAGS", self.rustflags.join("\x1f"))
            .env_remove("RUSTC_WORKSPACE_WRAPPER")
            .envs(self.environment.iter().copied())
            .stdout(Stdio::null())
            .status()
            .map_err(|error| format!("cannot run cargo: {error}"))?;
        if !status.success() {
            return Err(format!("building {} failed", self.package));
        }
        let artifact = target_folder.join(TARGET).join("embedded").join(self.artifact);
        watch_sources(&artifact.with_extension("d"))?;
        Ok(artifact)
    }
}

/// The folder that holds the workspace's `Cargo.toml`.
pub fn workspace_root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// The outer build's target folder, so that its debug, release and lint builds share one inner build.
fn target_folder() -> Result<PathBuf, String> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("not called from a build script")?);
    // OUT_DIR is TARGET/PROFILE/build/PACKAGE/out.
    Ok(out.ancestors().nth(4).unwrap_or(&out).to_path_buf())
}

fn watch_sources(dependency_file: &Path) -> Result<(), String> {
    let rule = fs::read_to_string(dependency_file)
        .map_err(|error| format!("cannot read {}: {error}", dependency_file.display()))?;
    let sources = rule.split_once(": ").map_or("", |(_, sources)| sources).replace("\\ ", "\0");
    for source in sources.split_whitespace() {
        println!("cargo::rerun-if-changed={}", source.replace('\0', " "));
    }
    for manifest in ["Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={}", workspace_root().join(manifest).display());
    }
    Ok(())
}
