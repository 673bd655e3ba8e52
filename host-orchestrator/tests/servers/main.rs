//! Debian's servers, hardened from a short profile and driven far beyond it, and the commands that do so.

#![cfg(test)]

mod caddy;
mod core_dump;
mod go;
mod haproxy;
#[expect(dead_code, reason = "the tests of local/ use the rest")]
#[path = "../support/harness.rs"]
mod harness;
mod https;
mod init;
mod lighttpd;
mod malformed;
mod minisign;
mod nginx;
mod server_mode;
mod site;
mod spread;
mod ssh_agent;
mod stock;
mod threaded;
#[path = "../support/waiting.rs"]
mod waiting;
