//! From the kernel's `execve` to the first translated instruction.

pub mod debugger;
mod headers;
mod load;
mod stack;

use core::arch::{asm, global_asm};
use core::fmt;
use core::sync::atomic::Ordering;

use cfx_abi::cpuid::Features;
use cfx_abi::layout::{GS_BASE, PAGE};
use cfx_abi::manifest::Kind;
use cfx_abi::marker::GS_BASE_EMULATED;
use linux_raw_sys::general::ARCH_SET_FS;

use crate::limits::Shortage;
use crate::linux::{Plain, Result};
use crate::manifest::Manifest;
use crate::memory::{shadow, writable};
use crate::message::{Shown, stop_unless_explained};
use crate::process::{self, PROCESS, Settings};
use crate::thread::{FIRST_AREA, Register, Thread};
use crate::{gate, modules, signals, sources};
use stack::KernelStack;

const ARCH_SET_GS: u32 = 0x1001;

// Relocates the launcher before any compiled code can read a pointer. All its relocations are relative.
global_asm!(
    ".globl _start",
    "_start:",
    "    lea r8, [rip + __ehdr_start]",
    "    lea rsi, [rip + _DYNAMIC]",
    "    xor ecx, ecx",
    "2:  mov rax, [rsi]",
    "    cmp rax, {DT_RELA}",
    "    cmove rdi, [rsi + 8]",
    "    cmp rax, {DT_RELASZ}",
    "    cmove rcx, [rsi + 8]",
    "    add rsi, 16",
    "    test rax, rax",
    "    jnz 2b",
    "    add rdi, r8",
    "3:  sub rcx, 24",
    "    jb 4f",
    "    mov rdx, [rdi + rcx]",
    "    mov rax, [rdi + rcx + 16]",
    "    add rax, r8",
    "    mov [r8 + rdx], rax",
    "    jmp 3b",
    "4:  mov rdi, rsp",
    "    call {start}",
    DT_RELA = const linux_raw_sys::elf::DT_RELA,
    DT_RELASZ = const linux_raw_sys::elf::DT_RELASZ,
    start = sym start,
);

/// # Safety
/// `stack` must be the stack pointer that the kernel started the process with.
unsafe extern "C" fn start(stack: *const u64) -> ! {
    // SAFETY: the caller vouches for it.
    let kernel_stack = unsafe { KernelStack::parse(stack) };
    let manifest = Manifest::of_this_launcher(kernel_stack.started_as()).unwrap_or_else(|error| {
        stop!("cannot read the launcher {}: {error}", Shown(kernel_stack.started_as()))
    });
    check_processor(&manifest.features());
    crate::turns::keys::note_surroundings();
    let (thread, is_emulated) = set_up_address_space().unwrap_or_else(|error| {
        Shortage::stop_if_any();
        stop!("cannot reserve 4 TiB of address space for masks: {error}")
    });

    let load = |mark| {
        let module = manifest.module_marked(mark)?;
        let path = manifest.path(module, Kind::Module)?;
        let image = load::load(path.as_c_str(), module);
        Some(image.unwrap_or_else(|error| {
            stop_unless_explained(format_args!("cannot load {}: {error}", Shown(path.as_c_str())))
        }))
    };
    let program = load(Kind::IsProgram).unwrap_or_else(|| stop!("the launcher names no program"));
    let interpreter = load(Kind::IsInterpreter);
    if let Some(log) = manifest.path(program.code.module, Kind::DriftLog) {
        crate::drift::open_log(log.as_c_str());
    }
    sources::start(
        manifest.sources(),
        |position| kernel_stack.argument(position),
        kernel_stack.environment(),
    );
    let (stack_pointer, title) = stack::build(&kernel_stack, &program, interpreter.as_ref())
        .unwrap_or_else(|error| {
            stop_unless_explained(format_args!("cannot map the program's stack: {error}"))
        });
    let settings = Settings {
        features: manifest.features(),
        manifest,
        loader: interpreter.as_ref().map_or(0..0, |loader| loader.code.translated()),
        vdso: kernel_stack.vdso(),
        title,
        is_emulated,
    };
    // SAFETY: nothing has read the settings yet.
    unsafe { process::fix_settings(settings) };
    debugger::start();

    thread.set_register(Register::Rsp, stack_pointer);
    thread.continuation = modules::translation_of(interpreter.as_ref().unwrap_or(&program).entry);
    signals::take_over(thread);
    gate::leave(thread)
}

/// Without a profiled feature, libraries would pick code that was not profiled and so is slow.
fn check_processor(profiled: &Features) {
    let here = Features::of_this_processor();
    if !here.has_avx2_and_bmi2() {
        stop!("this processor lacks AVX2 or BMI2, which hardened programs need");
    }
    if profiled.beyond(&here).next().is_some() {
        let names = fmt::from_fn(|formatter| {
            profiled.beyond(&here).try_for_each(|name| write!(formatter, "{name}, "))
        });
        stop!("this processor lacks {names}which the profile saw; harden again on one like it");
    }
}

/// Returns the first thread, and whether the verifier is watching.
fn set_up_address_space() -> Result<(&'static mut Thread, bool)> {
    shadow::reserve()?;
    writable::reserve()?;
    // The verifier takes randomness for a secret unless it lands in a thread block, and there is none
    // before this choice. The kernel's own placement of the launcher is random enough for it.
    FIRST_AREA.store((start as *const () as u64 / PAGE) as usize, Ordering::Relaxed);
    let thread = Thread::allocate()?;
    PROCESS.lock().memory.randomize(thread.pages.block.generators.aes);
    // Addresses are no secret from the host, so they must say nothing about masks.
    thread.reseed();

    gate::prepare();
    let block = &mut thread.pages.block;
    block.gate = gate::gate_entry as *const () as u64;
    block.avx512_gate = gate::avx512_gate_entry as *const () as u64;
    block.alone = u64::MAX;
    block.mxcsr_mask = mxcsr_mask();
    // SAFETY: nothing in the runtime relies on the segment bases so far.
    let answer = unsafe {
        syscall!(__NR_arch_prctl, ARCH_SET_FS, thread.address)?;
        syscall!(__NR_arch_prctl, ARCH_SET_GS, GS_BASE)?
    };
    Ok((thread, answer == GS_BASE_EMULATED))
}

fn mxcsr_mask() -> u64 {
    #[repr(align(16))]
    struct Area([u32; 128]);
    let mut area = Area(Plain::zeroed());
    // SAFETY: the area has the size and alignment that `fxsave` needs.
    unsafe { asm!("fxsave64 [{}]", in(reg) &raw mut area, options(nostack, preserves_flags)) };
    area.0[cfx_abi::xsave::MXCSR_MASK / 4].into()
}
