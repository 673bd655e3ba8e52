//! The drift that a workload's guests have reported. It outlives the guests and their releases.

use std::path::{Path, PathBuf};

use cfx_formats::drift::{Drift, ModuleDrift};
use rusqlite::params;

use super::{State, key, path_in};
use crate::fleet::Error;

impl State {
    pub fn add_drift(&self, workload: &Path, drift: &Drift) -> Result<(), Error> {
        if drift.modules.is_empty() {
            return Ok(());
        }
        self.atomically(|| {
            let mut add =
                self.database.prepare("INSERT OR IGNORE INTO drift VALUES (?, ?, ?, ?)")?;
            for ModuleDrift { path, sha256, addresses, protected, .. } in &drift.modules {
                for address in addresses.union(protected) {
                    add.execute(params![key(workload), key(path), sha256, address.cast_signed()])?;
                }
            }
            Ok(())
        })
    }

    pub fn drift(&self, workload: &Path) -> Result<Vec<ModuleDrift>, Error> {
        let query = "SELECT module, sha256, address FROM drift WHERE workload = ? ORDER BY 1, 2";
        let events: Vec<((PathBuf, String), i64)> = self.rows(query, [key(workload)], |row| {
            Ok(((path_in(row, 0)?, row.get(1)?), row.get(2)?))
        })?;
        let module = |events: &[((PathBuf, String), i64)]| {
            let (path, sha256) = events[0].0.clone();
            let addresses = events.iter().map(|(_, address)| address.cast_unsigned()).collect();
            ModuleDrift { path, sha256, addresses, ..ModuleDrift::default() }
        };
        Ok(events.chunk_by(|one, other| one.0 == other.0).map(module).collect())
    }
}
