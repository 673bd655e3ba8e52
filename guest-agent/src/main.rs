//! PID 1 of a cfx guest. It runs one container with crun, as `cfxctl` directs over virtio-serial.

mod boot;
mod capture;
mod container;
mod context;
mod files;
mod inside;
mod network;
mod process;
mod server;
mod spec;

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    let mut arguments = env::args_os().skip(1);
    let outcome = match arguments.next() {
        Some(role) if role == inside::HOLD => inside::hold(),
        Some(role) if role == inside::EXEC => inside::exec(arguments),
        _ if std::process::id() == 1 => boot::prepare().and_then(|()| server::serve()),
        _ => Err(std::io::Error::other("this program only runs as PID 1 of a cfx guest")),
    };
    // The end of PID 1 panics the kernel, which ends QEMU with this line on the console.
    let Err(error) = outcome;
    eprintln!("cfx-guest-agent: {error}");
    ExitCode::from(127)
}
