//! What the taint analysis saw: addresses and counts, and no data but the bounds of secret indices.

use std::collections::BTreeSet;
use std::collections::btree_map::{BTreeMap, Entry};
use std::path::PathBuf;

use cfx_abi::cpuid::{Features, WORD_COUNT};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::closing::{DependenceKind, Spared};
use crate::dependence::Dependences;
use crate::document::Document;

#[derive(Debug, thiserror::Error)]
pub enum MergeError {
    #[error("the profiles were made for different versions of {}", .0.display())]
    OtherBytes(PathBuf),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    /// The `cfx_abi::cpuid::Features` that the program was shown.
    pub cpu_features: [u32; WORD_COUNT],
    /// Every ELF file that was mapped executable, sorted by path.
    pub modules: Vec<ModuleProfile>,
}

impl Document for Profile {
    const KIND: &'static str = "profile";
    const VERSION: u32 = 1;
}

impl Profile {
    /// Adds the runs that `other` describes. On an error, `self` is unchanged.
    pub fn merge(&mut self, other: &Self) -> Result<(), MergeError> {
        let mut merged = BTreeMap::<&PathBuf, ModuleProfile>::new();
        for module in self.modules.iter().chain(&other.modules) {
            match merged.entry(&module.path) {
                Entry::Vacant(entry) => drop(entry.insert(module.clone())),
                Entry::Occupied(mut entry) => entry.get_mut().merge(module)?,
            }
        }
        self.modules = merged.into_values().collect();
        self.cpu_features =
            Features(self.cpu_features).intersection(&Features(other.cpu_features)).0;
        Ok(())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleProfile {
    /// Absolute and free of symbolic links, as the program sees it.
    pub path: PathBuf,
    /// The [`sha256_hex`] of the file that the sites describe.
    pub sha256: String,
    /// Whether a process was started from this file.
    pub program: bool,
    /// Whether such a process held a secret, in this module or another.
    pub program_held_secrets: bool,
    /// Every executed instruction that touches memory, by its virtual address in the ELF file.
    pub sites: BTreeMap<u64, Site>,
    /// Instructions at which a hardened run was in slow code. Their functions get optimized code.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub drift: BTreeSet<u64>,
    /// The instructions whose branch, address or latency depended on a secret.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub dependences: Dependences,
    /// Those of them that are not to be closed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub spared: BTreeMap<u64, BTreeMap<DependenceKind, Spared>>,
}

impl ModuleProfile {
    fn merge(&mut self, other: &Self) -> Result<(), MergeError> {
        if self.sha256 != other.sha256 {
            return Err(MergeError::OtherBytes(other.path.clone()));
        }
        self.program |= other.program;
        self.program_held_secrets |= other.program_held_secrets;
        self.drift.extend(&other.drift);
        self.merge_spared(other);
        for (address, site) in &other.sites {
            self.sites.entry(*address).or_default().merge(site);
        }
        for (address, dependence) in &other.dependences {
            self.dependences.entry(*address).or_default().merge(dependence);
        }
        Ok(())
    }
}

/// How often one instruction did each thing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Site {
    #[serde(skip_serializing_if = "is_zero")]
    pub executions: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub secret_loads: u64,
    #[serde(skip_serializing_if = "is_zero")]
    pub secret_stores: u64,
    /// Stores that replaced at least one secret byte, whatever they stored.
    #[serde(skip_serializing_if = "is_zero")]
    pub secret_overwrites: u64,
    /// Stores that covered part of an aligned 32-bit word whose other bytes held a secret.
    #[serde(skip_serializing_if = "is_zero")]
    pub splits32: u64,
    /// The same for 64 bits.
    #[serde(skip_serializing_if = "is_zero")]
    pub splits64: u64,
}

impl Site {
    pub fn merge(&mut self, other: &Self) {
        self.executions = self.executions.saturating_add(other.executions);
        self.secret_loads = self.secret_loads.saturating_add(other.secret_loads);
        self.secret_stores = self.secret_stores.saturating_add(other.secret_stores);
        self.secret_overwrites = self.secret_overwrites.saturating_add(other.secret_overwrites);
        self.splits32 = self.splits32.saturating_add(other.splits32);
        self.splits64 = self.splits64.saturating_add(other.splits64);
    }
}

fn is_zero(count: &u64) -> bool {
    *count == 0
}

pub fn sha256_hex(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn profile(modules: &[(&str, &str, u64)]) -> Profile {
        let site = Site { executions: 2, secret_stores: 1, ..Site::default() };
        let module = |&(path, sha256, address): &(&str, &str, u64)| ModuleProfile {
            path: path.into(),
            sha256: sha256.into(),
            sites: [(address, site)].into(),
            ..ModuleProfile::default()
        };
        Profile { cpu_features: [0b110; WORD_COUNT], modules: modules.iter().map(module).collect() }
    }

    #[test]
    fn merging_adds_counts_and_keeps_the_common_features() {
        let mut first = profile(&[("/b", "1", 8), ("/c", "2", 8)]);
        let mut second = profile(&[("/a", "0", 8), ("/b", "1", 8), ("/c", "2", 16)]);
        second.cpu_features = [0b011; WORD_COUNT];
        second.modules[1].program = true;
        first.merge(&second).unwrap();

        assert_eq!(first.cpu_features, [0b010; WORD_COUNT]);
        let [a, b, c] = &first.modules[..] else { panic!("{first:?}") };
        assert_eq!(a, &second.modules[0]);
        assert!(b.program);
        assert_eq!(b.sites[&8], Site { executions: 4, secret_stores: 2, ..Site::default() });
        assert_eq!(c.sites.keys().collect::<Vec<_>>(), [&8, &16]);
    }

    #[test]
    fn one_path_with_two_hashes_is_refused_and_changes_nothing() {
        let mut first = profile(&[("/a", "0", 8), ("/b", "1", 8)]);
        let before = first.clone();
        let error = first.merge(&profile(&[("/a", "0", 8), ("/b", "2", 8)])).unwrap_err();
        assert_eq!(error.to_string(), "the profiles were made for different versions of /b");
        assert_eq!(first, before);
    }

    #[test]
    fn a_profile_survives_json() {
        let profile = profile(&[("/a", "0", 8)]);
        assert_eq!(Profile::from_json(&profile.to_json().unwrap()).unwrap(), profile);
    }
}
