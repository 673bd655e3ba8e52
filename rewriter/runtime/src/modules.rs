//! Which hardened file stands for which original, and where translated code is mapped.

use core::ffi::CStr;
use core::fmt::{self, Display};
use core::ops::Range;

use cfx_abi::cpuid::Features;
use cfx_abi::layout::ARENA;
use cfx_abi::manifest::Kind;
use cfx_abi::marker;
use cfx_abi::module::{HIGH_CODE_START, Header, LOW_CODE_END, Origin, branch_table_entry};
use cfx_abi::tags::Correction;
use linux_raw_sys::elf::ELFMAG;
use linux_raw_sys::errno::{EACCES, ENOMEM};
use linux_raw_sys::general::{MAP_FIXED, MAP_PRIVATE, PROT_READ};

use crate::bindings;
use crate::linux::{self, Errno, File, FileIdentity, Result};
use crate::manifest::ModuleIndex;
use crate::memory::shadow;
use crate::message::Shown;
use crate::process::settings;

pub const MOST_LOADED: usize = 2048;

pub struct Modules {
    loaded: [Option<Loaded>; MOST_LOADED],
    /// How many slots have ever been used. Every `mmap` and every signal searches these.
    used: usize,
}

#[derive(Clone, Copy)]
pub struct Loaded {
    /// What is added to the file's addresses.
    pub bias: u64,
    pub header: Header,
    pub module: ModuleIndex,
}

/// An address in terms of an original file.
pub struct Place {
    module: ModuleIndex,
    address: u64,
}

impl Display for Place {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "{}+{:#x}",
            Shown(settings().manifest.original(self.module)),
            self.address
        )
    }
}

/// The header at this position of a file. Only what starts with one may be executed. Its
/// `branch_table_offset` is made to count from the file's start.
pub fn header_at(descriptor: u64, offset: u64) -> Result<Header> {
    let bytes: Option<[u8; Header::SIZE]> = linux::read_at(descriptor, offset).ok();
    let header = bytes.and_then(|bytes| Header::parse(&bytes)).ok_or(Errno(EACCES))?;
    Ok(Header { branch_table_offset: offset.wrapping_add(header.branch_table_offset), ..header })
}

/// Where a branch to `address` goes.
pub fn translation_of(address: u64) -> u64 {
    if !can_hold_code(&(address..address.saturating_add(1))) {
        return address;
    }
    // SAFETY: the entries of all such addresses are mapped and readable.
    address.wrapping_add_signed(
        unsafe { (branch_table_entry(address) as *const i32).read_volatile() }.into(),
    )
}

fn can_hold_code(range: &Range<u64>) -> bool {
    range.end <= LOW_CODE_END || HIGH_CODE_START <= range.start && range.end <= ARENA.end
}

/// The module whose original is the file at `path`, under whatever name. If neither exists any more, a
/// module of the same file name will do.
pub fn module_for(path: &CStr) -> Option<ModuleIndex> {
    let originals = || settings().manifest.all(Kind::Original);
    let identity = linux::identity_of(path).ok();
    let is_it =
        |(_, original): &(ModuleIndex, &CStr)| linux::identity_of(original).ok() == identity;
    let namesake = settings().manifest.namesakes(path).find(is_it);
    // Trying every original takes hundreds of calls, so that is left for a library under an unknown name.
    let is_elf = || File::open(path).and_then(|file| linux::read_at(file.0, 0)) == Ok(ELFMAG);
    let renamed = || (identity.is_some() && is_elf()).then(|| originals().find(is_it))?;
    namesake.or_else(renamed).map(|(module, _)| module)
}

/// The module that has a launcher, and whose original is this file.
pub fn program_for(file: FileIdentity) -> Option<ModuleIndex> {
    let manifest = &settings().manifest;
    let mut programs = manifest.all(Kind::Launcher).map(|(module, _)| module);
    programs.find(|module| linux::identity_of(manifest.original(*module)) == Ok(file))
}

impl Loaded {
    pub fn translated(&self) -> Range<u64> {
        self.bias + self.header.address..self.bias + self.header.end
    }

    fn original(&self) -> Range<u64> {
        self.bias.wrapping_add(self.header.original_start)
            ..self.bias.wrapping_add(self.header.original_end)
    }

    fn branch_table(&self) -> Range<u64> {
        branch_table_entry(self.original().start)..branch_table_entry(self.original().end)
    }

    fn origins(&self) -> &[u8] {
        let start = (self.bias + self.header.origins_address) as *const u8;
        // SAFETY: the origins are a read-only segment of a module whose code is mapped.
        unsafe {
            core::slice::from_raw_parts(start, self.header.origin_count as usize * Origin::SIZE)
        }
    }

    fn origin(&self, translated: u64) -> Option<Origin> {
        Origin::find(self.origins(), translated - self.bias)
    }

    fn instruction(&self, translated: u64, link: u64) -> Option<u32> {
        match self.origin(translated)?.original {
            Origin::ROUTINE if self.translated().contains(&link) => {
                Some(self.origin(link - 1)?.original)
            }
            original => Some(original),
        }
    }

    pub fn numbered_origin(&self, number: u32) -> Option<Origin> {
        Origin::numbered(self.origins(), number)
    }
}

impl Modules {
    pub const EMPTY: Self = Self { loaded: [None; MOST_LOADED], used: 0 };

    /// Maps the branch table of a module whose translated code was just mapped from `descriptor`.
    pub fn add(&mut self, module: Loaded, descriptor: u64) -> Result<()> {
        if module.header.has_avx512 != 0 && !Features::of_this_processor().has_avx512() {
            stop!(
                "this processor lacks AVX-512, which the profile saw; harden again on one like it"
            );
        }
        self.used = self.used.max(self.all().count() + 1).min(MOST_LOADED);
        let slot = self.loaded.iter_mut().find(|slot| slot.is_none());
        let slot = slot.filter(|_| can_hold_code(&module.original())).ok_or(Errno(ENOMEM))?;
        let (table, offset) = (module.branch_table(), module.header.branch_table_offset);
        if !table.is_empty() {
            let (length, flags) = (table.end - table.start, MAP_PRIVATE | MAP_FIXED);
            // SAFETY: the range is reserved for branch tables.
            unsafe {
                syscall!(__NR_mmap, table.start, length, PROT_READ, flags, descriptor, offset)
            }?;
        }
        *slot = Some(module);
        self.show_to_debugger();
        bindings::reset(self, &module)
    }

    /// See [`bindings::update`].
    pub fn update_bindings(&self, changed: &Range<u64>, is_frozen: bool) {
        if let Err(error) =
            self.all().try_for_each(|it| bindings::update(self, it, changed, is_frozen))
        {
            stop!("cannot keep the targets of a module's calls: {error}");
        }
    }

    pub fn show_to_debugger(&self) {
        crate::startup::debugger::show(self.all());
    }

    /// Forgets the modules whose translated code started in `unmapped`.
    pub fn remove(&mut self, unmapped: &Range<u64>) {
        let mut has_changed = false;
        for slot in &mut self.loaded[..self.used] {
            if let Some(module) =
                slot.take_if(|module| unmapped.contains(&module.translated().start))
            {
                let _ =
                    shadow::map_zeros(&module.branch_table(), PROT_READ, MAP_PRIVATE | MAP_FIXED);
                has_changed = true;
            }
        }
        if has_changed {
            self.show_to_debugger();
        }
    }

    fn all(&self) -> impl Iterator<Item = &Loaded> {
        self.loaded[..self.used].iter().flatten()
    }

    /// The module that has original code at this address.
    pub fn translating(&self, address: u64) -> Option<&Loaded> {
        self.all().find(|module| module.original().contains(&address))
    }

    pub fn mask_everything(&self) -> bool {
        self.all().any(|module| module.header.masks_everything != 0)
    }

    pub fn need_turns(&self) -> bool {
        self.all().any(|module| module.header.needs_turns != 0)
    }

    /// The parts of `range` that optimized code reads without their masks.
    pub fn constants_within(&self, range: &Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let part = |module: &Loaded| {
            let Header { constants_start, constants_end, .. } = module.header;
            range.start.max(module.bias.wrapping_add(constants_start))
                ..range.end.min(module.bias.wrapping_add(constants_end))
        };
        self.all().map(part).filter(|part| !part.is_empty())
    }

    pub fn running_at(&self, address: u64) -> Option<&Loaded> {
        self.all().find(|module| module.translated().contains(&address))
    }

    /// Whether `address` is anywhere but within the translation of one instruction.
    pub fn is_between_instructions(&self, address: u64) -> bool {
        self.running_at(address).is_none_or(|module| {
            let origin = module.origin(address);
            // SAFETY: translated code is readable, and the bytes are within it.
            let next = || unsafe { (address as *const [u8; 4]).read() };
            origin.is_some_and(|origin| {
                origin.is_boundary && module.bias + u64::from(origin.translated) == address
            }) || address + 4 <= module.translated().end && next() == marker::REPETITION
        })
    }

    /// For a boundary. Anywhere else it makes all secret.
    pub fn correction_at(&self, address: u64) -> Correction {
        let correction = |module: &Loaded| {
            let number = Origin::number_of(module.origins(), address - module.bias)?;
            let origin = module.numbered_origin(number)?;
            let (numbers, corrections) = module.header.corrections();
            // SAFETY: the tables follow the origins, in a read-only segment, and are aligned.
            (module.bias + u64::from(origin.translated) == address).then(|| unsafe {
                let number = *((module.bias + numbers) as *const u16).add(number as usize);
                *((module.bias + corrections) as *const Correction).add(number.into())
            })
        };
        self.running_at(address).and_then(correction).unwrap_or_default()
    }

    /// The address of the instruction that this translated code stands for. Any other stays as it is.
    /// A shared routine stands for the one that `link` is in.
    pub fn original_of(&self, address: u64, link: u64) -> u64 {
        let original = |module: &Loaded| {
            Some(module.bias.wrapping_add(module.instruction(address, link)?.into()))
        };
        self.running_at(address).and_then(original).unwrap_or(address)
    }

    pub fn place_of_translated(&self, address: u64, link: u64) -> Option<Place> {
        let module = self.running_at(address)?;
        Some(Place { module: module.module, address: module.instruction(address, link)?.into() })
    }

    pub fn place_of_original(&self, address: u64) -> Option<Place> {
        let module = self.translating(address)?;
        Some(Place { module: module.module, address: address - module.bias })
    }
}
