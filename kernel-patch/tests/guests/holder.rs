//! A guest that runs `guest/stepped.c`, stopped under the debugger.

use anyhow::{Context, Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options};
use cfx_kernel_patch::ram::PAGE;
use cfx_kernel_patch::registers::RIP;
use cfx_kernel_patch::stepper::Stepper;
use cfx_kernel_patch::symbols::Symbols;

/// The vector of `sysvec_call_function_single`. It outranks the timer's, and with nothing to call,
/// its handler is short enough to step many times.
const INTERRUPT_VECTOR: u8 = 0xfb;

const NMI_VECTOR: u64 = 2;
const VC_VECTOR: u64 = 29;
/// The exit code of an intercepted #DB: the one #VC that the kernel handles without asking the host.
const VC_FOR_DEBUG: u64 = 0x41;

pub struct Holder {
    pub stepper: Stepper,
    pub kernel_symbols: Symbols,
    pub program_symbols: Symbols,
    pub machine: Machine,
}

impl Holder {
    /// Returns with the program parked.
    pub fn boot(kernel: Kernel, options: &Options) -> Result<Self> {
        let initramfs = Initramfs::new()?.compile("stepped", &["stepped.c", "stepped.S"])?;
        let mut machine = Machine::boot(kernel, &initramfs, options)?;
        machine.wait_for("holder ready")?;
        let mut holder = Self {
            stepper: Stepper::new(machine.gdb()?, machine.ram()?)?,
            kernel_symbols: kernel.symbols()?,
            program_symbols: initramfs.symbols("stepped")?,
            machine,
        };
        holder.park()?;
        holder.map_vc_stacks()?;
        Ok(holder)
    }

    pub fn on_both_kernels(mut test: impl FnMut(Kernel, &mut Self) -> Result<()>) -> Result<()> {
        for kernel in [Kernel::Unpatched, Kernel::Patched] {
            let mut holder = Self::boot(kernel, &Options::default())?;
            test(kernel, &mut holder)
                .with_context(|| format!("{kernel:?}:\n{}", holder.machine.transcript()))?;
            holder.machine.console()?;
        }
        Ok(())
    }

    /// The kernel has room for them, and maps it only in an encrypted guest. They are the last two of
    /// six exception stacks, each of two pages, and mapped after a guard page.
    fn map_vc_stacks(&mut self) -> Result<()> {
        let (stepper, symbols) = (&mut self.stepper, &self.kernel_symbols);
        let per_cpu = stepper.word(symbols.address("__per_cpu_offset")?);
        let storage = per_cpu + symbols.address("exception_stacks")?;
        let area = stepper.word(per_cpu + symbols.address("cea_exception_stacks")?);
        for (stack, page) in [(4, 0), (4, 1), (5, 0), (5, 1)] {
            let frame = stepper.physical(storage + (2 * stack + page) * PAGE)?;
            let address = area + (3 * stack + 1 + page) * PAGE;
            stepper.ram.map_page(&stepper.registers, address, frame, area + PAGE);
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

    /// The emulator raises no #VC. An NMI through that exception's gate arrives on the same stack, at any
    /// instruction, and lacks only the error code.
    pub fn vc(&mut self) -> Result<()> {
        let table = self.stepper.physical(self.kernel_symbols.address("idt_table")?)?;
        let gate = |vector| [table + 16 * vector, table + 16 * vector + 8];
        let [own, borrowed] =
            [NMI_VECTOR, VC_VECTOR].map(|vector| gate(vector).map(|at| self.stepper.ram.word(at)));
        let install = |holder: &mut Self, words: [u64; 2]| {
            for (at, word) in gate(NMI_VECTOR).into_iter().zip(words) {
                holder.stepper.ram.set_word(at, word);
            }
        };
        install(self, borrowed);
        self.stepper.gdb.raise_nmi()?;
        self.enter("asm_exc_vmm_communication")?;
        install(self, own);
        self.stepper.push_error_code(VC_FOR_DEBUG)
    }

    fn enter(&mut self, handler: &str) -> Result<()> {
        self.stepper.take_interrupt()?;
        let (rip, symbols) = (self.stepper.registers.rip, &self.kernel_symbols);
        ensure!(rip == symbols.address(handler)?, "at {}, not {handler}", symbols.describe(rip));
        Ok(())
    }
}
