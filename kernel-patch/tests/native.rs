//! What the emulator cannot run, on this machine's processor.

use std::process::Command;

#[test]
fn vector_masks_hold_in_the_standard_and_the_compacted_format() {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/native/run.sh");
    let output = Command::new(script).arg("xsave_formats").output().expect("the script starts");
    let said = [output.stdout, output.stderr].concat();
    let said = String::from_utf8_lossy(&said);
    assert!(output.status.success(), "{said}");
    print!("{said}");
}
