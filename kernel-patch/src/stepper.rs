//! Steps a guest one instruction at a time, and records memory after each.
//!
//! Comparing all of RAM at each step would take hours. The instruction is decoded to learn which
//! pages it may write, and [`Stepper::sweep`] finds whatever that missed.

use std::collections::HashMap;

use anyhow::{Context, Result};
use iced_x86::{Decoder, DecoderOptions, InstructionInfoFactory, MemorySize, OpAccess};

use crate::gdb::Gdb;
use crate::ram::{BLOCK, Ram};
use crate::registers::{RSP, Registers};
use crate::trace::{Sighting, Site, Trace};

/// The xsave area up to the end of the AVX state.
const XSAVE_BYTES: u64 = 832;
/// The most that the processor pushes for an interrupt or exception.
const FRAME_BYTES: u64 = 48;

pub struct Stepper {
    pub gdb: Gdb,
    pub ram: Ram,
    pub registers: Registers,
    pub trace: Trace,
    pub steps: usize,
    executions: HashMap<u64, u32>,
    decoding: InstructionInfoFactory,
}

impl Stepper {
    pub fn new(mut gdb: Gdb, ram: Ram) -> Result<Self> {
        Ok(Self {
            registers: gdb.registers()?,
            gdb,
            ram,
            trace: Trace::default(),
            steps: 0,
            executions: HashMap::new(),
            decoding: InstructionInfoFactory::new(),
        })
    }

    pub fn begin_round(&mut self, bit: bool) {
        self.trace.begin(bit);
        self.executions.clear();
    }

    pub fn set_register(&mut self, number: usize, value: u64) -> Result<()> {
        self.gdb.set_register(number, value)?;
        self.registers = self.gdb.registers()?;
        Ok(())
    }

    pub fn step(&mut self) -> Result<()> {
        let rip = self.registers.rip;
        let executions = self.executions.entry(rip).or_default();
        let site = Some(Site { rip, nth: *executions });
        *executions += 1;
        self.steps += 1;

        let targets = self.targets();
        // Earlier changes to these pages are not this instruction's.
        let earlier = self.ram.changes(targets.iter().copied());
        self.trace.record_changes(None, &earlier);
        self.registers = self.gdb.step(&self.registers)?;
        let changes = self.ram.changes(targets.iter().copied());
        self.trace.record_changes(site, &changes);
        for address in targets {
            if !changes.iter().any(|change| change.0 == address) {
                let content = self.ram.known(address);
                self.trace.record(Sighting { address, content, changed: false, site });
            }
        }
        self.record_pushed_frame();
        Ok(())
    }

    /// Lets the processor take a pending interrupt.
    pub fn take_interrupt(&mut self) -> Result<()> {
        self.registers = self.gdb.step_into_interrupt()?;
        self.record_pushed_frame();
        Ok(())
    }

    /// Completes the frame of an interrupt to that of an exception.
    pub fn push_error_code(&mut self, code: u64) -> Result<()> {
        self.set_register(RSP, self.registers.rsp() - 8)?;
        self.ram.set_word(self.physical(self.registers.rsp())?, code);
        self.record_pushed_frame();
        Ok(())
    }

    /// Runs at full speed to one of the addresses, and looks at memory only there.
    pub fn run_to(&mut self, addresses: &[u64]) -> Result<()> {
        self.registers = self.gdb.run_to(addresses)?;
        let changes = self.ram.busy_changes();
        self.trace.record_changes(None, &changes);
        Ok(())
    }

    /// Compares all of RAM, and returns the changes that had gone unseen.
    pub fn sweep(&mut self) -> Vec<(u64, u128)> {
        let changes = self.ram.all_changes();
        self.trace.record_changes(None, &changes);
        changes
    }

    pub fn physical(&self, address: u64) -> Result<u64> {
        self.ram
            .translate(&self.registers, address)
            .with_context(|| format!("{address:#x} is unmapped"))
    }

    pub fn read<const N: usize>(&self, address: u64) -> [u8; N] {
        let byte =
            |at| self.ram.translate(&self.registers, at).map_or(0, |at| self.ram.read::<1>(at)[0]);
        std::array::from_fn(|offset| byte(address + offset as u64))
    }

    pub fn word(&self, address: u64) -> u64 {
        u64::from_le_bytes(self.read(address))
    }

    /// No instruction names the stores with which the processor delivers an event.
    fn record_pushed_frame(&mut self) {
        let ends = [self.registers.rsp(), self.registers.rsp().wrapping_add(FRAME_BYTES - 1)];
        let ends = ends.map(|address| self.ram.translate(&self.registers, address));
        let changes = self.ram.changes(ends.into_iter().flatten());
        self.trace.record_changes(None, &changes);
    }

    /// The physical blocks that the next instruction may write.
    fn targets(&mut self) -> Vec<u64> {
        let (rip, mut blocks) = (self.registers.rip, Vec::new());
        let code: [u8; 15] = self.read(rip);
        let instruction = Decoder::with_ip(64, &code, rip, DecoderOptions::NONE).decode();
        for operand in self.decoding.info(&instruction).used_memory() {
            if matches!(
                operand.access(),
                OpAccess::Read | OpAccess::CondRead | OpAccess::NoMemAccess
            ) {
                continue;
            }
            let size = match operand.memory_size() {
                MemorySize::Xsave | MemorySize::Xsave64 => XSAVE_BYTES,
                // A repeated string instruction moves one element per step.
                MemorySize::Unknown => instruction.memory_size().size() as u64,
                size => size.size() as u64,
            };
            let part = |register, _, _| self.registers.address_part(register);
            let Some(start) = operand.virtual_address(0, part) else { continue };
            let addresses =
                (start & !(BLOCK - 1)..start.saturating_add(size)).step_by(BLOCK as usize);
            blocks.extend(addresses.filter_map(|at| self.ram.translate(&self.registers, at)));
        }
        blocks
    }
}
