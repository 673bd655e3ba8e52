//! What the last release wrote, in `stored/`, still opens. It had enrolled the guest `a` and rolled out a
//! second release. The releases' disks and boot files are left out for their size.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use cfx_formats::document::Document;
use cfx_formats::enrollment::FleetStatus;
use cfx_formats::release::Release;
use cfx_formats::rollout::{Action, Plan};
use cfxctl::workload::file::WorkloadFile;

use super::service::{SERVER, Service, status};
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

#[test]
fn a_fleet_shows_its_guests_and_knows_the_ways_on_and_back() {
    let service = Service::new();
    let (project, state) = (&service.0, service.0.folder.join("state"));
    fs::create_dir_all(state.join("guests/a")).unwrap();
    for name in ["fleet.sqlite", "operator.key", "simulator.json"] {
        fs::write(state.join(name), stored(name)).unwrap();
    }
    project.write("state/guests/a/handle.json", stored("handle.json"));
    let shown = FleetStatus::from_json(&stored("status.json")).unwrap().guests;
    assert_eq!(status(project, &["--recorded"]), shown);

    // The workload was in a folder that no test can have.
    let database = rusqlite::Connection::open(state.join("fleet.sqlite")).unwrap();
    let path = WorkloadFile::load(&project.folder).unwrap().path;
    for table in ["revisions", "guests", "rollouts"] {
        let query = format!("UPDATE {table} SET workload = ?");
        assert_ne!(database.execute(&query, [path.as_os_str().as_bytes()]).unwrap(), 0);
    }
    service.release("3", SERVER);
    let plan = Plan::from_json(service.run(&["rollout", "--plan", "--json"]).as_bytes()).unwrap();
    assert_eq!((plan.steps[0].action, &plan.steps[0].from), (Action::Relaunch, &shown[0].release));

    let query = "SELECT release FROM revisions WHERE number = 1";
    let first: String = database.query_row(query, [], |row| row.get(0)).unwrap();
    assert_fails(&mut project.on_workload(&["rollback"]), 1, &[&format!("{first}/bzImage")]);
}
