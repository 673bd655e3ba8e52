//! The disk of the state and of the guests fills up in the middle of a rollout.

use std::fs::{self, File};
use std::io;
use std::process::Command;

use cfx_formats::enrollment::Health;
use rustix::process::{Pid, Signal, kill_process};

use super::service::{SERVER, Service, is_unshared, start_until, status};
use crate::image_builder::succeed;

#[test]
#[ignore = "needs user namespaces"]
fn soak_a_rollout_goes_on_once_there_is_room_again() {
    if !is_unshared(&["--map-root-user", "--mount"]) {
        return;
    }
    let service = Service::new();
    let state = service.0.folder.join("state");
    fs::create_dir(&state).unwrap();
    succeed(Command::new("mount").args(["-t", "tmpfs", "-o", "size=200m", "state"]).arg(&state));
    service.release("first", SERVER);
    service.run(&["enroll", "vm", "a"]);

    for step in ["Signing the release", "a: pushing", "a: starting"] {
        service.release(step, SERVER);
        let cfxctl = start_until(&mut service.0.on_workload(&["rollout"]), step);
        kill_process(Pid::from_child(&cfxctl), Signal::STOP).unwrap();
        let filler = state.join("filler");
        io::copy(&mut io::repeat(1), &mut File::create(&filler).unwrap()).unwrap_err();
        kill_process(Pid::from_child(&cfxctl), Signal::CONT).unwrap();
        let output = cfxctl.wait_with_output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        println!("{step}: {said}");
        assert_eq!(output.status.code(), Some(2));
        assert!(said.contains("No space left") || said.contains("disk is full"));
        assert_eq!(status(&service.0, &[])[0].health, Health::Healthy);

        fs::remove_file(filler).unwrap();
        service.run(&["rollout"]);
        assert_eq!(service.ask("a", "cat /version"), step);
    }
    succeed(&mut service.0.cfxctl(&["stop", "a"]));
    succeed(Command::new("umount").arg("--lazy").arg(&state));
}
