//! Releases through Debian's docker-registry, on loopback.

use std::fs;
use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};

use cfx_formats::document::Document;
use cfx_formats::receipts::{OperatorKey, PushedDrift, Transfer};
use cfx_formats::release::Release;
use cfx_formats::rollout::{Nightly, NightlyOutcome};
use serde_json::json;

use super::service::{SERVER, Service, contains};
use crate::image_builder::{Layer, Layout, succeed};
use crate::project::{PROGRAMS, Project, assert_fails};
use crate::waiting::eventually;

struct Registry {
    server: Child,
    /// A line for `workload.toml`.
    setting: String,
    _storage: tempfile::TempDir,
}

impl Registry {
    fn start() -> Self {
        let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
        let storage = tempfile::tempdir().unwrap();
        let config = json!({
            "version": "0.1",
            "storage": { "filesystem": { "rootdirectory": storage.path().join("data") } },
            "http": { "addr": address },
        });
        let path = storage.path().join("config.yml");
        fs::write(&path, config.to_string()).unwrap();
        let mut command = Command::new("docker-registry");
        let server = command
            .arg("serve")
            .arg(path)
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let registry = Self {
            server,
            setting: format!("rollout.registry = '{address}/app'\n"),
            _storage: storage,
        };
        eventually("the registry listens", || TcpStream::connect(address).is_ok());
        registry
    }
}

impl Drop for Registry {
    fn drop(&mut self) {
        let _ = self.server.kill();
        let _ = self.server.wait();
    }
}

/// Runs `command` with nothing but the jobs' key, as in a pod.
fn as_job(project: &Project, command: &mut Command) -> Vec<u8> {
    let (state, key) = (tempfile::tempdir().unwrap(), project.folder.join("job.key"));
    succeed(project.cfxctl(&["key", "for-job", "--out"]).arg(&key));
    succeed(command.env("CFX_STATE_DIR", state.path()).env("CFX_OPERATOR_KEY", key))
}

fn stateless_nightly(project: &Project, options: &[&str]) -> Nightly {
    let mut nightly = project.on_workload(&["nightly", "--json"]);
    Nightly::from_json(&as_job(project, nightly.args(options))).unwrap()
}

#[test]
fn a_jobs_key_publishes_releases_and_is_not_the_operators() {
    let (registry, service) = (Registry::start(), Service::new());
    let project = &service.0;
    service.configure(&registry.setting);
    service.release("1", SERVER);
    as_job(project, &mut project.on_workload(&["release", "push"]));
    // Each of these first reads what the other key has signed.
    as_job(project, &mut project.on_workload(&["release", "push-drift"]));
    service.run(&["release", "push-drift"]);
    as_job(project, &mut project.on_workload(&["release", "push-drift"]));

    let show = || project.cfxctl(&["key", "show", "--json"]);
    let [operator, job] = [succeed(&mut show()), as_job(project, &mut show())]
        .map(|json| OperatorKey::from_json(&json).unwrap());
    assert!(job.key != operator.key && job.retired.is_empty());
    let before = fs::read(&operator.path).unwrap();
    assert_fails(project.cfxctl(&["key", "for-job", "--out"]).arg(&operator.path), 2, &["exists"]);
    assert_eq!(fs::read(&operator.path).unwrap(), before);

    service.command(&["key", "rotate"]);
    let mut pull = project.on_workload(&["release", "pull", "--release", "pulled"]);
    assert_fails(&mut pull, 1, &["not signed by", "cfxctl release push"]);
    let push_drift = || {
        let output = project.on_workload(&["release", "push-drift"]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        contains(&output.stderr, "its drift is left out")
    };
    assert_eq!([push_drift(), push_drift()], [true, false]);
    let record = project.folder.join("workload.release/release.json");
    let simulated = Release::from_json(&fs::read(&record).unwrap()).unwrap();
    fs::write(&record, Release { simulated: false, ..simulated.clone() }.to_json().unwrap())
        .unwrap();
    service.run(&["release", "push"]);
    fs::write(&record, simulated.to_json().unwrap()).unwrap();
    assert_fails(&mut project.on_workload(&["release", "push"]), 2, &["would replace one"]);
}

/// The project has a real release of the workload `settings`, and ends with the same from the registry.
pub fn check_round_trip(project: &Project, settings: &str) {
    let registry = Registry::start();
    assert_fails(&mut project.on_workload(&["release", "push"]), 2, &["rollout.registry"]);
    project.workload(&format!("{}{settings}", registry.setting));
    assert_fails(&mut project.on_workload(&["release", "pull"]), 2, &["has no release"]);
    assert_eq!(
        stateless_nightly(project, &["--dry-run"]).workloads[0].reasons,
        ["it has no release"]
    );

    let folder = project.folder.join("workload.release");
    let records = || {
        ["release.json", "report.json", "profile.json"].map(|it| fs::read(folder.join(it)).unwrap())
    };
    let pushed = records();
    let json = |action| succeed(&mut project.on_workload(&["release", action, "--json"]));
    let sent = Transfer::from_json(&json("push")).unwrap();
    assert_eq!(PushedDrift::from_json(&json("push-drift")).unwrap().repository, sent.repository);
    fs::remove_dir_all(&folder).unwrap();
    assert_eq!(stateless_nightly(project, &[]).workloads[0].outcome, NightlyOutcome::Unchanged);

    let mut stranger = project.on_workload(&["release", "pull"]);
    assert_fails(
        stranger.env("CFX_STATE_DIR", project.folder.join("stranger")),
        1,
        &["not signed by"],
    );
    assert_eq!(Transfer::from_json(&json("pull")).unwrap(), sent);
    assert!(records() == pushed);
    project.workload(settings);
}

#[test]
#[ignore = "an analysis under emulation"]
fn soak_a_job_without_state_hardens_a_workload_and_notices_a_new_image() {
    let (registry, project) = (Registry::start(), Project::plain());
    let job = "command = ['sha256sum', '/key']\n\
               [[secrets.files]]\npath = '/key'\nstaging = 'staging'\nproduction = 'production'";
    project.write("staging", "a throwaway").workload(&format!("{}{job}", registry.setting));
    succeed(&mut project.on_workload(&["release", "push-drift"]));
    assert_eq!(stateless_nightly(&project, &[]).workloads[0].outcome, NightlyOutcome::Candidate);
    assert!(!project.folder.join("workload.candidate").exists());
    assert_eq!(stateless_nightly(&project, &[]).workloads[0].outcome, NightlyOutcome::Unchanged);

    succeed(&mut project.on_workload(&["release", "pull"]));
    succeed(&mut project.write("production", "the key").on_workload(&["enroll", "vm", "job"]));

    let layers = [PROGRAMS.clone(), Layer::default().file("new", "")];
    Layout::of(&project.folder.join("image"), &layers, json!(null));
    let reasons = stateless_nightly(&project, &["--dry-run"]).workloads.remove(0).reasons;
    assert!(
        matches!(&reasons[..], [reason] if reason.starts_with("the image is now")),
        "{reasons:?}"
    );
}

/// A folder with these packages' programs in `bin`.
pub fn from_conda_forge(packages: &[&str]) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::remove_dir(folder.path()).unwrap();
    let mut create = Command::new("micromamba");
    succeed(
        create
            .args(["create", "--quiet", "--yes", "--channel=conda-forge", "--prefix"])
            .arg(folder.path())
            .args(packages),
    );
    folder
}

#[test]
#[ignore = "needs micromamba, for conda-forge's programs"]
fn soak_cosign_accepts_a_pushed_image_with_the_operators_key_alone() {
    let (registry, service, programs) =
        (Registry::start(), Service::new(), from_conda_forge(&["cosign"]));
    service.configure(&registry.setting);
    service.release("1", SERVER);
    let Transfer { repository, release, .. } =
        Transfer::from_json(service.run(&["release", "push", "--json"]).as_bytes()).unwrap();
    let verify = |verb: &str| {
        let key =
            OperatorKey::from_json(service.command(&["key", verb, "--json"]).as_bytes()).unwrap();
        let mut cosign = Command::new(programs.path().join("bin/cosign"));
        cosign.args(["verify", "--key=key.pem", "--insecure-ignore-tlog", "--allow-http-registry"]);
        cosign.arg(format!("{repository}:{}", release.image_id.replace(':', "-")));
        cosign.current_dir(&service.0.write("key.pem", key.pem).folder).output().unwrap()
    };
    let accepted = verify("show");
    assert!(accepted.status.success(), "{accepted:?}");
    assert!(!verify("rotate").status.success());
}
