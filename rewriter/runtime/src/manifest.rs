//! The list of modules at the end of the launcher's own file.

use core::ffi::CStr;

use cfx_abi::cpuid::Features;
use cfx_abi::layout::PAGE;
use cfx_abi::manifest::{self, Kind, TRAILER_SIZE};
use linux_raw_sys::errno::{ENAMETOOLONG, ENOEXEC};
use linux_raw_sys::general::{MAP_PRIVATE, PROT_READ};

use crate::linux::{self, Errno, File, PATH_MAX, Result};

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

    /// Without `/proc`, the name that the launcher was started by has to do.
    fn of_launcher(started_as: &CStr) -> Result<Self> {
        let mut path = Self::EMPTY;
        let room = path.bytes.as_mut_ptr();
        // SAFETY: the kernel writes only within the path, short of its last byte.
        let link =
            unsafe { syscall!(__NR_readlink, c"/proc/self/exe".as_ptr(), room, PATH_MAX - 1) };
        if let Ok(length) = link {
            // Under DynamoRIO the rest of the room is not left as it was.
            return Self::EMPTY.joined(&path.bytes[..length as usize]);
        }
        if !started_as.to_bytes().starts_with(b"/") {
            // SAFETY: the kernel writes only within the path.
            path.length = unsafe { syscall!(__NR_getcwd, room, PATH_MAX) }? as usize - 1;
            path = path.joined(b"/")?;
        }
        path.joined(started_as.to_bytes())
    }
}

impl Manifest {
    pub const EMPTY: Self = Self { list: None, folder: Path::EMPTY };

    pub fn of_this_launcher(started_as: &CStr) -> Result<Self> {
        let launcher = Path::of_launcher(started_as)?;
        let file = File::open(launcher.as_c_str())?;
        let end = file.length()?.checked_sub(TRAILER_SIZE as u64).ok_or(Errno(ENOEXEC))?;
        let [length, magic]: [u64; 2] = linux::read_at(file.0, end)?;
        let start =
            end.checked_sub(length).filter(|_| magic == manifest::MAGIC).ok_or(Errno(ENOEXEC))?;
        let skipped = start % PAGE;
        // SAFETY: the kernel picks a free address, and the mapping is never removed or written.
        let list = unsafe {
            let mapping = syscall!(
                __NR_mmap,
                0,
                skipped + length,
                PROT_READ,
                MAP_PRIVATE,
                file.0,
                start - skipped
            )?;
            core::slice::from_raw_parts((mapping + skipped) as *const u8, length as usize)
        };
        let name_start =
            launcher.bytes.iter().rposition(|byte| *byte == b'/').map_or(0, |slash| slash + 1);
        Ok(Self { list: Some(list), folder: Path::EMPTY.joined(&launcher.bytes[..name_start])? })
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
        let mut modules_seen = 0_usize;
        manifest::records(self.list.unwrap_or_default()).filter_map(move |(kind, content)| {
            modules_seen += usize::from(kind == Kind::Module);
            let text = CStr::from_bytes_until_nul(content).ok().filter(|_| kind == wanted)?;
            Some((modules_seen.checked_sub(1)?, text))
        })
    }

    pub fn module_marked(&self, mark: Kind) -> Option<ModuleIndex> {
        self.all(mark).next().map(|(module, _)| module)
    }

    pub fn original(&self, module: ModuleIndex) -> &'static CStr {
        self.all(Kind::Original).find(|(of, _)| *of == module).map_or(c"", |(_, path)| path)
    }

    /// The absolute path in a module's record of this kind.
    pub fn path(&self, module: ModuleIndex, kind: Kind) -> Option<Path> {
        let path = self.all(kind).find(|(of, _)| *of == module)?.1.to_bytes();
        if path.starts_with(b"/") { Path::EMPTY } else { self.folder.clone() }.joined(path).ok()
    }
}
