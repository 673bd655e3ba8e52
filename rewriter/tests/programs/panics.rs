// build: rustc -O --edition=2021
// build: rustc --edition=2021 -Ctarget-feature=+crt-static
// Panics unwind through destructors, and the handler that std installs reports a stack overflow.

use std::process::Command;
use std::{env, hint, panic};

struct Noisy(usize);

impl Drop for Noisy {
    fn drop(&mut self) {
        println!("unwound {}", self.0);
    }
}

fn descend(depth: usize, values: &[u8]) -> u8 {
    let _noisy = Noisy(depth);
    if depth == 0 { values[hint::black_box(9)] } else { descend(depth - 1, values) + 1 }
}

fn overflow(depth: u64) -> u64 {
    if hint::black_box(false) { 0 } else { hint::black_box([overflow(depth + 1); 64])[3] }
}

fn main() {
    if env::args().len() > 1 {
        overflow(0);
    }
    panic::set_hook(Box::new(|panic| println!("panicked at line {:?}", panic.location().map(|at| at.line()))));
    let caught = panic::catch_unwind(|| descend(3, &[1, 2]));
    println!("{:?}", caught.map_err(|payload| payload.downcast::<String>().ok()));

    let child = Command::new("/proc/self/exe").arg("overflow").output().unwrap();
    println!("{}", String::from_utf8_lossy(&child.stderr).contains("has overflowed its stack"));
    panic::resume_unwind(Box::new(()));
}
