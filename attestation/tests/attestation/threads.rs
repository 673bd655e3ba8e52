//! The first checks of a process, on several threads at once.

use std::process::Command;
use std::time::Duration;
use std::{env, thread};

use cfx_attestation::authority::Authority;
use cfx_attestation::product::Product;

const FRESH: &str = "CFX_TEST_FRESH_PROCESS";

/// Only a new process has an OpenSSL that was never used. Unprepared, about one in four of them fails.
#[test]
fn threads_that_meet_at_the_first_certificate_all_read_its_key() {
    if env::var_os(FRESH).is_some() {
        let check = |index: u64| {
            thread::sleep(Duration::from_micros(250 * index));
            let authority = Authority::amd(Product::Milan).unwrap();
            assert!(authority.root().issued(authority.root()));
        };
        return thread::scope(|scope| (0..8).for_each(|it| drop(scope.spawn(move || check(it)))));
    }
    let mut fresh = Command::new(env::current_exe().unwrap());
    fresh.args(["--exact", thread::current().name().unwrap()]).env(FRESH, "1");
    for _ in 0..40 {
        let said = String::from_utf8(fresh.output().unwrap().stdout).unwrap();
        assert!(said.contains("ok. 1 passed"), "{said}");
    }
}
