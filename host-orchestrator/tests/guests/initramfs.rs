//! The initramfs is part of what a guest's measurement will cover.

use std::fs;
use std::process::Command;

use crate::image_builder::{checkout, succeed};

#[test]
fn the_initramfs_depends_on_the_agent_and_not_on_the_builder() {
    let build = |agent: &str, umask: &str| {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("agent"), agent).unwrap();
        let script = format!(r#"umask {umask} && "$0" agent "$PWD/out" && cat out"#);
        let builder = checkout().join("images/build-initramfs.sh");
        succeed(Command::new("sh").args(["-c", &script]).arg(builder).current_dir(&folder))
    };
    let first = build("one", "022");
    // Archives record whole seconds.
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert!(first == build("one", "077"));
    assert!(first != build("two", "022"));
}
