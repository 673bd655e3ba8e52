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
#[ignore = "an analysis under emulation"]
fn soak_nightly_rolls_out_to_the_guests_of_a_workload_that_has_moved() {
    let (service, main) = (Service::new(), format!("sha256sum /run/key; {SERVER}"));
    service.configure("rollout.promote = true");
    service.release("1", SERVER);
    service.run(&["enroll", "vm", "a"]);
    let next = Layer::default().file("main", main).file("version", "2");
    Layout::of(&service.0.folder.join("next"), &[PROGRAMS.clone(), next], Value::Null);

    // The records name the place that is left, where only a link stays.
    let script = "mkdir app; mv next app/image; mv workload.toml workload.id *.key app
        ln -s app/workload.toml .";
    succeed(Command::new("sh").args(["-ec", script]).current_dir(&service.0.folder));
    assert!(
        service.command(&["nightly"]).contains("app/workload.toml: a new release is rolled out")
    );
    assert_eq!(service.ask("a", "cat /version"), "2");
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
