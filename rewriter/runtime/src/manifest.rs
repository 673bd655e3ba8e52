//! The list of modules in the launcher's last segment.

use core::ffi::CStr;
use core::fmt::Write;

use cfx_abi::cpuid::Features;
use cfx_abi::manifest::{self, Kind};
use linux_raw_sys::elf::{Elf_Ehdr, Elf_Phdr, PT_LOAD};
use linux_raw_sys::errno::{ENAMETOOLONG, ENOEXEC};

use crate::linux::{Errno, PATH_MAX, Result};
use crate::message::Line;

/// A position in the manifest's list of modules.
pub type ModuleIndex = usize;

pub struct Manifest {
    list: Option<&'static [u8]>,
    /// The launcher's folder, with a final slash.
    folder: Path,
}

#[derive(Clone)]
pub struct Path {
    bytes: [u8; PATH_MAX],
    length: usize,
}

impl Path {
    const EMPTY: Self = Self { bytes: [0; PATH_MAX], length: 0 };

    fn joined(mut self, more: &[u8]) -> Result<Self> {
        let end = self.length + more.len();
        self.bytes[..PATH_MAX - 1]
            .get_mut(self.length..end)
            .ok_or(Errno(ENAMETOOLONG))?
            .copy_from_slice(more);
        self.length = end;
        Ok(self)
    }

    pub fn as_c_str(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.bytes).unwrap_or_default()
    }

    fn of_link(link: *const u8) -> Result<Self> {
        let mut room = [0; PATH_MAX];
        // SAFETY: the kernel reads the link's name, and writes only within `room`.
        let length = unsafe { syscall!(__NR_readlink, link, room.as_mut_ptr(), PATH_MAX - 1) }?;
        // Under DynamoRIO the rest of the room is not left as it was.
        Self::EMPTY.joined(&room[..length as usize])
    }

    pub fn of_descriptor(number: u32) -> Result<Self> {
        let mut link = Line::default();
        let _ = write!(link, "/proc/self/fd/{number}\0");
        Self::of_link(link.as_ptr())
    }

    pub fn absolute(name: &[u8]) -> Result<Self> {
        let mut path = Self::EMPTY;
        if !name.starts_with(b"/") {
            // SAFETY: the kernel writes only within the path.
            path.length =
                unsafe { syscall!(__NR_getcwd, path.bytes.as_mut_ptr(), PATH_MAX) }? as usize - 1;
            if path.length > 1 {
                path = path.joined(b"/")?;
            }
        }
        path.joined(name.strip_prefix(b"./").unwrap_or(name))
    }

    /// Without `/proc`, the name that the launcher was started by has to do.
    fn of_launcher(started_as: &CStr) -> Result<Self> {
        Self::of_link(c"/proc/self/exe".as_ptr().cast())
            .or_else(|_| Self::absolute(started_as.to_bytes()))
    }
}

impl Manifest {
    pub const EMPTY: Self = Self { list: None, folder: Path::EMPTY };

    pub fn of_this_launcher(started_as: &CStr) -> Result<Self> {
        let launcher = Path::of_launcher(started_as)?;
        let list = own_list().ok_or(Errno(ENOEXEC))?;
        let name_start =
            launcher.bytes.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        Ok(Self { list: Some(list), folder: Path::EMPTY.joined(&launcher.bytes[..name_start])? })
    }

    /// The records that name sources, which come last.
    pub fn sources(&self) -> &'static [u8] {
        let list = self.list.unwrap_or_default();
        let others =
            manifest::records(list).take_while(|(kind, _)| (*kind as u8) < Kind::SecretFile as u8);
        &list[others.map(|(_, content)| 3 + content.len()).sum::<usize>()..]
    }

    pub fn features(&self) -> Features {
        let mut records = manifest::records(self.list.unwrap_or_default());
        let words = records
            .find(|(kind, _)| *kind == Kind::CpuFeatures)
            .map_or(&[][..], |(_, words)| words);
        let word = |index| words.as_chunks().0.get(index).copied().map_or(0, u32::from_le_bytes);
        Features(core::array::from_fn(word))
    }

    /// Every record of this kind, with the module that it describes.
    pub fn all(&self, wanted: Kind) -> impl Iterator<Item = (ModuleIndex, &'static CStr)> + use<> {
        self.contents(wanted).map(|(module, content)| (module, text(content)))
    }

    /// The originals whose file name is that of `path`.
    pub fn namesakes(&self, path: &CStr) -> impl Iterator<Item = (ModuleIndex, &'static CStr)> {
        let name = path.to_bytes_with_nul().rsplit(|byte| *byte == b'/').next().unwrap_or_default();
        let has_name = move |content: &[u8]| {
            let folder = content.len().checked_sub(name.len() + 1);
            folder.is_some_and(|slash| content[slash] == b'/' && content.ends_with(name))
        };
        let originals = self.contents(Kind::Original);
        originals
            .filter(move |(_, content)| has_name(content))
            .map(move |(module, content)| (module, text(content)))
    }

    /// A list has hundreds of records and is searched for each library, so this reads no content.
    fn contents(&self, wanted: Kind) -> impl Iterator<Item = (ModuleIndex, &'static [u8])> + use<> {
        let mut modules_seen = 0_usize;
        manifest::records(self.list.unwrap_or_default()).filter_map(move |(kind, content)| {
            modules_seen += usize::from(kind == Kind::Module);
            (kind == wanted).then_some((modules_seen.checked_sub(1)?, content))
        })
    }

    fn text_of(&self, module: ModuleIndex, kind: Kind) -> Option<&'static CStr> {
        self.contents(kind).find(|(of, _)| *of == module).map(|(_, content)| text(content))
    }

    pub fn module_marked(&self, mark: Kind) -> Option<ModuleIndex> {
        self.contents(mark).next().map(|(module, _)| module)
    }

    pub fn original(&self, module: ModuleIndex) -> &'static CStr {
        self.text_of(module, Kind::Original).unwrap_or_default()
    }

    /// The absolute path in a module's record of this kind.
    pub fn path(&self, module: ModuleIndex, kind: Kind) -> Option<Path> {
        let path = self.text_of(module, kind)?.to_bytes();
        if path.starts_with(b"/") { Path::EMPTY } else { self.folder.clone() }.joined(path).ok()
    }
}

fn text(content: &[u8]) -> &CStr {
    CStr::from_bytes_until_nul(content).unwrap_or_default()
}

fn own_list() -> Option<&'static [u8]> {
    unsafe extern "C" {
        static __ehdr_start: u8;
    }
    let base = &raw const __ehdr_start as usize;
    // SAFETY: the kernel has mapped the launcher's headers and segments, and nothing writes to the last.
    let content: &[u8] = unsafe {
        let header = &*(base as *const Elf_Ehdr);
        let segments: &[Elf_Phdr] =
            core::slice::from_raw_parts((base + header.e_phoff) as *const _, header.e_phnum.into());
        let last = segments.iter().rfind(|segment| segment.p_type == PT_LOAD)?;
        core::slice::from_raw_parts((base + last.p_vaddr) as *const _, last.p_filesz)
    };
    content.strip_suffix(&manifest::MAGIC.to_le_bytes())
}
