//! The record of each production guest.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use cfx_formats::document::Document;
use cfx_formats::enrollment::Health;
use cfx_formats::kernel::RegisterProtection;
use cfx_formats::production::Condition;
use rusqlite::Row;
use serde::{Deserialize, Serialize};

use super::{State, files, json, json_in, key, now, path_in};
use crate::fleet::Error;
use crate::fleet::launch::Launch;
use crate::hosts::Handle;

/// A copy of the handle, by which another state can adopt the guest.
const HANDLE: &str = "handle.json";

const SELECT: &str =
    "SELECT name, workload, revision, handle, launch, observed, values_hash FROM guests";

#[derive(Clone, Debug)]
pub struct GuestRecord {
    pub name: String,
    pub workload: PathBuf,
    /// The one that it was last told to start.
    pub revision: Option<i64>,
    /// The keyed hash of the values of the files that went with it, if that is known.
    pub values: Option<String>,
    pub handle: Handle,
    pub launch: Launch,
    pub observed: Observation,
}

impl GuestRecord {
    /// For a guest that has no release yet.
    pub fn new(name: &str, workload: &Path, handle: Handle, launch: Launch) -> Self {
        let (name, workload, observed) = (name.into(), workload.into(), Observation::starting());
        Self { name, workload, revision: None, values: None, handle, launch, observed }
    }
}

/// What was last learnt of a guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Observation {
    pub health: Health,
    pub detail: Option<String>,
    /// Absent unless the guest was attested and reached.
    pub registers: Option<RegisterProtection>,
    pub restarts: u32,
    pub drift_events: usize,
    /// In seconds since 1970.
    pub at: u64,
}

impl Observation {
    pub fn starting() -> Self {
        Self {
            health: Health::Starting,
            detail: None,
            registers: None,
            restarts: 0,
            drift_events: 0,
            at: now(),
        }
    }

    pub fn of(health: Health, detail: &str) -> Self {
        Self { health, detail: Some(detail.into()), ..Self::starting() }
    }

    pub fn reported(condition: &Condition, drift_events: usize) -> Self {
        let Condition { health, detail, restarts, registers, last_failure, .. } = condition.clone();
        // A workload that keeps failing spends most of its time starting.
        let (health, detail) = match (health, last_failure) {
            (Health::Starting, Some(why)) => {
                (Health::Unhealthy, Some(format!("starting again: {why}")))
            }
            (Health::Healthy, Some(why)) if detail.is_none() => {
                (health, Some(format!("last restarted because {why}")))
            }
            _ => (health, detail),
        };
        Self {
            health,
            detail,
            registers: Some(registers),
            restarts,
            drift_events,
            ..Self::starting()
        }
    }
}

impl Document for Handle {
    const KIND: &'static str = "guest handle";
    const VERSION: u32 = 1;
}

pub fn check_name(name: &str) -> Result<(), Error> {
    let is_allowed = |it: char| it.is_ascii_alphanumeric() || ['.', '-', '_'].contains(&it);
    let starts_well = name.starts_with(|first: char| first.is_ascii_alphanumeric());
    if !starts_well || name.len() > 63 || !name.chars().all(is_allowed) {
        return Err(Error::BadName(name.into()));
    }
    Ok(())
}

impl State {
    pub fn guest_folder(&self, name: &str) -> PathBuf {
        self.folder.join("guests").join(name)
    }

    pub fn handle_file(&self, name: &str) -> PathBuf {
        self.guest_folder(name).join(HANDLE)
    }

    /// Whether a guest or a volume depends on the operator's key.
    pub fn is_in_use(&self) -> Result<bool, Error> {
        let is_recorded = self.database.prepare("SELECT 1 FROM guests")?.exists([])?;
        Ok(is_recorded || !self.strays()?.is_empty() || !self.volumes(None)?.is_empty())
    }

    /// The guests that have a handle and no record, which the database has therefore lost.
    pub fn strays(&self) -> Result<Vec<String>, Error> {
        let recorded: BTreeSet<String> =
            self.rows("SELECT name FROM guests", [], |row| row.get(0))?;
        let mut strays = Vec::new();
        for folder in files::entries(&self.folder.join("guests"))? {
            let name = folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
            if !recorded.contains(&name) && self.is_stray(&name)? {
                strays.push(name);
            }
        }
        strays.sort();
        Ok(strays)
    }

    /// Fails if the database has lost a guest.
    pub fn check_whole(&self) -> Result<(), Error> {
        let strays = self.strays()?;
        if strays.is_empty() { Ok(()) } else { Err(Error::Strays(strays)) }
    }

    /// Whoever adds or removes a guest holds its lock while the two disagree.
    fn is_stray(&self, name: &str) -> Result<bool, Error> {
        let is_unrecorded =
            || Ok(self.handle_file(name).exists() && self.find_guest(name)?.is_none());
        if is_unrecorded()? {
            self.try_guest(name)?.map_or(Ok(false), |_lock| is_unrecorded())
        } else {
            Ok(false)
        }
    }

    pub fn find_guest(&self, name: &str) -> Result<Option<GuestRecord>, Error> {
        Ok(self.rows::<_, Vec<_>>(&format!("{SELECT} WHERE name = ?"), [name], read)?.pop())
    }

    pub fn guest(&self, name: &str) -> Result<GuestRecord, Error> {
        check_name(name)?;
        match self.find_guest(name)? {
            Some(guest) => Ok(guest),
            None if self.is_stray(name)? => Err(Error::Strays(vec![name.into()])),
            None => Err(Error::Unknown(name.into())),
        }
    }

    /// Sorted by name.
    pub fn guests(&self, workload: Option<&Path>) -> Result<Vec<GuestRecord>, Error> {
        let query = format!("{SELECT} WHERE ?1 IS NULL OR workload = ?1 ORDER BY name");
        self.rows(&query, [workload.map(key)], read)
    }

    pub fn workloads(&self) -> Result<Vec<PathBuf>, Error> {
        self.rows("SELECT DISTINCT workload FROM guests ORDER BY 1", [], |row| path_in(row, 0))
    }

    pub fn save_guest(&self, guest: &GuestRecord) -> Result<(), Error> {
        // A pod announces itself again, so it needs no copy of its handle.
        if !guest.handle.is_pod() {
            let folder = self.guest_folder(&guest.name);
            fs::create_dir_all(&folder).map_err(Error::at(&folder))?;
            files::write(&folder.join(HANDLE), &guest.handle.to_json()?)?;
        }
        self.record_guest(guest)
    }

    /// Leaves the guest's folder alone.
    pub fn record_guest(&self, guest: &GuestRecord) -> Result<(), Error> {
        let GuestRecord { name, workload, revision, values, handle, launch, observed } = guest;
        let query = "INSERT INTO guests VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7) ON CONFLICT DO UPDATE \
             SET workload = ?2, revision = ?3, handle = ?4, launch = ?5, observed = ?6, values_hash = ?7";
        let mut row = vec![name.clone().into(), key(workload).to_vec().into(), (*revision).into()];
        row.extend([json(handle)?, json(launch)?, json(observed)?].map(Into::into));
        row.push(values.clone().into());
        self.write(query, row)
    }

    pub fn forget_guest(&self, name: &str) -> Result<(), Error> {
        self.write("DELETE FROM guests WHERE name = ?", vec![name.to_owned().into()])?;
        let folder = self.guest_folder(name);
        if folder.exists() {
            fs::remove_dir_all(&folder).map_err(Error::at(&folder))
        } else {
            Ok(())
        }
    }
}

fn read(row: &Row) -> rusqlite::Result<GuestRecord> {
    Ok(GuestRecord {
        name: row.get(0)?,
        workload: path_in(row, 1)?,
        revision: row.get(2)?,
        values: row.get(6)?,
        handle: json_in(row, 3)?,
        launch: json_in(row, 4)?,
        observed: json_in(row, 5)?,
    })
}
