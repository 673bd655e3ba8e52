//! The production guests' disk, as other tools read it.

use std::fs;
use std::process::Command;

use cfx_formats::deployment::Disk;
use serde_json::Value;

use crate::image_builder::{Layer, Layout, open, succeed};

#[test]
fn the_file_system_and_its_hash_tree_are_what_erofs_utils_and_veritysetup_expect() {
    let folder = tempfile::tempdir().unwrap();
    let large: Vec<u8> = (0..130 * Disk::BLOCK + 1).map(|index| (index % 251) as u8).collect();
    let layer = Layer::default().file("large", &large).file("empty", "").symlink("link", "large");
    // Several blocks of entries, and names that sort before the dots.
    let names =
        Vec::from_iter((0..300).map(|index| format!("many/!{index}-{}", "é".repeat(index % 40))));
    let layer =
        names.iter().fold(layer.hard_link("alias", "large"), |layer, name| layer.file(name, name));
    Layout::of(&folder.path().join("image"), &[layer], Value::Null);
    let image = open(folder.path(), "image").unwrap();
    let [path, again] = ["disk", "again"].map(|name| folder.path().join(name));
    let disk = cfxctl::fleet::disk::write(&image.tree, &path).unwrap();
    assert_eq!(cfxctl::fleet::disk::write(&image.tree, &again).unwrap(), disk);

    succeed(Command::new("fsck.erofs").current_dir(&folder).args(["--extract=out", "disk"]));
    let read = |name: &str| fs::read(folder.path().join("out").join(name)).unwrap();
    assert!(["large", "alias", "link"].iter().all(|name| read(name) == large));
    assert!(read("empty").is_empty());
    names.iter().for_each(|name| assert_eq!(read(name), name.as_bytes()));

    let verifies = || {
        let mut verify = Command::new("/sbin/veritysetup");
        verify.args(["verify", "--no-superblock", "--salt=-", "--hash=sha256"]);
        verify.arg(format!("--data-blocks={}", disk.data_blocks));
        verify.arg(format!("--hash-offset={}", disk.data_blocks * Disk::BLOCK as u64));
        verify
            .args([&path, &path])
            .arg(hex::encode(disk.root_hash))
            .output()
            .unwrap()
            .status
            .success()
    };
    assert!(verifies());
    let mut bytes = fs::read(&path).unwrap();
    bytes[100 * Disk::BLOCK] ^= 1;
    fs::write(&path, bytes).unwrap();
    assert!(!verifies());
}
