//! Addresses by name, from `System.map` or `nm`.

use anyhow::{Context, Result};

/// Sorted by address.
pub struct Symbols(Vec<(u64, String)>);

impl Symbols {
    pub fn parse(listing: &str) -> Self {
        let symbol = |line: &str| {
            let mut fields = line.split(' ');
            Some((u64::from_str_radix(fields.next()?, 16).ok()?, fields.nth(1)?.to_owned()))
        };
        let mut symbols: Vec<_> = listing.lines().filter_map(symbol).collect();
        symbols.sort();
        Self(symbols)
    }

    pub fn address(&self, name: &str) -> Result<u64> {
        let found = self.0.iter().find(|symbol| symbol.1 == name);
        Ok(found.with_context(|| format!("there is no symbol {name}"))?.0)
    }

    pub fn addresses(&self, names: &[&str]) -> Result<Vec<u64>> {
        names.iter().map(|name| self.address(name)).collect()
    }

    /// `name+offset`, for messages.
    pub fn describe(&self, address: u64) -> String {
        match self.0[..self.0.partition_point(|symbol| symbol.0 <= address)].last() {
            Some((start, name)) => format!("{name}+{:#x}", address - start),
            None => format!("{address:#x}"),
        }
    }
}
