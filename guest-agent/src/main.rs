//! PID 1 of a cfx guest. It runs one container with crun, as `cfxctl` directs over virtio-serial.

mod boot;
mod capture;
mod container;
mod context;
mod files;
mod inside;
mod memory;
mod network;
mod port;
mod process;
mod production;
mod reports;
mod seccomp;
mod self_check;
mod spec;
mod staging;
mod tool;

use std::convert::Infallible;
use std::process::ExitCode;
use std::{env, fs, io};

use cfx_formats::doctor::SelfCheck;
use cfx_formats::production::BOOT_OPTION;

use crate::context::Context;

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let outcome = match arguments.next() {
        Some(role) if role == inside::HOLD => inside::hold(),
        Some(role) if role == inside::EXEC => inside::exec(arguments),
        _ if std::process::id() == 1 => serve(),
        _ => Err(io::Error::other("this program only runs as PID 1 of a cfx guest")),
    };
    // The end of PID 1 panics the kernel, which ends QEMU with this line on the console.
    let Err(error) = outcome;
    eprintln!("cfx-guest-agent: {error}");
    ExitCode::from(127)
}

fn serve() -> io::Result<Infallible> {
    boot::prepare()?;
    let command_line = fs::read_to_string("/proc/cmdline")?;
    let has = |option| command_line.split_whitespace().any(|word| word == option);
    if has(SelfCheck::BOOT_OPTION) {
        self_check::run();
    }
    let port = port::open().cannot("open the virtio-serial port")?;
    println!("cfx-guest-agent: ready");
    if has(BOOT_OPTION) { production::serve(&port) } else { staging::serve(&port) }
}
