//! QMP, QEMU's monitor: one JSON object on each line. Three commands do not warrant compiling a crate
//! with the whole schema.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::guest::persist;
use crate::system::interrupt::POLL_INTERVAL;

pub struct Monitor {
    socket: BufReader<UnixStream>,
    patience: Duration,
}

impl Monitor {
    pub fn over(socket: UnixStream, patience: Duration) -> io::Result<Self> {
        socket.set_read_timeout(Some(POLL_INTERVAL))?;
        let mut monitor = Self { socket: BufReader::new(socket), patience };
        // The greeting.
        monitor.receive()?;
        monitor.execute("qmp_capabilities", json!({}))?;
        Ok(monitor)
    }

    /// For what only the human monitor tells.
    pub fn ask_as_human(&mut self, command: &str) -> io::Result<String> {
        let answer = self.execute("human-monitor-command", json!({ "command-line": command }))?;
        Ok(serde_json::from_value(answer)?)
    }

    pub fn resume(&mut self) -> io::Result<()> {
        self.execute("cont", json!({})).map(drop)
    }

    fn execute(&mut self, command: &str, arguments: Value) -> io::Result<Value> {
        let request = json!({ "execute": command, "arguments": arguments });
        self.socket.get_mut().write_all(format!("{request}\n").as_bytes())?;
        // Anything but an answer is an event.
        loop {
            let message = self.receive()?;
            if let Some(answer) = message.get("return") {
                return Ok(answer.clone());
            } else if let Some(error) = message.pointer("/error/desc") {
                return Err(io::Error::other(format!("{command} failed: {error}")));
            }
        }
    }

    fn receive(&mut self) -> io::Result<Value> {
        let mut line = Vec::new();
        persist(self.patience, || self.socket.read_until(b'\n', &mut line))?;
        Ok(serde_json::from_slice(&line)?)
    }
}
