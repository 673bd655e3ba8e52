//! `cfxctl schedule`, as systemd's and Kubernetes' validators read it.

use cfx_formats::document::Document;
use cfx_formats::receipts::Written;
use serde_json::Value;

use crate::harness::{Sandbox, expect_status, text};

const KUBERNETES: &str = "cfxctl schedule kubernetes --image cfx:1 --shards 3 --connect qemu+ssh://h/system --at 3:05 --workload 'a $b/workload.toml'";

#[test]
fn systemd_accepts_the_units_and_keeps_odd_paths_as_text() {
    let sandbox = Sandbox::new();
    sandbox.run(
        0,
        r#"cfxctl schedule systemd --out units --at 3:05 --workload '/a "b" 50%$c/w.toml'"#,
    );
    let output =
        sandbox.run(0, "systemd-analyze verify units/cfx-nightly.timer units/cfx-nightly.service");
    let complaints = text(&output.stderr);
    assert!(!complaints.contains("cfx-nightly"), "{complaints}");
    let service = text(&sandbox.read("units/cfx-nightly.service"));
    assert!(service.contains(r#" "nightly" "--workload=/a \"b\" 50%%$$c/w.toml""#), "{service}");
    assert!(text(&sandbox.read("units/cfx-nightly.timer")).contains("OnCalendar=03:05\n"));
    sandbox.run(2, "cfxctl schedule systemd --out units --at 24:00");
}

#[test]
fn systemd_accepts_the_unit_of_serve() {
    let sandbox = Sandbox::new();
    let said =
        text(&sandbox.run(0, "cfxctl schedule serve --out units --metrics 127.0.0.1:9464").stdout);
    assert!(said.contains("enable-linger") && said.ends_with("cfx-serve.service\n"), "{said}");
    let complaints = text(&sandbox.run(0, "systemd-analyze verify units/cfx-serve.service").stderr);
    assert!(!complaints.contains("cfx-serve"), "{complaints}");
    let service = text(&sandbox.read("units/cfx-serve.service"));
    assert!(
        service.contains(r#" "serve" "--interval=15" "--metrics=127.0.0.1:9464""#),
        "{service}"
    );
}

#[test]
fn the_job_finds_the_state_and_the_logins_that_the_shell_does() {
    let sandbox = Sandbox::new();
    let mut schedule = sandbox.command("cfxctl schedule systemd --out units --json");
    let variables = [
        ("XDG_STATE_HOME", "/var/state"),
        ("SSH_AUTH_SOCK", "/run/agent"),
        ("REGISTRY_AUTH_FILE", "/etc/auth.json"),
        ("HTTPS_PROXY", "http://proxy.example:3128"),
        ("CFX_SIMULATE", "1"),
    ];
    let output = expect_status(0, schedule.envs(variables).output().unwrap());
    let Written { paths } = Written::from_json(&output.stdout).unwrap();
    let service = text(&sandbox.read(paths[0].to_str().unwrap()));
    for (name, value) in variables {
        assert!(service.contains(&format!("Environment=\"{name}={value}\"\n")), "{service}");
    }
}

#[test]
fn each_pod_takes_its_own_shard() {
    let sandbox = Sandbox::new();
    let job: Value = serde_json::from_slice(&sandbox.run(0, KUBERNETES).stdout).unwrap();
    let spec = &job["spec"]["jobTemplate"]["spec"];
    assert_eq!(
        (job["spec"]["schedule"].as_str(), spec["completions"].as_u64()),
        (Some("5 3 * * *"), Some(3))
    );
    let arguments = [
        "nightly",
        "--workload=/workloads/a $$b/workload.toml",
        "--connect=qemu+ssh://h/system",
        "--shard=$(SHARD)/3",
    ];
    assert_eq!(spec["template"]["spec"]["containers"][0]["args"], serde_json::json!(arguments));
    sandbox.run(2, "cfxctl schedule kubernetes --image cfx:1");
}

#[test]
fn a_cron_job_that_would_fail_every_night_is_refused() {
    let sandbox = Sandbox::new();
    let command = "cfxctl schedule kubernetes --image cfx:1 --workload workload.toml";
    for host in ["", " --connect qemu:///system"] {
        let said = text(&sandbox.run(2, &format!("{command}{host}")).stderr);
        assert!(said.contains("--connect qemu+ssh://"), "{said}");
    }
    sandbox.run(0, &format!("{command} --simulate"));
}

#[test]
#[ignore = "installs a Python package"]
fn soak_the_cron_job_fits_the_schema_of_kubernetes() {
    let sandbox = Sandbox::new();
    let job = text(&sandbox.run(0, KUBERNETES).stdout);
    sandbox.write("job.yaml", &job);
    sandbox.write("mistyped.yaml", job.replace("completionMode", "completionMood"));
    sandbox.run(0, "python3 -m venv venv");
    sandbox.run(0, "venv/bin/pip install kubernetes-validate");
    println!("{}", text(&sandbox.run(0, "venv/bin/kubernetes-validate --strict job.yaml").stdout));
    sandbox.run(1, "venv/bin/kubernetes-validate --strict mistyped.yaml");
}
