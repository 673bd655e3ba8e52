//! Data that lasts, on a host that may read, change or lose it.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use cfx_formats::enrollment::Health;
use serde_json::{Value, json};

use super::service::{SERVER, Service, contains};
use crate::libvirtd::Libvirtd;
use crate::project::assert_fails;

const NOTE: &str = "an acknowledged write";

fn sized(mib: u32) -> String {
    format!("user = '7:7'\nvolumes = [{{ path = '/data', size_mib = {mib} }}]")
}

fn release(service: &Service, version: &str) {
    service.release_with(version, SERVER, json!({ "User": "7:7", "Volumes": { "/data": {} } }));
}

fn disk(folder: &Path) -> PathBuf {
    let mut files = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    files.find(|path| path.extension().unwrap() == "img").unwrap()
}

#[track_caller]
fn assert_kept(service: &Service, name: &str) {
    assert_eq!(service.ask(name, "cat /data/note"), NOTE);
}

fn start(mib: u32, options: &[&str]) -> Service {
    let service = Service::new();
    service.configure(&sized(mib));
    release(&service, "1");
    service.run(&[&["enroll", "vm", "a"], options].concat());
    let written = format!("cat /data/seed; printf '{NOTE}' >/data/note && sync /data/note /data");
    assert_eq!(service.ask("a", &written), "from the image");
    service
}

#[test]
fn a_volume_outlasts_all_that_happens_to_its_guest() {
    let service = start(16, &[]);
    service.crash("a");
    release(&service, "2");
    service.run(&["rollout"]);
    assert_kept(&service, "a");
    service.run(&["rollback"]);
    assert_kept(&service, "a");

    let fill = "dd if=/dev/zero of=/data/big bs=1M count=20 conv=fsync 2>&1";
    assert!(service.ask("a", fill).contains("No space left"));
    assert!(service.status("a").detail.unwrap().contains("/data is full"));
    // Past the first group of blocks, so that new tables are written.
    service.configure(&sized(160));
    service.run(&["rollout"]);
    assert!(service.ask("a", fill).contains("20+0 records out"));
    assert_eq!(service.status("a").detail, None);

    let old = service.command(&["key", "show"]);
    assert_ne!(service.command(&["key", "rotate"]), old);
    assert!(service.run(&["rollout"]).contains("0 to update"));
    assert_kept(&service, "a");
    check_backup(&service, &[]);
    check_host(&service);
}

#[test]
fn what_an_image_declares_is_kept_unasked_or_refused() {
    let service = Service::new();
    let declare = |version, paths: &[&str]| {
        let volumes = Value::from_iter(paths.iter().map(|path| (*path, json!({}))));
        service.release_with(version, SERVER, json!({ "Volumes": volumes }));
    };
    declare("1", &["/1", "/2", "/3", "/4", "/5", "/6", "/7", "/8", "/9"]);
    let causes = ["9 volumes", "keep = false"];
    assert_fails(&mut service.0.on_workload(&["enroll", "vm", "a"]), 2, &causes);

    service.configure("volumes = [{ path = '/cache', keep = false }]");
    declare("1", &["data/", "/cache"]);
    service.run(&["enroll", "vm", "a"]);
    let listed = service.command(&["volume", "list"]);
    assert!(listed.starts_with("a: /data, 1024 MiB") && listed.lines().count() == 1, "{listed}");
    let written = format!("printf '{NOTE}' >/data/note; echo old >/cache/note; cat /cache/note");
    assert_eq!(service.ask("a", &written), "old\n");
    declare("2", &["data/", "/cache"]);
    service.run(&["rollout"]);
    assert_eq!(service.ask("a", "cat /version /data/note /cache/note"), format!("2{NOTE}"));
}

pub fn check_under_libvirt(daemon: &Libvirtd) {
    let options = ["--connect", &daemon.uri];
    // Two groups of blocks from the start, so that it has a second superblock.
    let service = start(144, &options);
    service.configure(&sized(160));
    check_backup(&service, &options);
    service.run(&["rollout"]);
    assert_kept(&service, "b");
    service.command(&["stop", "b"]);
    service.command(&["volume", "delete", "b", "/data"]);
    assert!(daemon.is_empty());
}

/// Leaves the guest `b` in the place of `a`.
fn check_backup(service: &Service, options: &[&str]) {
    let folder = service.0.folder.join("backup");
    let backup = folder.to_str().unwrap();
    service.ask("a", "printf 'not yet synced' >/data/cached");
    service.command(&["volume", "backup", "a", "--out", backup]);
    assert_eq!(
        service.ask("a", "echo >/data/later && sync /data/later && echo thawed"),
        "thawed\n"
    );
    assert!(!contains(&fs::read(disk(&folder)).unwrap(), NOTE));

    let refused =
        |arguments: &[&str], cause| assert_fails(&mut service.0.cfxctl(arguments), 2, &[cause]);
    refused(&["volume", "backup", "a", "--out", backup], "is not empty");
    refused(&["volume", "restore", "a", "--from", backup], "no restore replaces one");
    refused(&["volume", "delete", "a", "/data"], "is in use");
    assert!(service.command(&["stop", "a"]).contains("/data is kept"));
    assert!(service.command(&["volume", "list"]).starts_with("a: /data, "));
    service.command(&["volume", "delete", "a", "/data"]);
    assert_eq!(service.command(&["volume", "list"]), "No volumes.\n");

    service.command(&[&["volume", "restore", "b", "--from", backup], options].concat());
    service.run(&[&["enroll", "vm", "b"], options].concat());
    assert_kept(service, "b");
    assert_eq!(service.ask("b", "cat /data/cached /data/later"), "not yet synced");
}

fn check_host(service: &Service) {
    // The blocks that one write changes, beyond the journal, are mostly the file's own.
    let path = disk(&service.0.folder.join("state/volumes/b"));
    let settled = |name: &str| {
        let out = service.0.folder.join(name);
        service.command(&["volume", "backup", "b", "--out", out.to_str().unwrap()]);
        fs::read(disk(&out)).unwrap()
    };
    let before = settled("before");
    service.ask("b", "dd if=/dev/zero of=/data/new bs=1M count=2");
    let after = settled("after");
    let is_changed = |at: &usize| before[*at..][..4096] != after[*at..][..4096];
    let changed = Vec::from_iter((9 << 20..before.len()).step_by(4096).filter(is_changed));
    let at = changed[changed.len() / 2];
    let file = File::options().write(true).open(&path).unwrap();
    file.write_all_at(&[after[at] ^ 1], at as u64).unwrap();

    assert!(
        !service.ask("b", "dd if=/data/new iflag=direct bs=1M of=/dev/null 2>&1").contains("2+0")
    );
    let guest = service.status("b");
    assert_eq!(guest.health, Health::Unhealthy);
    assert!(guest.detail.unwrap().contains("changed a block of the volume /data"));

    service.command(&["stop", "b"]);
    file.set_len(0).and_then(|()| file.set_len(after.len() as u64)).unwrap();
    let causes = ["the volume /data", "emptied or replaced"];
    assert_fails(&mut service.0.on_workload(&["enroll", "vm", "b"]), 2, &causes);
    fs::remove_file(path).unwrap();
    assert_fails(&mut service.0.on_workload(&["enroll", "vm", "b"]), 2, &["is gone from its host"]);
}
