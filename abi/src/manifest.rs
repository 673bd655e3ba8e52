//! What a launcher knows of its program: a list of records in the launcher's last segment.
//!
//! A record is a kind byte, a 16-bit length, that many bytes and a NUL. [`MAGIC`] follows the list.

pub const MAGIC: u64 = u64::from_le_bytes(*b"cfxlist\x01");

/// Relative paths start from the launcher's folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The words of a `cpuid::Features`.
    CpuFeatures,
    /// The path of a hardened file. The kinds below describe the latest module.
    Module,
    /// A path at which the original is found. The canonical one comes first.
    Original,
    /// The launcher to run in place of this program.
    Launcher,
    /// This module is the program to start.
    IsProgram,
    /// This module is the program's loader.
    IsInterpreter,
    /// With the program: the path of the file that records drift.
    DriftLog,
    /// The path of a secret file or folder. This kind and those below describe no module.
    SecretFile,
    /// The local address of a socket whose input is secret: a path, `@NAME` or `tcp:PORT`.
    SecretSocket,
    /// The number of an inherited descriptor, in decimal.
    SecretDescriptor,
    /// The name of an environment variable.
    SecretVariable,
    SecretRandomness,
    /// Keys may lie anywhere, so input is secret unless it is known to be public.
    SecretUnlessPublic,
    PublicFile,
    PublicDescriptor,
    /// The place of an argument that names a public file: its position in decimal, the option before it if
    /// there is one, and what comes before the path within it. A NUL follows each but the last.
    PublicArgument,
}

impl Kind {
    const ALL: [Self; 16] = [
        Self::CpuFeatures,
        Self::Module,
        Self::Original,
        Self::Launcher,
        Self::IsProgram,
        Self::IsInterpreter,
        Self::DriftLog,
        Self::SecretFile,
        Self::SecretSocket,
        Self::SecretDescriptor,
        Self::SecretVariable,
        Self::SecretRandomness,
        Self::SecretUnlessPublic,
        Self::PublicFile,
        Self::PublicDescriptor,
        Self::PublicArgument,
    ];
}

/// The bytes of one record, or `None` if `content` is too long.
pub fn record(kind: Kind, content: &[u8]) -> Option<impl Iterator<Item = u8>> {
    let length = u16::try_from(content.len()).ok()?.to_le_bytes();
    Some([kind as u8].into_iter().chain(length).chain(content.iter().copied()).chain([0]))
}

/// Each record's kind and content. The content includes the final NUL.
pub fn records(mut list: &[u8]) -> impl Iterator<Item = (Kind, &[u8])> {
    core::iter::from_fn(move || {
        let (&[kind, low, high], rest) = list.split_first_chunk()?;
        let (content, rest) =
            rest.split_at_checked(usize::from(u16::from_le_bytes([low, high])) + 1)?;
        list = rest;
        Some((*Kind::ALL.get(usize::from(kind))?, content))
    })
}
