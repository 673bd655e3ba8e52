//! `ret` reads no mask. A return address that has one leads nowhere, so the fault is mended here.

use cfx_abi::layout::ARENA;

use super::context::Context;
use crate::memory::access;
use crate::modules::translation_of;
use crate::process::PROCESS;

/// Returns whether the fault was that of a masked return address.
pub fn mend(context: &mut Context) -> bool {
    // The processor refuses most such addresses before the `ret`, and an emulator only after it.
    let (slot, popped) = if PROCESS.lock().modules.running_at(context.rip).is_some() {
        // SAFETY: only bytes of the instruction that faulted are read.
        let byte = |offset: u64| unsafe { ((context.rip + offset) as *const u8).read() };
        let at = u64::from(matches!(byte(0), 0xf2 | 0xf3));
        match byte(at) {
            0xc3 => (context.rsp, 8),
            0xc2 => (context.rsp, 8 + u64::from(u16::from_le_bytes([byte(at + 1), byte(at + 2)]))),
            _ => return false,
        }
    } else {
        (context.rsp.wrapping_sub(8), 0)
    };
    let (Ok(target), Ok(mask @ 1..)) = (access::read::<u64>(slot), access::mask::<u64>(slot))
    else {
        return false;
    };
    if popped == 0 && target ^ mask != context.rip || !ARENA.contains(&target) {
        return false;
    }
    (context.rip, context.rsp) = (translation_of(target), context.rsp + popped);
    true
}
