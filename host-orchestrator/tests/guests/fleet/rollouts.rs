//! Two guests through good, bad and interrupted rollouts.

use std::fs;
use std::process::Command;

use cfx_formats::document::Document;
use cfx_formats::enrollment::Health;
use cfx_formats::rollout::{Action, Plan};
use rustix::process::{Pid, Signal, kill_process};

use super::service::{SERVER, Service, start_until, status};
use crate::project::assert_fails;

/// One test, because it takes two guests to have a rollout.
#[test]
fn rollouts_finish_or_go_back_whatever_happens() {
    let service = Service::new();
    service.release("1", SERVER);
    assert_fails(&mut service.0.on_workload(&["rollout"]), 2, &["has no guests"]);
    for name in ["a", "b"] {
        service.run(&["enroll", "vm", name]);
    }
    assert!(service.run(&["rollout"]).contains("0 to update, 2 up to date"));
    assert_fails(&mut service.0.on_workload(&["rollback"]), 2, &["no earlier release"]);

    check_full_disk(&service);
    check_interruptions(&service);
    check_bad_release(&service);
    check_offline_rollback(&service);
    check_lost_guest(&service);
    check_relaunch(&service);
    check_demands_stay(&service);
    check_at_once(&service);
    check_way_back_stays(&service);
}

#[track_caller]
fn assert_versions(service: &Service, version: &str) {
    let guests = status(&service.0, &[]);
    assert_eq!(
        Vec::from_iter(guests.iter().map(|it| it.health)),
        [Health::Healthy; 2],
        "{guests:?}"
    );
    assert_eq!(guests[0].release, guests[1].release);
    assert_eq!(["a", "b"].map(|name| service.ask(name, "cat /version")), [version; 2]);
}

fn kill_at(service: &Service, arguments: &[&str], step: &str) {
    let mut cfxctl = start_until(&mut service.0.on_workload(arguments), step);
    cfxctl.kill().unwrap();
    cfxctl.wait().unwrap();
}

fn plan(service: &Service) -> Vec<(String, Action, bool)> {
    let plan = Plan::from_json(service.run(&["rollout", "--plan", "--json"]).as_bytes()).unwrap();
    plan.steps.into_iter().map(|step| (step.guest, step.action, step.canary)).collect()
}

/// No file may grow, which is how a full disk looks to a writer.
fn check_full_disk(service: &Service) {
    service.release("2", SERVER);
    let limited = |command: Command| {
        let mut shell = Command::new("sh");
        shell.args(["-c", "trap '' XFSZ; ulimit -f 0; exec \"$@\"", "sh"]);
        shell.arg(command.get_program()).args(command.get_args());
        shell.envs(command.get_envs().map(|(name, value)| (name, value.unwrap())));
        shell
    };
    assert_fails(&mut limited(service.0.on_workload(&["rollout"])), 2, &["File too large"]);
    let output = limited(service.0.cfxctl(&["status"])).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("its health is not recorded"));
    assert_versions(service, "1");
}

fn check_interruptions(service: &Service) {
    assert_eq!(
        plan(service),
        [("a".into(), Action::Push, true), ("b".into(), Action::Push, false)]
    );
    let mut arguments = &["rollout"][..];
    for step in ["a: pushing", "a: starting", "b: pushing", "b: starting"] {
        let mut cfxctl = start_until(&mut service.0.on_workload(arguments), step);
        kill_process(Pid::from_child(&cfxctl), Signal::STOP).unwrap();
        assert_fails(&mut service.0.on_workload(&["rollback"]), 2, &["another cfxctl"]);
        cfxctl.kill().unwrap();
        cfxctl.wait().unwrap();
        arguments = &["rollout", "--resume"];
    }
    assert_fails(&mut service.0.on_workload(&["enroll", "vm", "c"]), 2, &["unfinished"]);
    service.run(arguments);
    assert_versions(service, "2");
    assert_fails(&mut service.0.on_workload(arguments), 2, &["no unfinished rollout"]);
}

/// The canary takes it, and the other guest does not.
fn check_bad_release(service: &Service) {
    service.ask("b", "echo > /untouched");
    service.release("3", "echo 'bad setting' >&2; exit 3");
    let causes = ["rolled back", "a: the workload ended with status 3"];
    let output = assert_fails(&mut service.0.on_workload(&["rollout"]), 1, &causes);
    assert!(String::from_utf8_lossy(&output.stderr).contains("bad setting"));
    assert_versions(service, "2");
    assert_eq!(service.ask("b", "cat /untouched"), "\n");
}

fn check_offline_rollback(service: &Service) {
    fs::remove_dir_all(service.0.folder.join("workload.release")).unwrap();
    service.0.write("workload.toml", "not even TOML");
    // The second try goes on in the same direction.
    kill_at(service, &["rollback"], "b: pushing");
    service.run(&["rollback"]);
    assert_versions(service, "1");
    service.configure("");
}

fn check_lost_guest(service: &Service) {
    service.release("4", SERVER);
    let ports = status(&service.0, &["--recorded", "b"]).remove(0).ports;
    let qemu = service.qemu("b");
    let cfxctl = start_until(&mut service.0.on_workload(&["rollout"]), "b: pushing");
    kill_process(qemu, Signal::KILL).unwrap();
    let output = cfxctl.wait_with_output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.code() == Some(1) && said.contains("back: b: the guest is down"),
        "{said}"
    );
    assert_versions(service, "1");
    assert_eq!(status(&service.0, &["--recorded", "b"])[0].ports, ports);
}

fn check_relaunch(service: &Service) {
    service.configure("guest.cpus = 2");
    assert!(plan(service).iter().all(|(_, action, _)| *action == Action::Relaunch));
    kill_at(service, &["rollout"], "a: relaunching");
    service.run(&["rollout"]);
    assert_versions(service, "4");
    assert_eq!(service.ask("b", "cat /sys/devices/system/cpu/online"), "0-1\n");
    assert_eq!(service.0.processes().len(), 2);
}

/// A host that cannot meet new demands must not get the secrets by making the rollout go back.
fn check_demands_stay(service: &Service) {
    service.crash("a");
    // Only Turin has this part, and the simulated chip is a Milan.
    service.configure("guest.cpus = 2\nattestation.min_tcb = 'fmc=1'");
    assert_fails(
        &mut service.0.on_workload(&["rollout"]),
        1,
        &["tcb-floor", "could not go back: a"],
    );
    assert_eq!(service.0.processes().len(), 1);
    service.configure("guest.cpus = 2");
    service.run(&["rollout"]);
    assert_versions(service, "4");
}

/// Both guests are out of service at once, and a bad release still leaves both as they were.
fn check_at_once(service: &Service) {
    service.configure("guest.cpus = 2\nrollout.at_once = 2\nrollout.canaries = 2");
    service.release("5", SERVER);
    let said = service.0.on_workload(&["rollout"]).output().unwrap().stderr;
    let said = String::from_utf8(said).unwrap();
    let first_healthy = said.find("health for 1 s: ").unwrap();
    assert!(
        ["a: pushing", "b: pushing"].iter().all(|it| said[..first_healthy].contains(it)),
        "{said}"
    );
    service.release("6", "exit 3");
    assert_fails(&mut service.0.on_workload(&["rollout"]), 1, &["was rolled back"]);
    assert_versions(service, "5");
}

/// A relaunched guest is left with the failed revision, which a second try must not take for its way back.
fn check_way_back_stays(service: &Service) {
    service.configure_with("guest.cpus = 2", |it| it.replace("production.key", "other.key"));
    service.0.write("other.key", "another key");
    service.crash("a");
    let [key, aside] = ["production.key", "aside"].map(|name| service.0.folder.join(name));
    fs::rename(&key, &aside).unwrap();
    assert_fails(&mut service.0.on_workload(&["rollout"]), 1, &["could not go back: a"]);
    assert_fails(&mut service.0.cfxctl(&["status"]), 1, &["see: cfxctl logs a"]);
    fs::rename(&aside, &key).unwrap();
    assert_fails(&mut service.0.on_workload(&["rollout"]), 1, &["was rolled back"]);
    assert_versions(service, "5");
}
