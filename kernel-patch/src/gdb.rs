//! A client of QEMU's gdb stub. Registers and steps are those of the first processor.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use crate::registers::Registers;

/// A write to this address reaches every processor as an interrupt.
const INTERRUPT_ADDRESS: u64 = 0xfeef_f000;
const ALLOW_INTERRUPTS: &str = "Qqemu.sstep=5";
const HOLD_INTERRUPTS: &str = "Qqemu.sstep=7";
const BREAK: u8 = 3;
const STEP_ATTEMPTS: usize = 100;

pub struct Gdb(BufReader<UnixStream>);

impl Gdb {
    pub(crate) fn new(stream: UnixStream) -> Result<Self> {
        let mut gdb = Self(BufReader::new(stream));
        // The stub reports that it has stopped the guest.
        gdb.receive()?;
        // It writes single registers only for a client that has asked for their description.
        gdb.request("qXfer:features:read:target.xml:0,100")?;
        gdb.command("Qqemu.PhyMemMode:1")?;
        Ok(gdb)
    }

    pub fn registers(&mut self) -> Result<Registers> {
        Registers::parse(&hex::decode(self.request("g")?)?)
    }

    pub fn set_register(&mut self, number: usize, value: u64) -> Result<()> {
        self.command(&format!("P{number:x}={}", hex::encode(value.to_le_bytes())))
    }

    /// Runs one instruction, which must not be a jump to itself. Pending interrupts wait.
    pub fn step(&mut self, from: &Registers) -> Result<Registers> {
        // QEMU ends a step early when it has something else to attend to. Taken for an
        // instruction, that would look like a silent store.
        for _ in 0..STEP_ATTEMPTS {
            let registers = self.resume("s")?;
            if registers != *from {
                return Ok(registers);
            }
        }
        bail!("the guest is stuck at {:#x}", from.rip)
    }

    /// Lets the processor take its most urgent pending interrupt.
    pub fn step_into_interrupt(&mut self) -> Result<Registers> {
        let from = self.registers()?;
        self.command(ALLOW_INTERRUPTS)?;
        let registers = self.step(&from)?;
        self.command(HOLD_INTERRUPTS)?;
        Ok(registers)
    }

    /// Runs to one of the addresses. Returns at once if the processor is already at one.
    pub fn run_to(&mut self, addresses: &[u64]) -> Result<Registers> {
        addresses.iter().try_for_each(|address| self.command(&format!("Z1,{address:x},1")))?;
        let registers = self.resume("c")?;
        addresses.iter().try_for_each(|address| self.command(&format!("z1,{address:x},1")))?;
        Ok(registers)
    }

    /// Runs for a while. Fails if the guest has powered off by then.
    pub fn run_for(&mut self, duration: Duration) -> Result<()> {
        self.send("c")?;
        thread::sleep(duration);
        self.0.get_mut().write_all(&[BREAK])?;
        let reply = self.receive()?;
        ensure!(reply.starts_with("T02"), "the guest stopped with {reply}");
        Ok(())
    }

    /// Makes an interrupt pending, as a device does.
    pub fn raise(&mut self, vector: u8) -> Result<()> {
        self.command(&format!("M{INTERRUPT_ADDRESS:x},4:{vector:02x}000000"))
    }

    /// The same for an NMI. QMP's `inject-nmi` would reach only Linux's first processor.
    pub fn raise_nmi(&mut self) -> Result<()> {
        self.command(&format!("M{INTERRUPT_ADDRESS:x},4:00040000"))
    }

    fn resume(&mut self, how: &str) -> Result<Registers> {
        let reply = self.request(how)?;
        ensure!(reply.starts_with("T05"), "the guest stopped with {reply}");
        self.registers()
    }

    fn command(&mut self, packet: &str) -> Result<()> {
        let reply = self.request(packet)?;
        ensure!(reply == "OK", "the gdb stub answered {packet} with {reply:?}");
        Ok(())
    }

    fn request(&mut self, packet: &str) -> Result<String> {
        self.send(packet)?;
        self.receive().with_context(|| format!("the gdb stub did not answer {packet}"))
    }

    /// The leading `+` acknowledges the previous reply.
    fn send(&mut self, packet: &str) -> Result<()> {
        let checksum = packet.bytes().fold(0, u8::wrapping_add);
        Ok(self.0.get_mut().write_all(format!("+${packet}#{checksum:02x}").as_bytes())?)
    }

    fn receive(&mut self) -> Result<String> {
        let mut reply = Vec::new();
        self.0.skip_until(b'$')?;
        self.0.read_until(b'#', &mut reply)?;
        self.0.read_exact(&mut [0; 2])?;
        reply.pop();
        Ok(String::from_utf8(reply)?)
    }
}
