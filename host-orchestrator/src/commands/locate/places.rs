//! The ways in which an operator meets an address.

use std::ops::Range;

use cfx_abi::layout::{SHADOW, SHADOW_BASE};

#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    /// A run-time address.
    Address(u64),
    /// The same, with the mapping that holds it.
    Mapped(u64, Mapping),
    /// A virtual address of a hardened file or its original.
    InFile(String, u64),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    pub addresses: Range<u64>,
    /// Where in the file it starts. Older kernels do not log that.
    pub offset: Option<u64>,
    /// A path, or only its last part.
    pub file: String,
}

impl Place {
    pub fn parse(text: &str) -> Option<Self> {
        let in_file = || {
            // `backtrace_symbols` writes `FILE(+0x12) [0x7f0012]`.
            let (file, offset) = text.split_once("(+").or_else(|| text.rsplit_once('+'))?;
            let offset = offset.split([')', ':']).next()?;
            Some(Self::InFile(file.trim().into(), hexadecimal(offset)?))
        };
        Self::of_kernel_line(text).or_else(|| hexadecimal(text).map(Self::Address)).or_else(in_file)
    }

    /// `... ip ADDRESS ... in NAME[OFFSET,START+SIZE]`, where a trap has `ip:` and old kernels no offset.
    pub fn of_kernel_line(line: &str) -> Option<Self> {
        let (_, rest) = line.rsplit_once(" ip ").or_else(|| line.rsplit_once(" ip:"))?;
        let address = hexadecimal(rest.split(' ').next()?)?;
        let Some((_, mapping)) = rest.split_once(" in ") else {
            return Some(Self::Mapped(address, Mapping::NONE));
        };
        let (file, numbers) = mapping.rsplit_once(']')?.0.rsplit_once('[')?;
        let (offset, range) =
            numbers.split_once(',').map_or((None, numbers), |it| (Some(it.0), it.1));
        let (start, size) = range.split_once('+')?;
        let start = hexadecimal(start)?;
        let addresses = start..start.checked_add(hexadecimal(size)?)?;
        // The offset that is logged is the address's own.
        let offset = match offset {
            Some(offset) => Some(hexadecimal(offset)?.checked_sub(address.checked_sub(start)?)?),
            None => None,
        };
        Some(Self::Mapped(address, Mapping { addresses, offset, file: file.into() }))
    }
}

impl Mapping {
    const NONE: Self = Self { addresses: 0..0, offset: None, file: String::new() };
}

/// A store reaches the mask before the data, so the kernel may have logged the mask's address.
pub fn accessed_address(kernel_line: &str) -> Option<u64> {
    let address = hexadecimal(kernel_line.rsplit_once("segfault at ")?.1.split(' ').next()?)?;
    Some(if SHADOW.contains(&address) { address - SHADOW_BASE } else { address })
}

pub fn hexadecimal(text: &str) -> Option<u64> {
    let text = text.trim();
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_understood() {
        let mapped = |offset| {
            let mapping = Mapping { addresses: 0xf000..0x11000, offset, file: "lib c++.so".into() };
            Some(Place::Mapped(0xf123, mapping))
        };
        let start = "[ 9.5] a ip b[7]: segfault at 8 ip 000000000000f123 sp 0000007ff0 error 6";
        for (text, place) in [
            (format!("{start} in lib c++.so[f000+2000]"), mapped(None)),
            (
                format!("{start} in lib c++.so[5123,f000+2000] likely on CPU 1"),
                mapped(Some(0x5000)),
            ),
            (
                "traps: a[7] trap divide error ip:f123 sp:7ff0 error:0 in lib c++.so[f000+2000]"
                    .into(),
                mapped(None),
            ),
            (start.into(), Some(Place::Mapped(0xf123, Mapping::NONE))),
            ("0xf123".into(), Some(Place::Address(0xf123))),
            ("libstdc++.so+0x1f".into(), Some(Place::InFile("libstdc++.so".into(), 0x1f))),
            ("/lib/a.so(+0x1f) [0xf01f]".into(), Some(Place::InFile("/lib/a.so".into(), 0x1f))),
            ("main".into(), None),
        ] {
            assert_eq!(Place::parse(&text), place, "{text}");
        }
    }
}
