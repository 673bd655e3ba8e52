//! What a debugger needs in order to see the program behind the launcher.
//!
//! The loader's own list of modules is masked and names the originals. So the runtime keeps one of the
//! hardened files, in the form and at the place (`DT_DEBUG`) where debuggers look for a loader's.

use core::arch::asm;
use core::mem::offset_of;

use cfx_abi::manifest::Kind;
use linux_raw_sys::elf::DT_NULL;

use crate::linux::Arguments;
use crate::manifest::ModuleIndex;
use crate::modules::{Loaded, MOST_LOADED};
use crate::mutex::Mutex;
use crate::process::{PROCESS, settings};
use crate::thread::Thread;

const DT_DEBUG: u64 = 21;

/// gdb reads no more of a path.
const NAME_SIZE: usize = 512;

/// Locked only while [`PROCESS`] is, so a forked child never finds it held.
static LIST: Mutex<List> = Mutex::new(List {
    rendezvous: Rendezvous { version: 0, first: 0, breakpoint: 0, state: 0, loader_base: 0 },
    links: [Link::EMPTY; 1 + MOST_LOADED],
});

struct List {
    rendezvous: Rendezvous,
    /// The first stands for the launcher, and has no name.
    links: [Link; 1 + MOST_LOADED],
}

/// `struct r_debug`
#[repr(C)]
struct Rendezvous {
    version: u64,
    first: u64,
    breakpoint: u64,
    state: u64,
    loader_base: u64,
}

/// Starts with the public fields of `struct link_map`.
#[repr(C)]
struct Link {
    bias: u64,
    name_address: u64,
    dynamic_section: u64,
    next: u64,
    previous: u64,
    /// Whose path is in `name`, if anyone's.
    module: ModuleIndex,
    name: [u8; NAME_SIZE],
}

impl Link {
    const EMPTY: Self = Self {
        bias: 0,
        name_address: 0,
        dynamic_section: 0,
        next: 0,
        previous: 0,
        module: 0,
        name: [0; NAME_SIZE],
    };

    fn describe(&mut self, loaded: &Loaded) {
        if self.name[0] == 0 || self.module != loaded.module {
            let path = settings().manifest.path(loaded.module, Kind::Module);
            let path = path.as_ref().map_or(c"", |path| path.as_c_str()).to_bytes_with_nul();
            let path = if path.len() <= NAME_SIZE { path } else { &[0] };
            self.name[..path.len()].copy_from_slice(path);
        }
        (self.module, self.bias) = (loaded.module, loaded.bias);
        self.name_address = self.name.as_ptr() as u64;
        self.dynamic_section = loaded.bias.wrapping_add(loaded.header.dynamic_address);
    }
}

unsafe extern "C" {
    static mut _DYNAMIC: [u64; 2];
}

/// gdb keeps a breakpoint on the function of this name, and reads the list when it is hit.
#[unsafe(no_mangle)]
#[inline(never)]
extern "C" fn _dl_debug_state() {
    // SAFETY: does nothing, but the compiler must assume that it reads the list.
    unsafe { asm!("nop", options(nostack, preserves_flags)) };
}

/// Makes the list known. Needs the settings.
pub fn start() {
    let process = PROCESS.lock();
    let mut list = LIST.lock();
    list.links[0].name_address = list.links[0].name.as_ptr() as u64;
    list.rendezvous.first = &raw const list.links[0] as u64;
    list.rendezvous.breakpoint = _dl_debug_state as *const () as u64;
    list.rendezvous.version = 1;
    let mut tag = &raw mut _DYNAMIC;
    // SAFETY: the launcher's dynamic section is writable and ends with `DT_NULL`, and nothing else uses it.
    unsafe {
        while (*tag)[0] != DT_NULL as u64 {
            if (*tag)[0] == DT_DEBUG {
                tag.write_volatile([DT_DEBUG, &raw const list.rendezvous as u64]);
            }
            tag = tag.add(1);
        }
    }
    drop(list);
    process.modules.show_to_debugger();
}

/// Replaces the list. Does nothing before [`start`].
pub fn show<'a>(modules: impl Iterator<Item = &'a Loaded>) {
    let mut list = LIST.lock();
    if list.rendezvous.version == 0 {
        return;
    }
    let [launcher, others @ ..] = &mut list.links;
    let mut last = launcher;
    for (link, loaded) in others.iter_mut().zip(modules) {
        link.describe(loaded);
        (link.previous, last.next) = (&raw const *last as u64, &raw const *link as u64);
        last = link;
    }
    last.next = 0;
    _dl_debug_state();
}

/// Calls `function` with the program's stack pointer in R12, the address at which it goes on in R13, and
/// its frame pointer in R14. A thread spends its idle time there, and a core file holds its registers but
/// not its area. RBP may be a secret instead of a frame pointer, so it is shown only if it is near RSP.
///
/// # Safety
/// As for `function`, which must leave these registers alone.
pub unsafe fn call_showing_program(
    function: unsafe extern "C" fn(u64, &Arguments) -> u64,
    number: u64,
    arguments: &Arguments,
) -> u64 {
    const LARGEST_FRAME: u64 = 1 << 24;
    let answer;
    // SAFETY: the FS base is the thread's area, and the caller vouches for the call.
    unsafe {
        asm!(
            "mov r12, fs:[{general} + 4 * 8]; xor r12, fs:[{mask}]",
            "mov r13, fs:[{resume}]",
            "mov r14, fs:[{general} + 5 * 8]; xor r14, fs:[{mask} + 8]",
            "mov r11, r14; sub r11, r12; cmp r11, {largest}; mov r11d, 0; cmovae r14, r11",
            "call rax",
            "xor r14d, r14d",
            general = const offset_of!(Thread, pages.block.saved.general),
            mask = const offset_of!(Thread, pages.block.saved.mask),
            resume = const offset_of!(Thread, pages.staging.resume),
            largest = const LARGEST_FRAME,
            inout("rax") function => answer, in("rdi") number, in("rsi") arguments,
            out("r12") _, out("r13") _, out("r14") _, clobber_abi("C"),
        );
    }
    answer
}
