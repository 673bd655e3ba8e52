//! However `cfxctl` ends, no QEMU and no half-written output stay behind.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};

use crate::deadline::Deadline;
use crate::project::{Project, stuck_kernel};
use crate::waiting::eventually;

/// Starts `command` as a shell would, and returns once its guest has written to the console.
pub fn start_with_guest(project: &Project, command: &mut Command) -> Child {
    let cfxctl = command.process_group(0).stderr(Stdio::piped()).spawn().unwrap();
    let has_spoken = |qemu: &std::path::PathBuf| {
        fs::read(qemu.join("cwd/console.log")).is_ok_and(|console| !console.is_empty())
    };
    eventually("a guest starts", || project.processes().iter().any(has_spoken));
    cfxctl
}

fn start_hardening() -> (Project, Child) {
    let project = Project::plain();
    project
        .write("kernel", stuck_kernel("booting"))
        .workload("command = ['id']\nguest.kernel = 'kernel'");
    let cfxctl = start_with_guest(&project, &mut project.on_workload(&["harden"]));
    assert!(project.remains().len() >= 3, "a draft, a temporary folder and QEMU should be seen");
    (project, cfxctl)
}

#[test]
fn ctrl_c_leaves_nothing_by_the_time_cfxctl_ends() {
    let (project, cfxctl) = start_hardening();
    kill_process_group(Pid::from_child(&cfxctl), Signal::INT).unwrap();
    let output = cfxctl.wait_with_output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(output.stderr.ends_with(b"cfxctl: interrupted\n"));
    assert_eq!(project.remains(), [] as [std::path::PathBuf; 0]);
}

#[test]
fn a_killed_cfxctl_is_cleaned_up_after() {
    let (project, mut cfxctl) = start_hardening();
    kill_process_group(Pid::from_child(&cfxctl), Signal::KILL).unwrap();
    cfxctl.wait().unwrap();
    eventually("nothing remains", || project.remains().is_empty());
}

#[test]
#[should_panic(expected = "panicking")]
fn a_test_that_waits_past_its_deadline_is_woken_and_fails() {
    let folder = tempfile::tempdir().unwrap();
    let mut sleeper = Command::new("sleep").arg("60").current_dir(&folder).spawn().unwrap();
    let _deadline = Deadline::within(Duration::ZERO, folder.path());
    assert_eq!(sleeper.wait().unwrap().code(), None);
}
