//! What the last release wrote, in `stored/`, still opens. It had enrolled the guest `a` and rolled out a
//! second release. The releases' disks and boot files are left out for their size.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use cfx_channel::keys::PrivateKey;
use cfx_formats::deployment::{Manifest, Signed};
use cfx_formats::document::Document;
use cfx_formats::enrollment::{FleetStatus, GuestStatus};
use cfx_formats::release::Release;
use cfx_formats::rollout::{Action, Plan};
use cfxctl::workload::file::WorkloadFile;
use rusqlite::Connection;
use serde_json::{Map, Value};

use super::service::{SERVER, Service, contains, status};
use crate::image_builder::checkout;
use crate::project::assert_fails;

fn stored(name: &str) -> Vec<u8> {
    fs::read(checkout().join("host-orchestrator/tests/guests/fleet/stored").join(name)).unwrap()
}

#[test]
fn a_release_of_level_fast_is_current_until_its_level_changes() {
    let (service, text) = (Service::new(), String::from_utf8(stored("workload.toml")).unwrap());
    let recorded = Release::from_json(&stored("release.json")).unwrap().settings_sha256;
    let is_current = |level| {
        service.0.write("workload.toml", text.replace("fast", level));
        WorkloadFile::load(&service.0.folder).unwrap().settings_sha256() == recorded
    };
    assert_eq!(["fast", "enhanced"].map(is_current), [true, false]);
}

/// Gives the service the stored fleet, and a third release. Returns the database, and what `status` showed.
fn adopt_stored_fleet(service: &Service) -> (Connection, Vec<GuestStatus>) {
    let (project, state) = (&service.0, service.0.folder.join("state"));
    fs::create_dir_all(state.join("guests/a")).unwrap();
    for name in ["fleet.sqlite", "operator.key", "simulator.json"] {
        fs::write(state.join(name), stored(name)).unwrap();
    }
    project.write("state/guests/a/handle.json", stored("handle.json"));
    let shown = status(project, &["--recorded"]);

    // The workload was in a folder that no test can have.
    let database = Connection::open(state.join("fleet.sqlite")).unwrap();
    let path = WorkloadFile::load(&project.folder).unwrap().path;
    for table in ["revisions", "guests", "rollouts"] {
        let query = format!("UPDATE {table} SET workload = ?");
        assert_ne!(database.execute(&query, [path.as_os_str().as_bytes()]).unwrap(), 0);
    }
    service.release("3", SERVER);
    (database, shown)
}

#[test]
fn a_fleet_shows_its_guests_and_knows_the_ways_on_and_back() {
    let service = Service::new();
    let (database, shown) = adopt_stored_fleet(&service);
    assert_eq!(shown, FleetStatus::from_json(&stored("status.json")).unwrap().guests);
    let plan = Plan::from_json(service.run(&["rollout", "--plan", "--json"]).as_bytes()).unwrap();
    assert_eq!((plan.steps[0].action, &plan.steps[0].from), (Action::Relaunch, &shown[0].release));

    let query = "SELECT release FROM revisions WHERE number = 1";
    let first: String = database.query_row(query, [], |row| row.get(0)).unwrap();
    assert_fails(&mut service.0.on_workload(&["rollback"]), 1, &[&format!("{first}/bzImage")]);
}

#[test]
fn a_guest_that_goes_back_to_a_release_without_a_firewall_is_kept_in_by_its_host() {
    let service = Service::new();
    let (database, _) = adopt_stored_fleet(&service);
    let is_kept_in = || {
        let arguments = fs::read(format!("/proc/{}/cmdline", service.qemu("a").as_raw_pid()));
        contains(&arguments.unwrap(), "user,restrict=on,")
    };
    // The recorded port may be taken.
    database.execute("UPDATE guests SET handle = json_remove(handle, '$.ports[0]')", []).unwrap();
    service.run(&["rollout"]);
    assert!(!is_kept_in());

    replace_second_release(&service, &database);
    // The real one has another agent, and so takes a relaunch.
    service.crash("a");
    service.run(&["rollback"]);
    assert!(is_kept_in());
}

/// The third release's files stand in for the second's, under a manifest that likewise names no firewall.
fn replace_second_release(service: &Service, database: &Connection) {
    let manifest = |number: i64| {
        let query = "SELECT manifest FROM revisions WHERE number = ?";
        let json: String = database.query_row(query, [number], |row| row.get(0)).unwrap();
        let signed: Signed = serde_json::from_str(&json).unwrap();
        let mut members: Map<String, Value> = serde_json::from_str(&signed.payload).unwrap();
        (signed.id(), members.remove("firewall").is_some(), Value::from(members))
    };
    let [(_, second_has_one, _), (id, third_has_one, payload)] = [2, 3].map(manifest);
    assert!(third_has_one && !second_has_one);

    let key = PrivateKey::from_pkcs8(pem::parse(stored("operator.key")).unwrap().contents());
    let signed = key.unwrap().sign_text::<Manifest>(payload.to_string());
    let query = "UPDATE revisions SET release = ?, manifest = ? WHERE number = 2";
    database.execute(query, [signed.id(), serde_json::to_string(&signed).unwrap()]).unwrap();
    let shelves = fs::read_dir(service.0.folder.join("state/releases")).unwrap().flatten();
    let files = shelves.map(|shelf| shelf.path().join(&id)).find(|it| it.exists()).unwrap();
    fs::rename(&files, files.with_file_name(signed.id())).unwrap();
}
