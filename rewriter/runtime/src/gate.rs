//! The way from translated code into the runtime and back.
//!
//! The gate saves every register under a fresh mask and clears it, so compiled code in the runtime
//! cannot spill a secret that it was never meant to see.

use core::arch::{asm, global_asm};
use core::mem::offset_of;
use core::sync::atomic::{AtomicBool, Ordering};

use cfx_abi::marker;
use cfx_abi::thread::Service;

use crate::memory::lock_alone;
use crate::process::{PROCESS, settings};
use crate::thread::{Register, Thread};
use crate::{drift, syscalls};

static IS_AMD: AtomicBool = AtomicBool::new(false);

/// Must come before the gate is used.
pub fn prepare() {
    let is_amd = core::arch::x86_64::__cpuid(0).ebx == u32::from_le_bytes(*b"Auth");
    IS_AMD.store(is_amd, Ordering::Relaxed);
}

unsafe extern "C" {
    /// Translated code jumps here, having filled in the staging page's `service` and `resume`.
    pub fn gate_entry();
    /// The same for code that keeps whole `zmm` registers.
    pub fn avx512_gate_entry();
    /// Restores the program's registers and jumps to the thread's `exit_jump`.
    fn gate_exit() -> !;
    /// Faults with the program's registers in place, so that a deferred signal can be delivered.
    pub fn gate_trap();
}

global_asm!(
    ".macro for_register_pairs action",
    r"\action rax, rcx, 0; \action rdx, rbx, 16; \action rsp, rbp, 32; \action rsi, rdi, 48",
    r"\action r8, r9, 64; \action r10, r11, 80; \action r12, r13, 96; \action r14, r15, 112",
    ".endm",
    ".macro save_pair even, odd, offset",
    r"vmovq xmm1, \even; vpinsrq xmm1, xmm1, \odd, 1; vpxor xmm1, xmm1, fs:[{unused_mask}]",
    r"vmovdqa fs:[{general} + \offset], xmm1",
    ".endm",
    ".macro restore_pair even, odd, offset",
    r"vpxor xmm1, xmm0, fs:[{general} + \offset]; vmovq \even, xmm1; vpextrq \odd, xmm1, 1",
    ".endm",
    ".macro restore_and_leave width, move=vmovdqa, xor=vpxor",
    "mov rax, fs:[{flags}]; xor rax, fs:[{mask}]; add al, 0x7f; sahf",
    r"\move \width\()0, fs:[{mask}]",
    "for_register_pairs restore_pair",
    ".irp n, 15,14,13,12,11,10,9,8,7,6,5,4,3,2,1,0",
    r"\xor \width\n, \width\()0, fs:[{vectors} + 64 * \n]",
    ".endr",
    "jmp qword ptr fs:[{exit_jump}]",
    ".endm",
    // DWARF for the word this far below the stack's top, in 9 bytes.
    ".macro cfi_word_below depth",
    r".cfi_escape 0x77, 0, 0x0c, (\depth) & 0xff, ((\depth) >> 8) & 0xff, (\depth) >> 16, 0, 0x1c, 0x06",
    ".endm",
    ".macro cfi_word offset",
    r"cfi_word_below ({stack_end}-\offset)",
    ".endm",
    ".macro cfi_saved_register number",
    r"cfi_word ({general}+8*\number); cfi_word ({mask}+8*(\number&1)); .cfi_escape 0x27",
    ".endm",
    ".macro save_all width, move, xor, or, is_whole",
    ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
    r"\xor \width\n, \width\n, fs:[{unused_mask}]; \move fs:[{vectors} + 64 * \n], \width\n",
    ".endr",
    "for_register_pairs save_pair",
    "mov eax, 0; lahf; seto al",
    "xor rax, fs:[{unused_mask}]",
    "mov fs:[{flags}], rax",
    r"mov byte ptr fs:[{has_avx512}], \is_whole",
    r"\move \width\()0, fs:[{unused_mask}]",
    r"\move fs:[{mask}], \width\()0",
    r"vpaddq \width\()0, \width\()0, fs:[{step}]",
    r"\or \width\()0, \width\()0, fs:[{tag_bits}]",
    r"\move fs:[{unused_mask}], \width\()0",
    ".endm",
    "",
    ".globl gate_entry, avx512_gate_entry, gate_exit, gate_trap",
    "avx512_gate_entry:",
    "    save_all zmm, vmovdqa64, vpxorq, vporq, 1",
    "    jmp 4f",
    "gate_entry:",
    "    save_all ymm, vmovdqa, vpxor, vpor, 0",
    "4:",
    "    vzeroall",
    "    .irp r, eax,ecx,edx,ebx,ebp,esi,r8d,r9d,r10d,r11d,r12d,r13d,r14d,r15d",
    r"   xor \r, \r",
    "    .endr",
    "    mov rsp, fs:[{stack_top}]",
    "    mov rdi, fs:[{thread}]",
    // Leads a debugger to the program. It follows a change of stacks only through a signal frame.
    "    .cfi_startproc; .cfi_signal_frame",
    "    .cfi_escape 0x0f, 19; cfi_saved_register 4",
    "    .cfi_escape 0x16, 6, 19; cfi_saved_register 5",
    "    .cfi_escape 0x16, 16, 9; cfi_word {resume}",
    "    call {serve}",
    "    ud2; .cfi_endproc",
    // On other processors than AMD's, high halves that were zero are left unused, since otherwise SSE code
    // would slow down. That branch may depend on a secret.
    "gate_exit:",
    "    vzeroall",
    "    cmp byte ptr fs:[{has_avx512}], 0",
    "    jne 3f",
    "    cmp byte ptr [rip + {is_amd}], 0",
    "    jne 2f",
    "    vmovdqa xmm0, fs:[{mask} + 16]",
    "    .irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15",
    r"   vpxor xmm1, xmm0, fs:[{vectors} + 64 * \n + 16]; vpor xmm2, xmm2, xmm1",
    "    .endr",
    "    vptest xmm2, xmm2",
    "    jnz 2f",
    "    restore_and_leave xmm",
    "2:  restore_and_leave ymm",
    "3:  restore_and_leave zmm, vmovdqa64, vpxorq",
    "gate_trap:",
    "    mov byte ptr [0], 0",
    unused_mask = const offset_of!(Thread, pages.block.generators.wide),
    step = const offset_of!(Thread, pages.block.generators.wide_step),
    tag_bits = const offset_of!(Thread, pages.block.tag_bits),
    mask = const offset_of!(Thread, pages.block.saved.mask),
    vectors = const offset_of!(Thread, pages.block.saved.vectors),
    general = const offset_of!(Thread, pages.block.saved.general),
    flags = const offset_of!(Thread, pages.block.saved.flags),
    has_avx512 = const offset_of!(Thread, pages.block.saved.has_avx512),
    stack_top = const offset_of!(Thread, stack_top),
    thread = const offset_of!(Thread, address),
    exit_jump = const offset_of!(Thread, exit_jump),
    resume = const offset_of!(Thread, pages.staging.resume),
    stack_end = const crate::thread::STACK_END,
    serve = sym serve,
    is_amd = sym IS_AMD,
);

extern "C" fn serve(thread: &mut Thread) -> ! {
    thread.continuation = thread.pages.staging.resume;
    thread.turn.resume_others();
    let service = Service::from_number(thread.pages.staging.service);
    match service {
        Service::SystemCall => syscalls::serve(thread),
        Service::Cpuid => {
            let [leaf, subleaf] = arguments(thread, [Register::Rax, Register::Rcx]);
            let features = match thread.pages.block.saved.has_avx512 {
                0 => settings().features.without_avx512(),
                _ => settings().features,
            };
            let answer = features.cpuid(leaf as u32, subleaf as u32);
            for (register, word) in
                [Register::Rax, Register::Rbx, Register::Rcx, Register::Rdx].into_iter().zip(answer)
            {
                thread.set_register(register, word.into());
            }
        }
        Service::Pause => thread.turn.pause(),
        Service::Classify => {
            let [address, length] = arguments(thread, [Register::Rdi, Register::Rsi]);
            lock_alone(&mut thread.turn).classify(address, length);
        }
        Service::Drift => thread.continuation = drift::sample(thread),
        Service::Deviation => drift::note_deviation(thread),
        Service::BetweenRuns => thread.prepare_for_runs(),
        Service::Untranslated => {
            stop_here(thread, format_args!("an instruction that cfx does not translate"))
        }
    }
    // A deviation may be reported with a store half done.
    if service != Service::Deviation && thread.pages.block.linear.awaited == 0 {
        thread.turn.pass_if_asked();
    }
    leave(thread)
}

/// Goes on at the thread's `continuation`, by way of any signal that is waiting.
pub fn leave(thread: &mut Thread) -> ! {
    thread.turn.resume_others();
    thread.catch_up();
    let exit_jump = &raw mut thread.exit_jump;
    // SAFETY: the writes are to this thread's own field, which a signal handler also sets to the trap: one
    // that comes before the test is seen by it, and one that comes after has the last word. The saved
    // registers and `continuation` describe a point in translated code.
    unsafe {
        exit_jump.write_volatile(thread.continuation);
        if thread.signals.is_waiting() {
            exit_jump.write_volatile(gate_trap as *const () as u64);
        }
        gate_exit()
    }
}

/// Stops the program, naming the instruction that entered the gate.
pub fn stop_here(thread: &Thread, what: core::fmt::Arguments<'_>) -> ! {
    let staging = &thread.pages.staging;
    let place = PROCESS.lock().modules.place_of_translated(staging.resume - 1, staging.link);
    match place {
        Some(place) => stop!("stopped at {place}: {what}"),
        None => stop!("stopped: {what}"),
    }
}

pub fn arguments<const N: usize>(thread: &Thread, registers: [Register; N]) -> [u64; N] {
    let saved = &thread.pages.block.saved;
    registers.map(|register| {
        let value;
        // SAFETY: both words are the thread's. They stay out of compiled code, which could spill them.
        unsafe {
            asm!(
                "mov rax, [{masked}]; xor rax, [{mask}]; .byte {public}; lea rax, [rax]",
                masked = in(reg) &saved.general[register as usize],
                mask = in(reg) &saved.mask[register as usize % 2],
                public = const marker::PUBLIC_PREFIX,
                out("rax") value, options(nostack, readonly),
            );
        }
        value
    })
}

/// Tells the verifier that addresses, lengths or a path in the bounce buffer are for the kernel to act on,
/// which shows them in any case. Otherwise all that the runtime does by them would count as secret.
pub fn declassify(bytes: &mut [u8]) {
    const MARKER: [u8; 7] = marker::DECLASSIFY;
    // SAFETY: the bytes are a `nop`.
    unsafe {
        asm!(
            ".byte {}, {}, {}, {}, {}, {}, {}",
            const MARKER[0], const MARKER[1], const MARKER[2], const MARKER[3],
            const MARKER[4], const MARKER[5], const MARKER[6],
            in("rdi") bytes.as_mut_ptr(), in("rsi") bytes.len(),
            options(nostack, preserves_flags),
        );
    }
}
