//! A workload that takes all its memory, and a QEMU that does not run.

use std::time::Duration;

use cfx_formats::enrollment::Health;
use rustix::process::{Pid, Signal, kill_process};

use super::service::{SERVER, Service, start_until};
use crate::project::assert_fails;
use crate::waiting::eventually;

#[test]
fn a_guest_outlives_its_workloads_greed_and_a_frozen_one_can_be_stopped() {
    let service = Service::new();
    service.release("1", &format!("echo started; {SERVER}"));
    service.run(&["enroll", "vm", "a"]);

    let said = service.ask("a", "dd if=/dev/zero of=/big bs=1M count=1000 2>&1");
    assert!(said.contains("No space left on device"), "{said}");
    let guest = service.status("a");
    assert_eq!((guest.health, guest.restarts), (Health::Healthy, 0));
    assert!(guest.detail.unwrap().contains("its files fill its memory"));

    // It keeps the last line, which has no end.
    service.ask("a", "tail -n 1 /dev/zero");
    eventually("the server is back", || {
        let guest = service.status("a");
        guest.health == Health::Healthy && guest.restarts == 1
    });
    assert!(service.status("a").detail.unwrap().contains("ran out of memory"));
    assert_eq!(service.ask("a", "test -e /big || echo gone"), "gone\n");
    assert_eq!(service.command(&["logs", "a"]), "started\nstarted\n");
    service.run(&["rollout", "--force"]);

    kill_process(service.qemu("a"), Signal::STOP).unwrap();
    // The first few fill the queue of QEMU's socket.
    for _ in 0..4 {
        let mut stop = start_until(&mut service.0.cfxctl(&["stop", "a"]), "Stopping");
        std::thread::sleep(Duration::from_millis(200));
        kill_process(Pid::from_child(&stop), Signal::TERM).unwrap();
        eventually("cfxctl heeds the signal", || stop.try_wait().unwrap().is_some());
    }
    assert_fails(&mut service.0.cfxctl(&["status"]), 1, &["not healthy: a"]);
    assert!(service.command(&["stop", "a"]).starts_with("a: stopped"));
    assert!(service.0.processes().is_empty());
}
