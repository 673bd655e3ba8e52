//! Builds the guest agent for `cfxctl` to carry.

use cfx_embed::Embedded;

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
    Ok(())
}
