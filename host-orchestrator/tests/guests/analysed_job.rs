//! From an image to a release, and into a production guest.
//!
//! Tests start in the order of their names, and this is the longest, so it has to stay among the first.

use std::fs;
use std::path::Path;
use std::process::Command;

use cfx_formats::document::Document;
use cfx_formats::drift::{Drift, ModuleDrift};
use cfx_formats::enrollment::{FleetStatus, GuestStatus, Health};
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::profile::{Profile, sha256_hex};
use cfx_formats::receipts::{LogPiece, LogStream, Stopped};
use cfx_formats::report::{Report, Verdict, Verification};
use cfx_formats::rollout::{Nightly, NightlyOutcome};
use cfxctl::fleet::state::State;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::json;

use crate::image_builder::{Layer, Layout, open, succeed};
use crate::interruptions::start_with_guest;
use crate::project::{Project, assert_fails};
use crate::waiting::eventually;

const PRODUCTION_KEY: &str = "the production key, of another length";
const JOB: &str = "
[[secrets.files]]
path = '/run/key'
staging = 'staging.key'
production = 'production.key'
";

/// One test, because it takes an analysis in a guest to get a release.
#[test]
fn a_job_behind_a_script_is_hardened_and_then_runs_in_production() {
    let layer = Layer::default()
        .owned("entrypoint", "#!/bin/sh\n/opt/digest /run/key\necho done >&2", 0o755, 0)
        .owned("opt/digest", fs::read("/usr/bin/sha256sum").unwrap(), 0o750, 10)
        .hard_link("opt/alias", "opt/digest");
    let project = Project::new(layer, json!({ "Entrypoint": ["/entrypoint"], "User": "10:10" }));
    project
        .write("staging.key", "a throwaway")
        .write("production.key", PRODUCTION_KEY)
        .workload(JOB);

    let report =
        Report::from_json(&succeed(&mut project.on_workload(&["harden", "--json"]))).unwrap();
    let verification = &report.verification;
    assert!(report.simulated);
    assert_eq!(verification.verdict, Verdict::Protected, "{verification:?}");
    assert!(verification.before.leaks());
    assert_eq!(verification.output.same.len(), 2);
    assert_eq!(project.remains(), [project.folder.join("workload.release")]);

    check_image(&project);
    check_nightly(&project);
    crate::fleet::registry::check_round_trip(&project, JOB);
    check_production(&project);
    check_drift(&project);
    check_losses(&project);
    check_unpatched_kernel(&project);
    check_difference(&project);
    check_refusals(&project);
}

fn check_image(project: &Project) {
    let mut skopeo = Command::new("skopeo");
    let copy = ["copy", "oci:workload.release/image", "docker-archive:copy.tar"];
    succeed(skopeo.current_dir(&project.folder).args(copy));
    let image = open(&project.folder, "copy.tar").unwrap();
    let node = |path| image.tree.node(Path::new(path)).unwrap();
    let bytes = |path| fs::read(image.tree.contents(Path::new(path)).unwrap()).unwrap();
    assert!(bytes("/opt/digest") == bytes("/.cfx/store/bin/digest"));
    // The shell met no secret, but another path through its script might.
    assert!(bytes("/bin/sh") != fs::read("/bin/sh").unwrap());
    assert!(bytes("/usr/bin/id") == fs::read("/usr/bin/id").unwrap());
    assert_eq!(node("/opt/alias"), node("/opt/digest"));
    assert_eq!(
        (node("/opt/digest").attributes.mode, node("/opt/digest").attributes.uid),
        (0o750, 10)
    );
    let archive = fs::read(project.folder.join("copy.tar")).unwrap();
    for secret in ["a throwaway", PRODUCTION_KEY] {
        assert!(!archive.windows(secret.len()).any(|window| window == secret.as_bytes()));
    }
}

/// The event is put into the records by hand, at a function that the image's libc exports.
fn check_drift(project: &Project) {
    let list = || String::from_utf8(succeed(&mut project.on_workload(&["drift"]))).unwrap();
    let json = fs::read(project.folder.join("workload.release/report.json")).unwrap();
    let modules = Report::from_json(&json).unwrap().modules;
    let libc = modules.into_iter().find(|it| it.path.ends_with("libc.so.6")).unwrap();
    let bytes = fs::read(&libc.path).unwrap();
    let elf = goblin::elf::Elf::parse(&bytes).unwrap();
    let symbol = elf.dynsyms.iter().find(|it| &elf.dynstrtab[it.st_name] == "strfry").unwrap();
    let address = symbol.st_value;
    assert!(!list().contains("strfry"));

    let profile = fs::read(project.folder.join("workload.release/profile.json")).unwrap();
    let profiled = Profile::from_json(&profile).unwrap().modules;
    let profiled = profiled.iter().find(|it| it.sha256 == libc.sha256).unwrap();
    let exercised =
        *profiled.sites.keys().find(|it| !profiled.dependences.contains_key(it)).unwrap();
    let state = State::open(&project.folder.join("state")).unwrap();
    let workload = project.folder.join("workload.toml");
    let is_due_after = |count: u64| {
        let (path, sha256) = (libc.path.clone(), libc.sha256.clone());
        let (addresses, instructions) = ([address].into(), [(address, count)].into());
        let modules =
            vec![ModuleDrift { path, sha256, addresses, instructions, protected: [].into() }];
        state.add_drift(&workload, &Drift { modules, ..Drift::default() }).unwrap();
        let json = succeed(&mut project.on_workload(&["nightly", "--dry-run", "--json"]));
        Nightly::from_json(&json).unwrap().workloads[0].outcome == NightlyOutcome::Due
    };
    let (half, whole) = (Drift::WORTH_A_BUILD / 2, Drift::WORTH_A_BUILD);
    assert_eq!([half, half, whole].map(is_due_after), [false, false, true]);
    assert!(list().contains("in strfry: 100,000,000 instructions\n"));

    let addresses = [address, address + 1, exercised].into();
    let modules = vec![ModuleDrift {
        path: libc.path,
        sha256: libc.sha256,
        addresses,
        ..ModuleDrift::default()
    }];
    state.add_drift(&workload, &Drift { modules, ..Drift::default() }).unwrap();
    assert!(list().contains(&format!("libc.so.6+{address:#x} in strfry and 1 more\n")));
    let drift = Drift::from_json(&succeed(&mut project.on_workload(&["drift", "--json"]))).unwrap();
    assert!(drift.modules.iter().any(|it| it.addresses.contains(&address)));
    assert!(
        !drift
            .modules
            .iter()
            .any(|it| it.sha256 == profiled.sha256 && it.addresses.contains(&exercised))
    );
}

fn check_nightly(project: &Project) {
    let nightly = |options: &[&str]| {
        let json = succeed(project.on_workload(&["nightly", "--json"]).args(options));
        Nightly::from_json(&json).unwrap().workloads
    };
    assert_eq!(nightly(&[])[0].outcome, NightlyOutcome::Unchanged);
    assert_eq!(
        ["0/2", "1/2"].map(|shard| nightly(&["--shard", shard]).len()).iter().sum::<usize>(),
        1
    );
    project.workload(&format!("{JOB}[[exercise]]\nrun = ['id']"));
    assert_eq!(nightly(&["--dry-run"])[0].reasons, ["its exercises have changed"]);
    project.workload(JOB);
}

fn enroll(project: &Project) -> Command {
    project.on_workload(&["enroll", "vm", "job"])
}

fn statuses(project: &Project) -> Vec<GuestStatus> {
    let json = project.cfxctl(&["status", "--json"]).output().unwrap().stdout;
    FleetStatus::from_json(&json).unwrap().guests
}

fn healths(project: &Project) -> Vec<Health> {
    statuses(project).iter().map(|guest| guest.health).collect()
}

fn check_production(project: &Project) {
    let line = String::from_utf8(succeed(&mut enroll(project))).unwrap();
    assert!(line.starts_with("job: completed, release "), "{line}");
    assert!(line.contains(", saved registers protected [simulated"), "{line}");
    assert_eq!(healths(project), [Health::Completed]);
    assert_eq!(statuses(project)[0].registers, Some(RegisterProtection::Active));
    let logs = project.cfxctl(&["logs", "job", "--follow"]).output().unwrap();
    let digest = format!("{}  /run/key\n", sha256_hex(PRODUCTION_KEY.as_bytes()));
    assert_eq!((logs.stdout, logs.stderr), (digest.clone().into(), "done\n".into()));
    let lines = succeed(&mut project.cfxctl(&["logs", "job", "--json"]));
    let pieces = lines.split_inclusive(|byte| *byte == b'\n').map(LogPiece::from_json);
    assert_eq!(
        Vec::from_iter(pieces.map(Result::unwrap).map(|it| (it.stream, it.text))),
        [(LogStream::Stdout, digest), (LogStream::Stderr, "done\n".into())]
    );
    assert_fails(&mut enroll(project), 2, &["running already"]);
    let stopped = Stopped::from_json(&succeed(&mut project.cfxctl(&["stop", "job", "--json"])));
    assert!(stopped.is_ok_and(|it| it.guest == "job" && it.ended && it.simulated));
    assert_eq!((healths(project), project.processes()), (vec![], vec![]));
}

fn check_losses(project: &Project) {
    succeed(&mut enroll(project));
    let qemu = project.processes()[0].file_name().unwrap().to_str().unwrap().parse().unwrap();
    kill_process(Pid::from_raw(qemu).unwrap(), Signal::KILL).unwrap();
    eventually("the guest is down", || healths(project) == [Health::Down]);
    assert_fails(&mut project.cfxctl(&["status"]), 1, &["not healthy: job"]);

    let mut cfxctl = start_with_guest(project, &mut enroll(project));
    cfxctl.kill().unwrap();
    cfxctl.wait().unwrap();
    eventually("only the release remains", || {
        project.remains().len() == 1 && healths(project).is_empty()
    });
}

fn check_unpatched_kernel(project: &Project) {
    let mut build = project.cfxctl(&["kernel", "build", "--unpatched", "--out"]);
    succeed(build.arg(project.folder.join("stock")));
    project.workload(&format!("guest.kernel = 'stock/bzImage'{JOB}"));
    assert_fails(&mut enroll(project), 2, &["saved registers not protected", "kernel build"]);
    assert_eq!((healths(project), project.processes()), (vec![], vec![]));
}

fn check_refusals(project: &Project) {
    project.workload(&format!("env.NEW = 'value'{JOB}"));
    assert_fails(&mut enroll(project), 2, &["harden it again"]);
    project.workload(&JOB.replace("production = 'production.key'", ""));
    assert_fails(&mut enroll(project), 2, &["needs a `production` value"]);

    project.workload(JOB);
    let layout = Layout::new(&project.folder.join("workload.release/image"));
    let mut other = layout.image(&[], "amd64", json!({}));
    other["annotations"] = json!({ "org.opencontainers.image.ref.name": cfxctl::oci::TAG });
    layout.list(&[other]);
    assert_fails(&mut enroll(project), 2, &["not the one that was verified"]);
    let record = fs::read_to_string(project.folder.join("workload.release/release.json")).unwrap();
    project.write("workload.release/release.json", record.replace("protected", "leaks"));
    assert_fails(&mut enroll(project), 2, &["did not pass verification"]);
}

/// `verify` takes new exercises. This one sees that a launcher has another size than its program.
fn check_difference(project: &Project) {
    project.workload(&format!("{JOB}[[exercise]]\nclient = ['stat', '-c', '%s', '/opt/digest']"));
    let mut verify = project.cfxctl(&["verify", "--json"]);
    verify.arg(project.folder.join("workload.release"));
    let output = assert_fails(&mut verify, 1, &["does not behave like the original"]);
    let verification = Verification::from_json(&output.stdout).unwrap();
    assert_eq!(verification.verdict, Verdict::Differs);
    assert_eq!(
        verification.output.different,
        ["the output of exercise 1 (stat -c %s /opt/digest)"]
    );
}
