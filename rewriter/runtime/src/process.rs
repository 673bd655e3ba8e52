//! The state that all threads share.

use core::ops::Range;

use cfx_abi::cpuid::{Features, WORD_COUNT};

use crate::manifest::Manifest;
use crate::memory::AddressSpace;
use crate::modules::Modules;
use crate::mutex::Mutex;
use crate::signals::Actions;
use crate::syscalls::Vdso;
use crate::title::Title;

/// All zeros at first, so that it takes no room in the launcher's file.
pub static PROCESS: Mutex<Process> = Mutex::new(Process {
    memory: AddressSpace::EMPTY,
    modules: Modules::EMPTY,
    actions: Actions::DEFAULT,
    auxiliary_vector: 0..0,
});

pub struct Process {
    pub memory: AddressSpace,
    pub modules: Modules,
    pub actions: Actions,
    /// The one on the program's stack. The kernel's own describes the launcher, and has the vDSO.
    pub auxiliary_vector: Range<u64>,
}

/// What is fixed before the program starts.
pub struct Settings {
    pub manifest: Manifest,
    pub features: Features,
    /// The loader's translated code.
    pub loader: Range<u64>,
    pub vdso: Vdso,
    pub title: Title,
    /// Whether the verifier is watching.
    pub is_emulated: bool,
}

static mut SETTINGS: Settings = Settings {
    manifest: Manifest::EMPTY,
    features: Features([0; WORD_COUNT]),
    loader: 0..0,
    vdso: Vdso::NONE,
    title: Title::NONE,
    is_emulated: false,
};

pub fn settings() -> &'static Settings {
    let settings = &raw const SETTINGS;
    // SAFETY: they are written only by `fix_settings`, before anything reads them.
    unsafe { &*settings }
}

/// # Safety
/// Must be called once, before [`settings`].
pub unsafe fn fix_settings(settings: Settings) {
    // SAFETY: there is one thread, and no reference yet.
    unsafe { SETTINGS = settings };
}
