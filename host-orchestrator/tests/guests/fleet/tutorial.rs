//! docs/first-workload.md, with its own commands and workload.

use std::fs;
use std::process::Command;

use cfx_formats::enrollment::Health;
use rustix::process::{Signal, kill_process};
use serde_json::json;

use super::serve::Daemon;
use super::service::{qemu_of, status};
use crate::image_builder::{Layer, Layout, checkout, succeed};
use crate::project::{Project, assert_fails};

/// Debian's Redis stands in for the registry's.
#[test]
#[ignore = "an analysis under emulation"]
fn soak_the_first_workload_keeps_its_data() {
    let page = fs::read_to_string(checkout().join("docs/first-workload.md")).unwrap();
    let block = |start: &str| page[page.find(start).unwrap()..].split("```").next().unwrap();
    let project = Project::plain();
    let programs = ["redis-check-rdb", "redis-cli"].map(|name| format!("/usr/bin/{name}"));
    let own = Layer::default().symlink("usr/bin/redis-server", "redis-check-rdb");
    let run = json!({ "Env": ["PATH=/usr/bin"], "Volumes": { "/data": {} } });
    Layout::of(&project.folder.join("redis"), &[Layer::of_programs(&programs), own], run);
    let shell = |script: &str| {
        succeed(Command::new("sh").args(["-ec", script]).current_dir(&project.folder))
    };
    let make_keys = block("for stage in");
    shell(make_keys);
    project.write("workload.toml", block("version = 1").replace("docker://redis:7", "redis"));

    println!("{}", String::from_utf8_lossy(&succeed(&mut project.on_workload(&["harden"]))));
    succeed(&mut project.on_workload(&["enroll", "vm", "cache-1"]));
    let port = status(&project, &[])[0].ports[0].host;
    let redis = |words: &str| {
        let client =
            format!("redis-cli --tls --cacert production/certificate.pem -p {port} {words}");
        String::from_utf8(shell(&client)).unwrap()
    };
    assert_eq!(redis("set note kept"), "OK\n");

    shell(&format!("rm -r staging production; {make_keys}"));
    succeed(&mut project.on_workload(&["rollout"]));
    assert_eq!(redis("get note"), "kept\n");
    shell("mv production/key.pem good.pem; echo bad >production/key.pem");
    assert_fails(&mut project.on_workload(&["rollout"]), 1, &["was rolled back"]);
    assert_eq!(redis("append note ' twice'"), "10\n");
    shell("mv good.pem production/key.pem");

    let serve = Daemon::serve(&project, &[]);
    kill_process(qemu_of(&project, "cache-1"), Signal::KILL).unwrap();
    serve.wait_for("mended cache-1");
    assert_eq!(redis("get note"), "kept twice\n");
    assert_eq!(status(&project, &[])[0].health, Health::Healthy);
    succeed(&mut project.cfxctl(&["volume", "backup", "cache-1", "--out", "backup"]));
}
