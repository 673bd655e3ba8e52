//! Builds the guest agent and the licence notices, for `cfxctl` to carry.

use std::path::PathBuf;
use std::{env, fs};

use cfx_embed::Embedded;
use cfx_embed::notices::{notices, section};

/// `cfxctl`, and the programs inside it.
const PROGRAMS: [&str; 4] = ["cfxctl", "cfx-client", "cfx-runtime", "cfx-guest-agent"];

fn main() -> Result<(), String> {
    let agent = Embedded {
        package: "cfx-guest-agent",
        artifact: "cfx-guest-agent",
        // The agent also runs inside containers, whose images may have any C library or none.
        rustflags: &["-Ctarget-feature=+crt-static"],
        environment: &[],
    }
    .build()?;
    println!("cargo::rustc-env=CFX_GUEST_AGENT={}", agent.display());

    let gpl = section("The kernel patches", include_str!("../kernel-patch/COPYING"));
    let text = [include_str!("notices.txt"), &notices(&PROGRAMS)?, &gpl].concat();
    let path = PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("notices.txt");
    fs::write(&path, text).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    println!("cargo::rustc-env=CFX_NOTICES={}", path.display());
    Ok(())
}
