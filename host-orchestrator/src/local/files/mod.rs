//! The files that a command reads and writes, which each run must find as the first did.

pub mod named_files;
pub mod set_aside;
pub mod stale_sockets;
pub mod written_files;
