//! Builds the client, and finds DynamoRIO, for the library to carry.

use std::env;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use cfx_embed::Embedded;

fn main() -> Result<(), String> {
    let dynamorio = dynamorio_build()?;
    let client = Embedded {
        package: "cfx-client",
        artifact: "libcfx_client.so",
        // The client runs where there may be no C library, so every symbol must resolve without one.
        rustflags: &["-Clink-arg=-nostdlib", "-Clink-arg=-Wl,--no-undefined"],
        environment: &[("DRIO_BUILD_DIR", &dynamorio)],
    }
    .build()?;
    let library = dynamorio.join("lib64/release/libdynamorio.so");
    println!("cargo::rerun-if-changed={}", library.display());
    println!("cargo::rustc-env=CFX_DYNAMORIO={}", library.display());
    println!("cargo::rustc-env=CFX_CLIENT={}", client.display());
    Ok(())
}

fn dynamorio_build() -> Result<PathBuf, String> {
    println!("cargo::rerun-if-env-changed=DRIO_BUILD_DIR");
    if let Some(folder) = env::var_os("DRIO_BUILD_DIR") {
        return Ok(folder.into());
    }
    let script = cfx_embed::workspace_root().join("dbi-analyzer/build-dynamorio.sh");
    println!("cargo::rerun-if-changed={}", script.display());
    let output = Command::new(&script)
        .stderr(Stdio::inherit())
        .output()
        .map_err(|error| format!("cannot run {}: {error}", script.display()))?;
    if !output.status.success() {
        return Err("building DynamoRIO failed".into());
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
}
