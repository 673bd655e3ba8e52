//! A client of QEMU's gdb stub, for a guest with one processor.

use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, ensure};

use crate::registers::Registers;

/// A write to this address reaches the first processor as an interrupt.
const INTERRUPT_ADDRESS: u64 = 0xfee0_0000;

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

    /// Runs one instruction. Pending interrupts wait.
    pub fn step(&mut self) -> Result<Registers> {
        self.resume("s")
    }

    /// Lets the processor take its most urgent pending interrupt.
    pub fn step_into_interrupt(&mut self) -> Result<Registers> {
        self.command("Qqemu.sstep=5")?;
        let (before, mut registers) = (self.registers()?.rip, self.step()?);
        // QEMU may spend steps on polling the interrupt controller.
        for _ in 0..100 {
            if registers.rip != before {
                break;
            }
            registers = self.step()?;
        }
        self.command("Qqemu.sstep=7")?;
        Ok(registers)
    }

    /// Runs to one of the addresses. Returns at once if the processor is already at one.
    pub fn run_to(&mut self, addresses: &[u64]) -> Result<Registers> {
        addresses.iter().try_for_each(|address| self.command(&format!("Z1,{address:x},1")))?;
        let registers = self.resume("c")?;
        addresses.iter().try_for_each(|address| self.command(&format!("z1,{address:x},1")))?;
        Ok(registers)
    }

    /// Makes an interrupt pending, as a device does.
    pub fn raise(&mut self, vector: u8) -> Result<()> {
        self.command(&format!("M{INTERRUPT_ADDRESS:x},4:{vector:02x}000000"))
    }

    /// The same for an NMI. A QMP client would be sent two events for every step.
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

    /// The leading `+` acknowledges the previous reply.
    fn request(&mut self, packet: &str) -> Result<String> {
        let checksum = packet.bytes().fold(0, u8::wrapping_add);
        self.0.get_mut().write_all(format!("+${packet}#{checksum:02x}").as_bytes())?;
        self.receive().with_context(|| format!("the gdb stub did not answer {packet}"))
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
