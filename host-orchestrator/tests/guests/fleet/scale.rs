//! How long the commands that read every guest's record take.

use std::time::Instant;

use cfxctl::fleet::state::{GuestRecord, State};

use super::service::{SERVER, Service};
use crate::image_builder::succeed;

const GUESTS: usize = 10_000;

#[test]
#[ignore = "a measurement"]
fn soak_status_and_a_plan_for_ten_thousand_recorded_guests() {
    let service = Service::new();
    service.release("1", SERVER);
    service.run(&["enroll", "vm", "a"]);
    let state = State::open(&service.0.folder.join("state")).unwrap();
    let guest = state.guest("a").unwrap();
    let copy =
        |index| state.record_guest(&GuestRecord { name: format!("copy-{index}"), ..guest.clone() });
    state.atomically(|| (1..GUESTS).try_for_each(copy)).unwrap();

    service.release("2", SERVER);
    let (status, plan) = (["status", "--recorded"], ["rollout", "--plan"]);
    for (name, mut command) in
        [(status, service.0.cfxctl(&status)), (plan, service.0.on_workload(&plan))]
    {
        let start = Instant::now();
        let printed = String::from_utf8(succeed(&mut command)).unwrap();
        println!("{}: {:.2} s", name.join(" "), start.elapsed().as_secs_f64());
        assert_eq!(printed.lines().filter(|line| line.contains("[simulated")).count(), GUESTS);
    }
}
