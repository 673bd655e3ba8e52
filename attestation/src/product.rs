//! The processor generations, and the two kinds of key that sign their reports.

use std::fmt;
use std::str::FromStr;

use crate::encoding::{self, hex_array};

#[derive(Debug, thiserror::Error)]
#[error("no such product; cfx knows Milan, Genoa and Turin")]
pub struct UnknownProduct;

/// Each has a root of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Product {
    Milan,
    /// Includes Bergamo and Siena.
    Genoa,
    Turin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cpuid {
    pub family: u8,
    pub model: u8,
    pub stepping: u8,
}

impl fmt::Display for Cpuid {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let Self { family, model, stepping } = self;
        write!(formatter, "family {family:#x}, model {model:#x}, stepping {stepping}")
    }
}

impl Product {
    pub const ALL: [Self; 3] = [Self::Milan, Self::Genoa, Self::Turin];

    pub fn of_cpuid(cpuid: Cpuid) -> Option<Self> {
        match (cpuid.family, cpuid.model) {
            (0x19, 0x00..=0x0f) => Some(Self::Milan),
            (0x19, 0x10..=0x1f | 0xa0..=0xaf) => Some(Self::Genoa),
            (0x1a, 0x00..=0x1f) => Some(Self::Turin),
            _ => None,
        }
    }

    /// How much of a report's chip id a VCEK names. The rest is zero.
    pub fn chip_id_bytes(self) -> usize {
        if self == Self::Turin { SHORT_CHIP_ID } else { 64 }
    }
}

const SHORT_CHIP_ID: usize = 8;

/// Padded with zeros, as in a report. As text it is hex, without the padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChipId(pub [u8; 64]);

impl ChipId {
    /// Whether it is a Turin's.
    pub fn is_short(&self) -> bool {
        self.0[SHORT_CHIP_ID..].iter().all(|byte| *byte == 0)
    }
}

impl fmt::Display for ChipId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let used = if self.is_short() { &self.0[..SHORT_CHIP_ID] } else { &self.0 };
        formatter.write_str(&hex::encode(used))
    }
}

impl FromStr for ChipId {
    type Err = encoding::Error;

    fn from_str(text: &str) -> Result<Self, encoding::Error> {
        let Ok(short) = hex_array::<SHORT_CHIP_ID>(text) else { return hex_array(text).map(Self) };
        Ok(Self(std::array::from_fn(|index| short.get(index).copied().unwrap_or(0))))
    }
}

impl fmt::Display for Product {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        fmt::Debug::fmt(self, formatter)
    }
}

impl FromStr for Product {
    type Err = UnknownProduct;

    /// Also takes a name with its stepping, as certificates have it: `Milan-B0`.
    fn from_str(name: &str) -> Result<Self, UnknownProduct> {
        match name.split('-').next().unwrap_or(name).to_ascii_lowercase().as_str() {
            "milan" => Ok(Self::Milan),
            "genoa" | "bergamo" | "siena" => Ok(Self::Genoa),
            "turin" => Ok(Self::Turin),
            _ => Err(UnknownProduct),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// Belongs to one chip. The ASK signs it.
    Vcek,
    /// Belongs to a cloud provider, which loads it into its chips. The ASVK signs it.
    Vlek,
}

impl KeyKind {
    pub fn signer(self) -> &'static str {
        match self {
            Self::Vcek => "ASK",
            Self::Vlek => "ASVK",
        }
    }

    /// The common name of the ASK or ASVK.
    pub fn signer_name(self, product: Product) -> String {
        match self {
            Self::Vcek => format!("SEV-{product}"),
            Self::Vlek => format!("SEV-VLEK-{product}"),
        }
    }
}

impl fmt::Display for KeyKind {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Vcek => "VCEK",
            Self::Vlek => "VLEK",
        })
    }
}
