//! The ways through the kernel that are stepped, and how much of each.

use crate::judge::Held;

/// What the host does to the program, beyond starting its action.
#[derive(Clone, Copy, PartialEq)]
pub enum Event {
    None,
    Interrupt,
    Nmi,
    Vc,
    /// Waits for the processor to arrive at a handler.
    Await(&'static str),
    /// An NMI before one in so many instructions of the entry code, one further on in each round.
    /// The entry is an interrupt unless the action makes a system call.
    NmisInEntryCode(usize),
    /// The same with a #VC.
    VcsInEntryCode(usize),
    /// An interrupt, whose return is made to fault.
    FaultingIret,
}

/// What is not stepped runs at full speed, with one look at memory afterwards.
#[derive(Clone, Copy)]
pub struct Path {
    pub name: &'static str,
    pub held: Held,
    /// A label in `guest/stepped.S`.
    pub action: &'static str,
    pub event: Event,
    /// If there are any, only these functions are stepped.
    pub only: &'static [&'static str],
    /// Functions that are not stepped.
    pub skip: &'static [&'static str],
    /// A function that must be seen to store every register, where an ordinary entry does too.
    pub saver: Option<&'static str>,
    /// Enough for the observer to tell a leak from chance, as `judge` checks. The more memory a
    /// path touches, the more it takes.
    pub rounds: usize,
}

impl Path {
    pub fn is_wholly_stepped(&self) -> bool {
        self.only.is_empty() && self.skip.is_empty() && !matches!(self.event, Event::Await(_))
    }

    /// The same path with nothing left out.
    pub fn whole(self) -> Self {
        Self { only: &[], skip: &[], rounds: 48, ..self }
    }
}

pub const SYSTEM_CALL: Path = Path {
    name: "system call",
    held: Held::AcrossSystemCall,
    action: "do_getppid",
    event: Event::None,
    only: &[],
    skip: &[],
    saver: None,
    rounds: 34,
};

pub const INTERRUPT: Path = Path {
    name: "interrupt",
    held: Held::General,
    action: "do_nothing",
    event: Event::Interrupt,
    ..SYSTEM_CALL
};

pub const PAGE_FAULT: Path = Path {
    name: "page fault",
    action: "do_page_fault",
    event: Event::None,
    skip: &["exc_page_fault"],
    ..INTERRUPT
};

pub const NMI: Path = Path { name: "NMI", event: Event::Nmi, skip: &["exc_nmi"], ..INTERRUPT };

/// QEMU raises no #DB during a step, so the store that causes it runs freely.
pub const DEBUG: Path = Path {
    name: "#DB",
    action: "do_watched_store",
    event: Event::Await("asm_exc_debug"),
    skip: &["noist_exc_debug"],
    ..INTERRUPT
};

pub const FAULTING_IRET: Path = Path {
    name: "faulting iret",
    event: Event::FaultingIret,
    skip: &["sysvec_call_function_single", "exc_general_protection"],
    ..INTERRUPT
};

/// Over all rounds, an NMI lands once before each instruction.
pub const NMI_IN_SYSTEM_CALL: Path = Path {
    name: "NMI in a system call's entry code",
    event: Event::NmisInEntryCode(SYSTEM_CALL.rounds),
    skip: &["exc_nmi", "do_syscall_64"],
    saver: Some("paranoid_entry"),
    ..SYSTEM_CALL
};

pub const NMI_IN_INTERRUPT: Path = Path {
    name: "NMI in an interrupt's entry code",
    event: NMI_IN_SYSTEM_CALL.event,
    skip: &["exc_nmi", "sysvec_call_function_single"],
    saver: Some("paranoid_entry"),
    ..INTERRUPT
};

pub const VC: Path =
    Path { name: "#VC", event: Event::Vc, skip: &["user_exc_vmm_communication"], ..INTERRUPT };

/// The kernel copies the frame to another stack, which depends on where the #VC lands.
pub const VC_IN_SYSTEM_CALL: Path = Path {
    name: "#VC in a system call's entry code",
    event: Event::VcsInEntryCode(SYSTEM_CALL.rounds),
    skip: &["kernel_exc_vmm_communication", "do_syscall_64"],
    saver: Some("vc_switch_off_ist"),
    ..SYSTEM_CALL
};

pub const VC_IN_INTERRUPT: Path = Path {
    name: "#VC in an interrupt's entry code",
    event: VC_IN_SYSTEM_CALL.event,
    skip: &["kernel_exc_vmm_communication", "sysvec_call_function_single"],
    saver: Some("vc_switch_off_ist"),
    ..INTERRUPT
};

/// The child is stepped from its first instruction into user mode.
pub const FORK: Path = Path {
    name: "fork",
    action: "do_fork",
    only: &["copy_thread", "ret_from_fork_asm"],
    skip: &["fpu_clone", "ret_from_fork", "exc_page_fault"],
    saver: Some("copy_thread"),
    rounds: 44,
    ..SYSTEM_CALL
};

pub const CONTEXT_SWITCH: Path = Path {
    name: "context switch",
    held: Held::Vector,
    action: "do_yield",
    only: &["__switch_to", "switch_fpu_return"],
    ..SYSTEM_CALL
};

pub const KERNEL_FPU: Path = Path {
    name: "kernel_fpu_begin",
    action: "do_urandom_write",
    only: &["kernel_fpu_begin_mask", "switch_fpu_return"],
    ..CONTEXT_SWITCH
};
