//! The records follow a workload, and keep only what is of use.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use super::service::{SERVER, Service};
use crate::image_builder::{Layer, Layout, succeed};
use crate::project::{PROGRAMS, assert_fails};

fn stored_releases(service: &Service) -> usize {
    let shelves = fs::read_dir(service.0.folder.join("state/releases")).unwrap();
    shelves.map(|shelf| fs::read_dir(shelf.unwrap().path()).unwrap().count()).sum()
}

#[test]
fn a_workload_keeps_its_guests_when_it_moves_and_a_copy_has_none() {
    let (service, top) = (Service::new(), |service: &Service, name| service.0.folder.join(name));
    service.release("1", SERVER);
    service.run(&["enroll", "vm", "a"]);
    service.release("unused", SERVER);
    service.run(&["rollout", "--plan"]);
    assert_eq!(stored_releases(&service), 1);
    as_version_1(&service);

    let shell = |script: &str| {
        succeed(Command::new("sh").args(["-ec", script]).current_dir(&service.0.folder))
    };
    let on = |verb: &str, folder: &Path| {
        let mut command = service.0.cfxctl(&[verb, "--workload"]);
        command.arg(folder);
        command
    };
    service.release("2", SERVER);
    service.run(&["rollout"]);
    shell("mkdir copy app; cp -r workload.* *.key copy; mv workload.* *.key app");
    succeed(&mut on("rollback", &top(&service, "app")));
    assert_eq!(service.ask("a", "cat /version"), "1");
    assert_fails(&mut on("rollout", &top(&service, "copy")), 2, &["has no guests"]);

    // A link at the old place is enough.
    shell("rm app/workload.id; mv app moved");
    symlink("moved", top(&service, "app")).unwrap();
    succeed(&mut on("rollout", &top(&service, "app")));
    assert_eq!(service.ask("a", "cat /version"), "2");
    assert!(service.status("a").workload.ends_with("moved/workload.toml"));

    service.command(&["stop", "a"]);
    assert_eq!(stored_releases(&service), 0);
    let history = service.command(&["history"]);
    let verbs = Vec::from_iter(history.lines().map(|line| line.split(' ').nth(2).unwrap()));
    let moved = ["followed", "began", "finished"];
    assert_eq!(
        verbs,
        [&["began", "finished"][..], &moved, &moved, &["stopped"]].concat(),
        "{history}"
    );
}

#[test]
#[ignore = "two analyses under emulation"]
fn soak_nightly_rolls_out_to_the_guests_of_a_workload_that_has_moved() {
    let service = Service::new();
    let shell = |script: &str| {
        succeed(Command::new("sh").args(["-ec", script]).current_dir(&service.0.folder))
    };
    service.configure("rollout.promote = true\nenv.TAG = 'v1'\nexercise = [{ host = 'true' }]");
    let main = Layer::default().file("main", format!("sha256sum /run/key; {SERVER}"));
    Layout::of(&service.0.folder.join("app/image"), &[PROGRAMS.clone(), main], Value::Null);
    shell("mv workload.toml *.key app");
    let app = service.0.folder.join("app");
    for verb in [&["harden"][..], &["enroll", "vm", "a"]] {
        succeed(service.0.cfxctl(verb).arg("--workload").arg(&app));
    }
    assert_eq!(service.ask("a", "echo $TAG"), "v1\n");

    // The records name the old place, where only a link stays.
    shell("mv app moved; ln -s moved app; sed -i s/v1/v2/ moved/workload.toml");
    assert!(service.command(&["nightly"]).contains("a new release is rolled out"));
    assert_eq!(service.ask("a", "echo $TAG"), "v2\n");
    assert!(service.command(&["nightly"]).contains("nothing has changed"));
}

/// Leaves only what the first version of the database and of its records had.
fn as_version_1(service: &Service) {
    let database = rusqlite::Connection::open(service.0.folder.join("state/fleet.sqlite")).unwrap();
    let script = "
        DROP TABLE workloads; DROP TABLE history; DROP TABLE offers;
        ALTER TABLE guests DROP values_hash; ALTER TABLE steps DROP earlier_values_hash;
        ALTER TABLE drift DROP instructions;
        UPDATE guests SET
            launch = json_remove(launch, '$.operator', '$.link', '$.policy', '$.shape.volumes',
                '$.shape.ports[0].address', '$.shape.ports[0].protocol'),
            handle = json_remove(handle, '$.ports[0].address', '$.ports[0].protocol', '$.place.qemu.passt');
        PRAGMA user_version = 1";
    database.execute_batch(script).unwrap();
    fs::remove_file(service.0.folder.join("workload.id")).unwrap();
}
