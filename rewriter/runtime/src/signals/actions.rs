//! The program's signal handlers, which the runtime keeps in place of the kernel.

use linux_raw_sys::errno::EINVAL;
use linux_raw_sys::general::{
    SA_NOCLDSTOP, SA_NOCLDWAIT, SA_NODEFER, SA_ONSTACK, SA_RESTART, SA_RESTORER, SA_SIGINFO,
};

use super::masks::SignalSet;
use super::{OWNED, arrival};
use crate::linux::{Arguments, Errno, Result};
use crate::memory::access;
use crate::process::PROCESS;
use crate::thread::Thread;

const DEFAULT_HANDLER: u64 = 0;
pub const IGNORING_HANDLER: u64 = 1;
const SIGNAL_COUNT: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Action {
    pub handler: u64,
    pub flags: u64,
    pub restorer: u64,
    pub mask: SignalSet,
}

plain!(Action);

impl Action {
    pub const DEFAULT: Self =
        Self { handler: DEFAULT_HANDLER, flags: 0, restorer: 0, mask: SignalSet::NONE };

    pub fn runs_code(&self) -> bool {
        self.handler > IGNORING_HANDLER
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags & u64::from(flag) != 0
    }

    /// What the kernel is told when the program asks for this action.
    fn for_kernel(&self, signal: u32) -> Self {
        if !self.runs_code() && !OWNED.contains(&signal) {
            return *self;
        }
        let kept = self.flags & u64::from(SA_RESTART | SA_NOCLDSTOP | SA_NOCLDWAIT);
        let kept = if signal == super::TICK { kept | u64::from(SA_RESTART) } else { kept };
        Self {
            handler: arrival::enter_handler as *const () as u64,
            flags: kept | u64::from(SA_SIGINFO | SA_ONSTACK | SA_RESTORER | SA_NODEFER),
            restorer: arrival::return_from_signal as *const () as u64,
            // The handler itself may fault on the program's stack, and recovers.
            mask: SignalSet::ALL.for_kernel(),
        }
    }

    /// Returns the kernel's earlier action.
    pub fn install(&self, signal: u32) -> Result<Self> {
        exchange(signal, self)
    }
}

fn exchange(signal: u32, new: *const Action) -> Result<Action> {
    let mut earlier = Action::DEFAULT;
    // SAFETY: the kernel reads `new` and writes `earlier`; the only handler ever given is the runtime's.
    unsafe { syscall!(__NR_rt_sigaction, signal, new, &raw mut earlier, 8) }?;
    Ok(earlier)
}

#[derive(Clone)]
pub struct Actions([Action; SIGNAL_COUNT]);

impl Default for Actions {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Actions {
    pub const DEFAULT: Self = Self([Action::DEFAULT; SIGNAL_COUNT]);

    pub fn with_those_of<T>(thread: &mut Thread, use_them: impl FnOnce(&mut Self) -> T) -> T {
        if thread.signals.has_private_actions {
            use_them(&mut thread.signals.private_actions)
        } else {
            use_them(&mut PROCESS.lock().actions)
        }
    }

    pub fn get(&self, signal: u32) -> Action {
        self.0.get((signal as usize).wrapping_sub(1)).copied().unwrap_or(Action::DEFAULT)
    }

    /// Returns the action that the program believed to be in force.
    pub fn replace(&mut self, signal: u32, new: Option<Action>) -> Result<Action> {
        let kept = self.0.get_mut((signal as usize).wrapping_sub(1)).ok_or(Errno(EINVAL))?;
        let in_kernel = match new {
            Some(new) => new.for_kernel(signal).install(signal),
            None => exchange(signal, core::ptr::null()),
        }?;
        let earlier = if in_kernel.runs_code() { *kept } else { in_kernel };
        *kept = new.unwrap_or(earlier);
        Ok(earlier)
    }
}

pub fn claim_owned_signals() {
    let actions = &mut PROCESS.lock().actions;
    for signal in OWNED {
        let inherited = actions.replace(signal, None).ok();
        let _ = actions.replace(signal, inherited);
    }
}

/// `rt_sigaction`
pub fn set_action(thread: &mut Thread, [signal, new, old, size, ..]: Arguments) -> Result {
    if size != 8 {
        return Err(Errno(EINVAL));
    }
    let new = (new != 0).then(|| access::read::<Action>(new)).transpose()?;
    let earlier = Actions::with_those_of(thread, |actions| actions.replace(signal as u32, new))?;
    if old != 0 {
        access::write(old, &earlier)?;
    }
    Ok(0)
}
