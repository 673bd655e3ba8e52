//! The one place that decides how each instruction is treated.
//!
//! Every choice here is right on every path. A wrong guess costs time, leaves a store unmasked, or, where
//! it changes the mask of a word that threads race on, brings that word under the one exception.

mod copies;
mod drift;
mod functions;
mod scan;

use cfx_formats::profile::{ModuleProfile, Site};
use cfx_formats::settings::{Level, Masking};
use iced_x86::{Code, Instruction, Mnemonic, OpKind, Register};

use crate::code::Listing;
use crate::code::effects::saves_state;
use functions::Function;
use scan::Scans;
#[cfg(test)]
pub use scan::is_scannable;
pub use scan::{Base, Scan, Start, WINDOW};

/// A push that ran less often than this is cheap to mask, and was not seen enough to be trusted.
const TELLING_EXECUTIONS: u64 = 100;

/// The most that an atomic store, which is a plain instruction, writes.
const LARGEST_ATOMIC_STORE: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    /// Zero the mask.
    Public,
    /// Draw a fresh mask.
    Secret,
    /// As `Public`, but a store that meets a mask in what it loads, or in a granule that it would
    /// split, draws a fresh one.
    SecretIfMasked,
    /// Leave the mask as it is. That takes one store, so no thread can see half of it.
    KeepMask,
    /// `Secret` in the thread's nearest frames, and `KeepMask` elsewhere.
    KeepMaskOffStack,
    /// For a copy: `Secret` if its source was masked, `KeepMask` if it would split a masked granule, and
    /// else `Public`.
    LikeSource,
    /// For a `movs`: the same, but `KeepMask` wherever a fresh mask would need widening.
    LikeSourceUnwidened,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Treatment {
    /// Whether loads are likely to meet a mask. If not, unmasking may be moved off the usual path.
    pub expects_masks: bool,
    pub store: Store,
    /// Takes the place of `store` once the process has threads or shared memory.
    pub store_when_shared: Option<Store>,
    /// For a vector store that is taken to be public: the offset from RSP of the slot that it copies. A
    /// structure's padding holds whatever the stack held before, which differs from run to run.
    pub frame_source: Option<i32>,
    /// Whether its loads and returns decide for the routine's [`Store::LikeSource`] stores.
    pub is_in_copy_routine: bool,
    /// Whether a load that meets a mask is reported as drift.
    pub reports_drift: bool,
    /// Whether its time must not depend on its operands.
    pub has_secret_latency: bool,
    /// For an access whose address depends on a secret.
    pub scan: Option<Scan>,
}

impl Treatment {
    /// Whether its translation can raise drift of either kind.
    pub fn is_drift_site(&self) -> bool {
        self.reports_drift || self.scan.is_some()
    }
}

pub struct Treatments<'a, 'file> {
    listing: &'a Listing<'file>,
    profile: &'a ModuleProfile,
    masking: &'a Masking,
    functions: Vec<Function>,
    module_handles_secrets: bool,
    pub scans: Scans,
}

impl<'a, 'file> Treatments<'a, 'file> {
    pub fn new(
        listing: &'a Listing<'file>,
        profile: &'a ModuleProfile,
        masking: &'a Masking,
    ) -> Self {
        let mut functions = functions::survey(listing, &profile.sites);
        drift::protect(listing, profile, &mut functions);
        let module_handles_secrets = functions.iter().any(|function| function.handles_secrets);
        let scans =
            if masking.channels.cache { Scans::plan(listing, profile) } else { Scans::default() };
        Self { listing, profile, masking, functions, module_handles_secrets, scans }
    }

    pub fn site(&self, instruction: &Instruction) -> Option<&Site> {
        self.profile.sites.get(&instruction.ip())
    }

    /// Whether the profile saw any of the function that holds this address.
    pub fn is_profiled(&self, address: u64) -> bool {
        self.functions[self.listing.functions.containing(address)].is_profiled
    }

    /// Whether the profile saw this site store a secret, or split a granule that held one.
    pub fn saw_secret_store(&self, site: &Site) -> bool {
        let splits = match self.masking.level {
            Level::Fast => 0,
            Level::Enhanced => site.splits32,
            Level::Max => site.splits64,
        };
        site.secret_stores > 0 || splits > 0
    }

    pub fn of(&self, index: usize) -> Treatment {
        let instruction = &self.listing.instructions.all[index];
        let function = &self.functions[self.listing.functions.containing(instruction.ip())];
        let site = self.site(instruction);
        // Under its old mask, a store would show whether it equals the secret that it replaces.
        let may_keep_mask = instruction.memory_size().size() <= LARGEST_ATOMIC_STORE
            && !instruction.is_string_instruction()
            && site.is_none_or(|site| site.secret_overwrites == 0);
        let harmless = match may_keep_mask {
            true => Store::KeepMask,
            false if copies::is_string_copy(instruction) => Store::LikeSourceUnwidened,
            false => Store::Public,
        };
        let is_private = function.is_private_slot(instruction);
        let everything = self.masking.mask_everything;
        let is_in_copy_routine = function.is_copy_routine && !everything;

        let (store, store_when_shared) = match self.suspicion(index, function, site) {
            Suspicion::Seen | Suspicion::Likely
                if is_in_copy_routine && !copies::uses_frame(instruction) =>
            {
                (Store::Secret, Some(Store::LikeSource))
            }
            Suspicion::Seen => (Store::Secret, None),
            Suspicion::Likely if is_private || !function.synchronizes => (Store::Secret, None),
            Suspicion::Likely => (Store::Secret, Some(harmless)),
            Suspicion::None if everything => {
                (Store::Secret, Some(harmless).filter(|_| !is_private))
            }
            // The other bits of a bit field that is being initialized may be those of a stale secret.
            Suspicion::None if may_keep_mask && sets_bits(instruction) && !is_private => {
                (Store::SecretIfMasked, Some(Store::KeepMaskOffStack))
            }
            Suspicion::None if harmless != Store::Public && !is_private => {
                (Store::SecretIfMasked, Some(harmless))
            }
            Suspicion::None => (Store::SecretIfMasked, None),
        };
        Treatment {
            expects_masks: everything || site.is_some_and(|site| site.secret_loads > 0),
            store,
            store_when_shared,
            frame_source: (store == Store::SecretIfMasked
                && instruction.op0_kind() == OpKind::Memory)
                .then(|| copies::frame_source(self.listing, index))
                .flatten(),
            is_in_copy_routine,
            has_secret_latency: self.masking.channels.timing
                && (self.profile.dependences.get(&instruction.ip()))
                    .is_some_and(|dependence| dependence.slow_operands > 0),
            reports_drift: !everything
                && site.is_none()
                && !function.follows_drift
                && !self.reads_constant(instruction),
            scan: self.scans.at(instruction.ip()),
        }
    }

    fn suspicion(&self, index: usize, function: &Function, site: Option<&Site>) -> Suspicion {
        let instruction = &self.listing.instructions.all[index];
        let is_likely = match site {
            Some(site) if self.saw_secret_store(site) => return Suspicion::Seen,
            _ if stores_constant(instruction) => false,
            _ if function.may_get_drift => true,
            Some(_) if saves_borrowed_registers(instruction) => true,
            // A prologue saves its callers' registers, and a few runs say little about all callers.
            _ if instruction.code() == Code::Push_r64 && self.module_handles_secrets => {
                site.is_none_or(|site| site.executions < TELLING_EXECUTIONS)
            }
            // Which path of a copy routine runs depends on the length, not on what is copied.
            Some(_) => function.copies_secrets && copies::looks_like_copy(self.listing, index),
            None => function.handles_secrets,
        };
        if is_likely { Suspicion::Likely } else { Suspicion::None }
    }

    fn reads_constant(&self, instruction: &Instruction) -> bool {
        let address = instruction.ip_rel_memory_address();
        let is_writable = || {
            let mut writable = self.listing.module.segments().filter(|segment| segment.is_write());
            writable.any(|segment| address.wrapping_sub(segment.p_vaddr) < segment.p_memsz)
        };
        instruction.is_ip_rel_memory_operand() && !is_writable()
    }
}

/// Whether an instruction stores secrets.
enum Suspicion {
    Seen,
    Likely,
    None,
}

/// Translated code leaves secrets in the dead registers that it borrows, where the profile saw none. These
/// stores save registers whether they are dead or not.
fn saves_borrowed_registers(instruction: &Instruction) -> bool {
    let is_padding = instruction.code() == Code::Push_r64
        && matches!(instruction.op0_register(), Register::R10 | Register::R11);
    is_padding || saves_state(instruction)
}

fn sets_bits(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::And | Mnemonic::Or)
}

fn stores_constant(instruction: &Instruction) -> bool {
    use Code::{Mov_rm8_imm8, Mov_rm16_imm16, Mov_rm32_imm32, Mov_rm64_imm32};
    matches!(instruction.code(), Mov_rm8_imm8 | Mov_rm16_imm16 | Mov_rm32_imm32 | Mov_rm64_imm32)
}
