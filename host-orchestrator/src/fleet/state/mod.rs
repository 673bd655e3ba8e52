//! The fleet's records: an SQLite database, and beside it a folder for each guest and each release.
//!
//! They hold no secret of a workload's, and none of its output.

mod batches;
mod drift;
pub mod files;
mod guests;
mod history;
mod locks;
mod offers;
mod pins;
mod revisions;
mod rollouts;
mod schema;
mod volumes;
mod workloads;

use std::env;
use std::fs::DirBuilder;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use rusqlite::types::Type;
use rusqlite::{Connection, ErrorCode, Row};
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::batches::Batches;
pub use self::guests::{GuestRecord, Observation, check_name};
pub use self::history::event;
pub use self::offers::Offer;
pub use self::pins::PinFile;
pub use self::rollouts::{Phase, Rollout, Step, StepState};
pub use self::volumes::VolumeRecord;
use super::Error;
use crate::system::environment;

const DATABASE: &str = "fleet.sqlite";

pub struct State {
    folder: PathBuf,
    database: Connection,
    batches: Arc<Batches>,
}

impl State {
    pub fn of_user() -> Result<Self, Error> {
        Self::open(&folder_of_user()?)
    }

    /// For commands that only look for guests: where there are no records, it makes none.
    pub fn of_user_or_empty() -> Result<Self, Error> {
        let folder = folder_of_user()?;
        if folder.join(DATABASE).exists() {
            return Self::open(&folder);
        }
        Ok(Self { database: schema::open(Path::new(":memory:"))?, folder, batches: Arc::default() })
    }

    pub fn open(folder: &Path) -> Result<Self, Error> {
        let folder = path::absolute(folder).map_err(Error::at(folder))?;
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&folder)
            .map_err(Error::at(&folder))?;
        let path = folder.join(DATABASE);
        let database = schema::open(&path).map_err(|error| match error {
            Error::Database(cause) if is_damage(&cause) => Error::DamagedDatabase { path, cause },
            other => other,
        })?;
        Ok(Self { database, folder, batches: Arc::default() })
    }

    /// For another thread.
    pub fn duplicate(&self) -> Result<Self, Error> {
        Ok(Self { batches: Arc::clone(&self.batches), ..Self::open(&self.folder)? })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Everything that `work` records is recorded at once, or not at all.
    pub fn atomically<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        let behaviour = rusqlite::TransactionBehavior::Immediate;
        let transaction = rusqlite::Transaction::new_unchecked(&self.database, behaviour)?;
        let value = work()?;
        transaction.commit()?;
        Ok(value)
    }

    fn rows<T, C: FromIterator<T>>(
        &self,
        query: &str,
        parameters: impl rusqlite::Params,
        read: impl FnMut(&Row) -> rusqlite::Result<T>,
    ) -> Result<C, Error> {
        Ok(self.database.prepare(query)?.query_map(parameters, read)?.collect::<Result<C, _>>()?)
    }
}

pub fn is_damage(error: &rusqlite::Error) -> bool {
    matches!(error.sqlite_error_code(), Some(ErrorCode::NotADatabase | ErrorCode::DatabaseCorrupt))
}

/// In seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

fn folder_of_user() -> Result<PathBuf, Error> {
    let variable = |name| environment::variable(name).map(PathBuf::from);
    variable("CFX_STATE_DIR")
        .or_else(|| Some(variable("XDG_STATE_HOME")?.join("cfx")))
        .or_else(|| Some(env::home_dir()?.join(".local/state/cfx")))
        .ok_or(Error::NoStateFolder)
}

/// The tables name a workload by the present path of its file, which need not be UTF-8.
fn key(workload: &Path) -> &[u8] {
    workload.as_os_str().as_bytes()
}

fn path_in(row: &Row, column: usize) -> rusqlite::Result<PathBuf> {
    Ok(std::ffi::OsStr::from_bytes(&row.get::<_, Vec<u8>>(column)?).into())
}

fn json(value: &impl Serialize) -> rusqlite::Result<String> {
    serde_json::to_string(value).map_err(|it| rusqlite::Error::ToSqlConversionFailure(it.into()))
}

fn json_in<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(&row.get::<_, String>(column)?)
        .map_err(|it| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, it.into()))
}
