//! Which workload a file is. Its id stands in `NAME.id` beside `NAME.toml`, and so moves with it.

use std::fs;
use std::path::{Path, PathBuf};

use cfx_channel::keys;
use cfx_formats::profile::sha256_hex;
use rusqlite::{OptionalExtension, params};

use super::{State, key, path_in};
use crate::fleet::Error;
use crate::terminal::progress;
use crate::workload::file::WorkloadFile;

const ID_DIGITS: usize = 16;

/// Each has the column `workload`.
const TABLES: [&str; 5] = ["offers", "revisions", "guests", "rollouts", "drift"];

impl State {
    /// Moves to `workload` the records of the place where that file was before, if it has moved. Every
    /// command calls this before it looks a workload up. A copy is a workload of its own.
    pub fn follow(&self, workload: &Path) -> Result<(), Error> {
        let query = "SELECT path FROM workloads UNION SELECT workload FROM revisions";
        let known: Vec<PathBuf> = self.rows(query, [], |row| path_in(row, 0))?;
        let marked = marked_id(workload).map(|id| self.workload_of(&id)).transpose()?.flatten();
        let is_former = |old: &&PathBuf| {
            let is_left = marked.as_ref() == Some(old) && marked_id(old) != marked_id(workload);
            *old != workload
                && (is_left || WorkloadFile::identify(old).is_ok_and(|it| it == workload))
        };
        let Some(old) = known.iter().find(is_former) else { return Ok(()) };
        if self.has_guests_of(workload)? {
            // Both have guests, and only their operator knows which are wanted.
            return match self.has_guests_of(old)? {
                true => Err(Error::TwoWorkloads { old: old.clone(), new: workload.into() }),
                false => Ok(()),
            };
        }
        let _locks = (self.lock_workload(old)?, self.lock_workload(workload)?);
        self.workload_id(old)?;
        self.prune(workload)?;
        self.atomically(|| {
            self.database.execute("DELETE FROM workloads WHERE path = ?", [key(workload)])?;
            let paths = [key(workload), key(old)];
            self.database.execute("UPDATE workloads SET path = ? WHERE path = ?", paths)?;
            for table in TABLES {
                let query =
                    format!("UPDATE OR REPLACE {table} SET workload = ? WHERE workload = ?");
                self.database.execute(&query, paths)?;
            }
            self.note(format_args!("followed {} to {}", old.display(), workload.display()))
        })?;
        progress::line(format_args!("The workload has moved here from {}", old.display()));
        Ok(())
    }

    /// Leaves the id beside the workload's file. A folder that cannot be written, such as a job's
    /// read-only copy, is known by its path alone.
    pub fn mark(&self, workload: &Path) -> Result<(), Error> {
        let id = self.workload_id(workload)?;
        if marked_id(workload).as_ref() != Some(&id) {
            let _ = fs::write(workload.with_extension("id"), id + "\n");
        }
        Ok(())
    }

    pub fn workload_id(&self, workload: &Path) -> Result<String, Error> {
        // The database may have been lost, or be of version 1, which implies the hash. Either id may be
        // another workload's by now.
        let mut candidates =
            marked_id(workload).into_iter().chain([sha256_hex(key(workload))[..ID_DIGITS].into()]);
        loop {
            let query = "SELECT id FROM workloads WHERE path = ?";
            if let Some(id) =
                self.database.query_row(query, [key(workload)], |row| row.get(0)).optional()?
            {
                return Ok(id);
            }
            let random = hex::encode(keys::random::<{ ID_DIGITS / 2 }>()?);
            let query = "INSERT OR IGNORE INTO workloads VALUES (?, ?)";
            self.database
                .execute(query, params![candidates.next().unwrap_or(random), key(workload)])?;
        }
    }

    pub fn workload_of(&self, id: &str) -> Result<Option<PathBuf>, Error> {
        let query = "SELECT path FROM workloads WHERE id = ?";
        Ok(self.database.query_row(query, [id], |row| path_in(row, 0)).optional()?)
    }

    pub(super) fn has_guests_of(&self, workload: &Path) -> Result<bool, Error> {
        Ok(self
            .database
            .prepare("SELECT 1 FROM guests WHERE workload = ?")?
            .exists([key(workload)])?)
    }
}

fn marked_id(workload: &Path) -> Option<String> {
    let text = fs::read_to_string(workload.with_extension("id")).ok()?;
    let id = text.trim_start_matches('\u{feff}').trim();
    (id.len() == ID_DIGITS && id.chars().all(|it| it.is_ascii_hexdigit())).then(|| id.into())
}
