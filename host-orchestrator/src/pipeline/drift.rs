//! Drift events, as `harden --drift` and `nightly` add them to a profile.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use cfx_formats::drift::{Drift, LogError};
use cfx_formats::profile::{ModuleProfile, Profile, sha256_hex};

use super::plan::Plan;
use crate::terminal::progress;

/// A full log takes 0.5 MiB, and as JSON 2 MiB.
const LARGEST_FILE: u64 = 64 << 20;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot read {path}: {cause}; give a hardened folder, or its drift.log. `cfxctl drift --workload FILE` has the drift of guests"
    )]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{0} is too large for a drift log")]
    TooLarge(PathBuf),
    #[error("{path}: {cause}")]
    Malformed { path: PathBuf, cause: LogError },
    #[error("the drift in {0} is for other files than those being hardened; leave it out")]
    OtherBytes(PathBuf),
}

/// The events of one `--drift` option, or of the fleet.
pub struct Events {
    pub path: Option<PathBuf>,
    pub drift: Drift,
}

impl Events {
    pub fn load(source: &Path) -> Result<Self, Error> {
        let path = if source.is_dir() { source.join(Drift::LOG_NAME) } else { source.into() };
        let mut bytes = Vec::new();
        let read =
            fs::File::open(&path).and_then(|it| it.take(LARGEST_FILE).read_to_end(&mut bytes));
        match read {
            Err(cause) => Err(Error::Unreadable { path, cause }),
            Ok(length) if length as u64 == LARGEST_FILE => Err(Error::TooLarge(path)),
            Ok(_) => match Drift::parse(&bytes) {
                Ok(drift) => Ok(Self { path: Some(path), drift }),
                Err(cause) => Err(Error::Malformed { path, cause }),
            },
        }
    }

    /// These may all be for an image that has since been replaced.
    pub fn of_fleet(drift: Drift) -> Self {
        Self { path: None, drift }
    }

    pub fn load_all(sources: &[PathBuf]) -> Result<Vec<Self>, Error> {
        sources.iter().map(|source| Self::load(source)).collect()
    }

    /// Addresses mean nothing in other bytes, so a module that has changed since is passed over.
    pub fn add_to(&self, profile: &mut Profile, plan: &Plan) -> Result<(), Error> {
        let mut stale = Vec::new();
        for events in &self.drift.modules {
            let is_it = |module: &ModuleProfile| module.sha256 == events.sha256;
            let is_planned = || {
                plan.modules.contains_key(&events.path)
                    && plan.root.read(&events.path).is_ok_and(|it| sha256_hex(&it) == events.sha256)
            };
            if !profile.modules.iter().any(is_it) && is_planned() {
                let (path, sha256) = (events.path.clone(), events.sha256.clone());
                profile.modules.push(ModuleProfile { path, sha256, ..ModuleProfile::default() });
                profile.modules.sort_by(|one, other| one.path.cmp(&other.path));
            }
            let mut copies = profile.modules.iter_mut().filter(|module| is_it(module)).peekable();
            if copies.peek().is_none() {
                stale.push(events.path.display());
            }
            copies.for_each(|it| it.drift.extend(events.addresses.union(&events.protected)));
        }
        if let Some(path) = &self.path
            && !stale.is_empty()
            && stale.len() == self.drift.modules.len()
        {
            return Err(Error::OtherBytes(path.clone()));
        }
        for module in stale {
            progress::line(format_args!(
                "Leaving out the drift in {module}, which has changed or is no longer used"
            ));
        }
        Ok(())
    }
}
