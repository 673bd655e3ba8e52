//! QEMU's machine protocol, as far as injecting NMIs needs it.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

pub struct Qmp(BufReader<UnixStream>);

impl Qmp {
    pub(crate) fn new(stream: UnixStream) -> Result<Self> {
        let mut qmp = Self(BufReader::new(stream));
        qmp.execute("qmp_capabilities")?;
        Ok(qmp)
    }

    /// Raises an NMI on every processor.
    pub fn inject_nmi(&mut self) -> Result<()> {
        self.execute("inject-nmi")
    }

    fn execute(&mut self, command: &str) -> Result<()> {
        self.0.get_mut().write_all(json!({ "execute": command }).to_string().as_bytes())?;
        loop {
            let mut line = String::new();
            ensure!(self.0.read_line(&mut line)? > 0, "QEMU ended during {command}");
            let reply: Value = serde_json::from_str(&line)?;
            ensure!(reply.get("error").is_none(), "QEMU refused {command}: {reply}");
            if reply.get("return").is_some() {
                return Ok(());
            }
        }
    }
}
