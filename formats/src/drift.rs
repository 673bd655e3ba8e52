//! Where hardened programs ran in slow code, and how much: modules, addresses and counts, never data.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::offset_of;
use std::path::PathBuf;

use cfx_abi::drift::{COUNTS_END, Event, Header, MAGIC, SLOT_COUNT, SLOTS_END, SLOTS_START};
use serde::{Deserialize, Serialize};

use crate::document::{Document, DocumentError};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drift {
    /// How many hardened programs started with the log. With none, no events proves nothing.
    #[serde(default)]
    pub starts: u64,
    /// Events that the log had no room for.
    #[serde(default)]
    pub lost: u64,
    pub modules: Vec<ModuleDrift>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleDrift {
    /// The original file, and its hash.
    pub path: PathBuf,
    pub sha256: String,
    /// The instructions that were recorded, by virtual address.
    #[serde(default)]
    pub addresses: BTreeSet<u64>,
    /// For all but the [`Self::deviations`], how many instructions in slow code their samples stand for.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub instructions: BTreeMap<u64, u64>,
    /// Those of earlier builds, for which this one has optimized code.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub protected: BTreeSet<u64>,
}

impl Document for Drift {
    const KIND: &'static str = "drift log";
    const VERSION: u32 = 1;
}

#[derive(Debug, thiserror::Error)]
pub enum LogError {
    #[error("the drift log is cut short")]
    Truncated,
    #[error("the drift log has format version {0}, and this cfx reads versions 1 and 2")]
    Version(u8),
    #[error("the drift log is damaged: an event names no module")]
    UnknownModule,
    #[error(transparent)]
    Document(#[from] DocumentError),
}

impl Drift {
    pub const LOG_NAME: &str = "drift.log";

    /// Instructions in slow code. Fewer cost less than a second.
    pub const WORTH_A_BUILD: u64 = 100_000_000;

    /// A log with no events, for launchers that have these modules in this order.
    pub fn empty_log(modules: Vec<ModuleDrift>) -> Result<Vec<u8>, DocumentError> {
        let mut log = MAGIC.to_le_bytes().to_vec();
        log.resize(COUNTS_END, 0);
        log.extend(Self { modules, ..Self::default() }.to_json()?);
        Ok(log)
    }

    /// Reads a log, or the JSON that was made of one. Modules that have no drift are left out.
    pub fn parse(bytes: &[u8]) -> Result<Self, LogError> {
        let [name @ .., version] = MAGIC.to_le_bytes();
        let mut drift = match bytes.strip_prefix(&name) {
            Some([found, ..]) if *found == version => Self::from_log(bytes, COUNTS_END)?,
            Some([1, ..] | []) => Self::from_log(bytes, SLOTS_END)?,
            Some([found, ..]) => return Err(LogError::Version(*found)),
            None => Self::from_json(bytes)?,
        };
        drift.modules.retain(|it| !it.addresses.is_empty() || !it.protected.is_empty());
        Ok(drift)
    }

    /// The module names start at `end`.
    fn from_log(log: &[u8], end: usize) -> Result<Self, LogError> {
        let (words, json) = log.split_at_checked(end).ok_or(LogError::Truncated)?;
        let words: Vec<u64> = words.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let mut drift = Self {
            starts: words[offset_of!(Header, starts) / 8],
            lost: words[offset_of!(Header, lost) / 8],
            ..Self::from_json(json)?
        };
        let (slots, counts) = words[SLOTS_START / 8..].split_at(SLOT_COUNT);
        let events =
            slots.iter().enumerate().filter_map(|(at, &it)| Some((at, Event::from_word(it)?)));
        let mut events = Vec::from_iter(events);
        // A deviation outweighs a sample at the same address.
        events.sort_by_key(|(_, event)| event.is_deviation);
        for (slot, Event { module, address, is_deviation }) in events {
            let module = drift.modules.get_mut(module as usize).ok_or(LogError::UnknownModule)?;
            module.addresses.insert(address.into());
            match counts.get(slot).filter(|_| !is_deviation) {
                Some(&count) => module.instructions.insert(address.into(), count),
                None => module.instructions.remove(&address.into()),
            };
        }
        Ok(drift)
    }

    pub fn event_count(&self) -> usize {
        self.modules.iter().map(|module| module.addresses.len()).sum()
    }

    /// Those that ran in slow code at the recorded addresses.
    pub fn slow_instructions(&self) -> u64 {
        self.modules.iter().map(ModuleDrift::slow_instructions).fold(0, u64::saturating_add)
    }

    /// Whether hardening again would gain enough.
    pub fn matters(&self) -> bool {
        self.deviation_count() > 0 || self.slow_instructions() >= Self::WORTH_A_BUILD
    }

    pub fn deviation_count(&self) -> usize {
        self.modules.iter().flat_map(ModuleDrift::deviations).count()
    }
}

impl ModuleDrift {
    /// The events at which a channel was not closed. All those of a build without tags count as such.
    pub fn deviations(&self) -> impl Iterator<Item = u64> {
        self.addresses.iter().copied().filter(|address| !self.instructions.contains_key(address))
    }

    pub fn slow_instructions(&self) -> u64 {
        let counts = self.addresses.iter().filter_map(|address| self.instructions.get(address));
        counts.copied().fold(0, u64::saturating_add)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_with(event: Event) -> Vec<u8> {
        let module = |path: &str, protected: &[u64]| ModuleDrift {
            path: path.into(),
            sha256: path.into(),
            protected: protected.iter().copied().collect(),
            ..ModuleDrift::default()
        };
        let modules = vec![module("/a", &[]), module("/b", &[]), module("/c", &[7])];
        let mut log = Drift::empty_log(modules).unwrap();
        let slot = SLOTS_START + 8 * event.slots().start;
        log[slot..slot + 8].copy_from_slice(&event.to_word().to_le_bytes());
        log[slot + 8 * SLOT_COUNT] = 9;
        log
    }

    #[test]
    fn a_log_and_its_json_read_alike() {
        let drift =
            Drift::parse(&log_with(Event { module: 0, address: 0, is_deviation: false })).unwrap();
        let [a, c] = &drift.modules[..] else { panic!("{drift:?}") };
        assert_eq!((a.path.to_str(), &a.addresses), (Some("/a"), &[0].into()));
        assert_eq!((c.addresses.len(), &c.protected), (0, &[7].into()));
        assert_eq!(Drift::parse(&drift.to_json().unwrap()).unwrap(), drift);
    }

    #[test]
    fn only_slow_code_has_a_measure_and_a_first_version_log_has_none() {
        let measures = |log: &[u8]| {
            let drift = Drift::parse(log).unwrap();
            (drift.event_count(), drift.slow_instructions(), drift.deviation_count())
        };
        let [mut slow, deviation] = [false, true]
            .map(|is_deviation| log_with(Event { module: 1, address: 8, is_deviation }));
        assert_eq!([measures(&slow), measures(&deviation)], [(1, 9, 0), (1, 0, 1)]);
        slow.drain(SLOTS_END..COUNTS_END);
        slow[7] = 1;
        assert_eq!(measures(&slow), (1, 0, 1));
    }

    #[test]
    fn a_damaged_log_is_refused() {
        let mut log = log_with(Event { module: 3, address: 8, is_deviation: false });
        assert!(matches!(Drift::parse(&log), Err(LogError::UnknownModule)));
        assert!(matches!(Drift::parse(&log[..4096]), Err(LogError::Truncated)));
        assert!(matches!(Drift::parse(&log[..COUNTS_END + 9]), Err(LogError::Document(_))));
        log[7] = 3;
        assert!(matches!(Drift::parse(&log), Err(LogError::Version(3))));
    }
}
