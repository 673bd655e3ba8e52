//! A running workload gets the cache and timing channels closed, and opened again.

use std::fs;
use std::process::Command;

use cfx_formats::document::Document;
use cfx_formats::report::Report;
use cfx_formats::settings::Channel;
use serde_json::Value;

use super::service::{Service, status};
use crate::image_builder::{Layer, checkout, succeed};
use crate::project::Project;

const WORDS: [&str; 3] = ["cipher", "follow", "divide"];

const SETTINGS: &str = r#"
command = ["tcpserver", "-RHl0", "0", "7000", "sh"]
ports = [7000]
rollout.hold = 1
[[secrets.files]]
path = "/run/key"
staging = "staging.key"
production = "production.key"
[[exercise]]
port = 7000
input = "/steered /run/key cipher follow divide; exit\n"
"#;

#[test]
#[ignore = "several analyses under emulation"]
fn soak_a_rollout_changes_the_channels_from_the_same_profile() {
    let built = tempfile::tempdir().unwrap();
    let (program, source) = (
        built.path().join("steered"),
        checkout().join("host-orchestrator/tests/local/programs/steered.c"),
    );
    succeed(Command::new("cc").arg("-O2").arg(source).arg("-o").arg(&program));
    let layer = Layer::default().owned("steered", fs::read(&program).unwrap(), 0o755, 0);
    let service = Service(Project::new(layer, Value::Null));
    let project = &service.0;
    project.write("staging.key", "a throwaway key.").write("production.key", "the key for real");
    let expected =
        succeed(Command::new(&program).arg(project.folder.join("production.key")).args(WORDS));
    let serving = || {
        let answer = service.ask("a", &format!("/steered /run/key {}", WORDS.join(" ")));
        assert_eq!(answer.as_bytes(), expected);
        status(project, &[]).remove(0).release
    };
    let harden = |options: &[&str]| {
        let printed = succeed(project.on_workload(&["harden", "--json"]).args(options));
        Report::from_json(&printed).unwrap().leakage
    };

    project.workload(SETTINGS);
    let masked = harden(&[]);
    assert!(
        !masked.closed_channels.contains(&Channel::Cache) && masked.findings.len() >= 3,
        "{masked:#?}"
    );
    service.run(&["enroll", "vm", "a"]);
    let first = serving();

    project.workload(&format!("masking.channels = ['cache', 'timing']{SETTINGS}"));
    let profile = project.folder.join("workload.release/profile.json");
    let closed = harden(&["--profile", profile.to_str().unwrap()]);
    assert!(closed.closed_channels == Channel::ALL && closed.rounds > 1, "{closed:#?}");
    service.run(&["rollout"]);
    assert_ne!(serving(), first);
    service.run(&["rollback"]);
    assert_eq!(serving(), first);
}
