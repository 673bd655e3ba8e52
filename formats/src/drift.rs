//! Where unprofiled code has loaded masked data: modules and addresses, never data.

use std::collections::BTreeSet;
use std::mem::offset_of;
use std::path::PathBuf;

use cfx_abi::drift::{Event, Header, MAGIC, SLOTS_END, SLOTS_START};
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModuleDrift {
    /// The original file, and its hash.
    pub path: PathBuf,
    pub sha256: String,
    /// The instructions that were recorded, by virtual address.
    #[serde(default)]
    pub addresses: BTreeSet<u64>,
    /// Those of earlier builds, which this one protects and so does not record.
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
    #[error("the drift log has format version {0}, and this cfx reads version 1")]
    Version(u8),
    #[error("the drift log is damaged: an event names no module")]
    UnknownModule,
    #[error(transparent)]
    Document(#[from] DocumentError),
}

impl Drift {
    pub const LOG_NAME: &str = "drift.log";

    /// A log with no events, for launchers that have these modules in this order.
    pub fn empty_log(modules: Vec<ModuleDrift>) -> Result<Vec<u8>, DocumentError> {
        let mut log = MAGIC.to_le_bytes().to_vec();
        log.resize(SLOTS_END, 0);
        log.extend(Self { modules, ..Self::default() }.to_json()?);
        Ok(log)
    }

    /// Reads a log, or the JSON that was made of one. Modules that have no drift are left out.
    pub fn parse(bytes: &[u8]) -> Result<Self, LogError> {
        let [name @ .., version] = MAGIC.to_le_bytes();
        let mut drift = match bytes.strip_prefix(&name) {
            Some([found, ..]) if *found != version => return Err(LogError::Version(*found)),
            Some(_) => Self::from_log(bytes)?,
            None => Self::from_json(bytes)?,
        };
        drift.modules.retain(|it| !it.addresses.is_empty() || !it.protected.is_empty());
        Ok(drift)
    }

    fn from_log(log: &[u8]) -> Result<Self, LogError> {
        let (words, json) = log.split_at_checked(SLOTS_END).ok_or(LogError::Truncated)?;
        let words: Vec<u64> = words.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let mut drift = Self {
            starts: words[offset_of!(Header, starts) / 8],
            lost: words[offset_of!(Header, lost) / 8],
            ..Self::from_json(json)?
        };
        for event in words[SLOTS_START / 8..].iter().copied().filter_map(Event::from_word) {
            let module = drift.modules.get_mut(event.module as usize);
            module.ok_or(LogError::UnknownModule)?.addresses.insert(event.address.into());
        }
        Ok(drift)
    }

    pub fn event_count(&self) -> usize {
        self.modules.iter().map(|module| module.addresses.len()).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_with(event: Event) -> Vec<u8> {
        let module = |path: &str, protected: &[u64]| ModuleDrift {
            path: path.into(),
            sha256: path.into(),
            addresses: BTreeSet::new(),
            protected: protected.iter().copied().collect(),
        };
        let modules = vec![module("/a", &[]), module("/b", &[]), module("/c", &[7])];
        let mut log = Drift::empty_log(modules).unwrap();
        let slot = SLOTS_START + 8 * event.slots().start;
        log[slot..slot + 8].copy_from_slice(&event.to_word().to_le_bytes());
        log
    }

    #[test]
    fn a_log_and_its_json_read_alike() {
        let drift = Drift::parse(&log_with(Event { module: 0, address: 0 })).unwrap();
        let [a, c] = &drift.modules[..] else { panic!("{drift:?}") };
        assert_eq!((a.path.to_str(), &a.addresses), (Some("/a"), &[0].into()));
        assert_eq!((c.addresses.len(), &c.protected), (0, &[7].into()));
        assert_eq!(Drift::parse(&drift.to_json().unwrap()).unwrap(), drift);
    }

    #[test]
    fn a_damaged_log_is_refused() {
        let mut log = log_with(Event { module: 3, address: 8 });
        assert!(matches!(Drift::parse(&log), Err(LogError::UnknownModule)));
        assert!(matches!(Drift::parse(&log[..4096]), Err(LogError::Truncated)));
        assert!(matches!(Drift::parse(&log[..SLOTS_END + 9]), Err(LogError::Document(_))));
        log[7] = 2;
        assert!(matches!(Drift::parse(&log), Err(LogError::Version(2))));
    }
}
