//! A guest that runs `guest/stepped.c`, stopped under the debugger.

use anyhow::{Context, Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options};
use cfx_kernel_patch::registers::RIP;
use cfx_kernel_patch::stepper::Stepper;
use cfx_kernel_patch::symbols::Symbols;

/// The vector of `sysvec_call_function_single`. It outranks the timer's, and with nothing to call,
/// its handler is short enough to step many times.
const INTERRUPT_VECTOR: u8 = 0xfb;

pub struct Holder {
    pub stepper: Stepper,
    pub kernel_symbols: Symbols,
    pub program_symbols: Symbols,
    machine: Machine,
}

impl Holder {
    /// Calls `test` with the program parked, on each kernel.
    pub fn on_both_kernels(mut test: impl FnMut(Kernel, &mut Self) -> Result<()>) -> Result<()> {
        let initramfs = Initramfs::new()?.compile("stepped", &["stepped.c", "stepped.S"])?;
        for kernel in [Kernel::Unpatched, Kernel::Patched] {
            let mut machine = Machine::boot(kernel, &initramfs, &Options::default())?;
            machine.wait_for("holder ready")?;
            let mut holder = Self {
                stepper: Stepper::new(machine.gdb()?, machine.ram()?)?,
                kernel_symbols: kernel.symbols()?,
                program_symbols: initramfs.symbols("stepped")?,
                machine,
            };
            holder.park()?;
            test(kernel, &mut holder)
                .with_context(|| format!("{kernel:?}:\n{}", holder.machine.transcript()))?;
            holder.machine.console()?;
        }
        Ok(())
    }

    /// Lets the program run until it waits for the next action.
    pub fn park(&mut self) -> Result<()> {
        self.stepper.run_to(&[self.program_symbols.address("parked")?])
    }

    pub fn start(&mut self, action: &str) -> Result<()> {
        self.stepper.set_register(RIP, self.program_symbols.address(action)?)
    }

    pub fn interrupt(&mut self) -> Result<()> {
        self.stepper.gdb.raise(INTERRUPT_VECTOR)?;
        self.enter("asm_sysvec_call_function_single")
    }

    pub fn nmi(&mut self) -> Result<()> {
        self.stepper.gdb.raise_nmi()?;
        self.enter("asm_exc_nmi")
    }

    fn enter(&mut self, handler: &str) -> Result<()> {
        self.stepper.take_interrupt()?;
        let (rip, symbols) = (self.stepper.registers.rip, &self.kernel_symbols);
        ensure!(rip == symbols.address(handler)?, "at {}, not {handler}", symbols.describe(rip));
        Ok(())
    }
}
