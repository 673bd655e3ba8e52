//! Builds the runtime that every launcher starts with.

use cfx_embed::Embedded;

fn main() -> Result<(), String> {
    let runtime = Embedded {
        package: "cfx-runtime",
        artifact: "cfx-runtime",
        rustflags: &["-Ctarget-feature=+crt-static", "-Cno-redzone=yes"],
        environment: &[],
    };
    println!("cargo::rustc-env=CFX_RUNTIME={}", runtime.build()?.display());
    Ok(())
}
