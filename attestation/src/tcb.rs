//! The trusted computing base: the patch levels of a chip's firmware and microcode.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::product::Product;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0:?} is not PART=LEVEL with a level from 0 to 255, such as snp=24")]
    Syntax(String),
    #[error("no part is called {0:?}; there are fmc, bootloader, tee, snp and microcode")]
    UnknownPart(String),
    #[error("{0} is given twice")]
    Twice(&'static str),
}

/// One component, and what each of AMD's interfaces calls it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Part {
    /// Its byte in a report's TCB on Turin. Parts sort by it.
    turin_byte: usize,
    earlier_byte: Option<usize>,
    name: &'static str,
    /// Its certificate extension, below AMD's arc.
    pub extension: &'static str,
    /// Its parameter at the key server.
    pub parameter: &'static str,
}

impl Part {
    pub const SNP: Self = Self::new(3, Some(6), "snp", "3.3", "snpSPL");
    pub const MICROCODE: Self = Self::new(7, Some(7), "microcode", "3.8", "ucodeSPL");
    const ALL: [Self; 5] = [
        Self::new(0, None, "fmc", "3.9", "fmcSPL"),
        Self::new(1, Some(0), "bootloader", "3.1", "blSPL"),
        Self::new(2, Some(1), "tee", "3.2", "teeSPL"),
        Self::SNP,
        Self::MICROCODE,
    ];

    const fn new(
        turin_byte: usize,
        earlier_byte: Option<usize>,
        name: &'static str,
        extension: &'static str,
        parameter: &'static str,
    ) -> Self {
        Self { turin_byte, earlier_byte, name, extension, parameter }
    }

    fn byte(self, product: Product) -> Option<usize> {
        if product == Product::Turin { Some(self.turin_byte) } else { self.earlier_byte }
    }
}

/// Levels by part. A floor may leave parts out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tcb(BTreeMap<Part, u8>);

impl Tcb {
    /// Reads the eight bytes of a report.
    pub fn decode(bytes: [u8; 8], product: Product) -> Self {
        Self::collect(product, |part| Some(bytes[part.byte(product)?]))
    }

    /// The parts that `product` has and for which `level` gives a value.
    pub(crate) fn collect(product: Product, level: impl Fn(Part) -> Option<u8>) -> Self {
        let parts = Part::ALL.into_iter().filter(|part| part.byte(product).is_some());
        Self(parts.filter_map(|part| Some((part, level(part)?))).collect())
    }

    pub(crate) fn levels(&self) -> impl Iterator<Item = (Part, u8)> {
        self.0.iter().map(|(part, level)| (*part, *level))
    }

    /// Parts are independent: a newer microcode does not make up for an older firmware. A part
    /// that this product lacks is below any floor, which was then meant for another product.
    pub fn reaches(&self, floor: &Self) -> bool {
        floor.levels().all(|(part, least)| self.0.get(&part).is_some_and(|level| *level >= least))
    }

    pub(crate) fn has(&self, part: Part) -> bool {
        self.0.contains_key(&part)
    }

    /// Each part that `other` has is taken from there.
    pub(crate) fn overridden_by(&self, other: &Self) -> Self {
        Self(self.levels().chain(other.levels()).collect())
    }

    /// The highest floor that both reach.
    pub(crate) fn lowest(&self, other: &Self) -> Self {
        let lower = |(part, level): (Part, u8)| Some((part, level.min(*other.0.get(&part)?)));
        Self(self.levels().filter_map(lower).collect())
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let levels: Vec<_> = self.levels().map(|(it, at)| format!("{}={at}", it.name)).collect();
        formatter.write_str(&if levels.is_empty() { "no levels".into() } else { levels.join(",") })
    }
}

impl FromStr for Tcb {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut levels = BTreeMap::new();
        for item in text.split(',').map(str::trim) {
            let malformed = || Error::Syntax(item.into());
            let (name, level) = item.split_once('=').ok_or_else(malformed)?;
            let part = Part::ALL.into_iter().find(|it| it.name.eq_ignore_ascii_case(name.trim()));
            let part = part.ok_or_else(|| Error::UnknownPart(name.trim().into()))?;
            if levels.insert(part, level.trim().parse().map_err(|_| malformed())?).is_some() {
                return Err(Error::Twice(part.name));
            }
        }
        Ok(Self(levels))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BYTES: [u8; 8] = [10, 11, 12, 13, 14, 15, 16, 17];

    #[test]
    fn turin_has_its_own_layout() {
        let [milan, genoa, turin] = Product::ALL.map(|it| Tcb::decode(BYTES, it).to_string());
        assert_eq!(milan, "bootloader=10,tee=11,snp=16,microcode=17");
        assert_eq!(genoa, milan);
        assert_eq!(turin, "fmc=10,bootloader=11,tee=12,snp=13,microcode=17");
    }

    #[test]
    fn a_floor_holds_part_by_part() {
        let reaches = |it: &str| Tcb::decode(BYTES, Product::Milan).reaches(&it.parse().unwrap());
        assert!(reaches("snp=16") && reaches(" SNP = 15, microcode=17"));
        assert!(!reaches("snp=17") && !reaches("microcode=0,bootloader=11") && !reaches("fmc=0"));
    }

    #[test]
    fn a_mistyped_floor_is_refused() {
        for text in ["", "snp", "snp=256", "snp=-1", "spn=1", "snp=1,snp=2", "snp=1,"] {
            assert!(text.parse::<Tcb>().is_err(), "{text}");
        }
    }
}
