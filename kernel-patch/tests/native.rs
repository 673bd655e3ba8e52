//! What the emulator cannot run, on this machine's processor.

use std::process::Command;

use cfx_kernel_patch::{output_of, package_path};

#[test]
fn vector_masks_hold_in_the_standard_and_the_compacted_format() -> anyhow::Result<()> {
    let mut program = Command::new(package_path("native/run.sh"));
    println!("{}", output_of(program.arg("xsave_formats"))?);
    Ok(())
}
