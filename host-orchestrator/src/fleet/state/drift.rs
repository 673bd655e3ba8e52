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
            // A log is reported again and again as it grows. The greater of anything and null is null.
            let mut add = self.database.prepare(
                "INSERT INTO drift VALUES (?, ?, ?, ?, ?) \
                 ON CONFLICT DO UPDATE SET instructions = max(instructions, excluded.instructions)",
            )?;
            for ModuleDrift { path, sha256, addresses, instructions, protected } in &drift.modules {
                for address in addresses.union(protected) {
                    let count =
                        instructions.get(address).map(|&it| it.try_into().unwrap_or(i64::MAX));
                    // What an earlier build has covered is known to be no open deviation.
                    let count = count.or((!addresses.contains(address)).then_some(0));
                    add.execute(params![
                        key(workload),
                        key(path),
                        sha256,
                        address.cast_signed(),
                        count
                    ])?;
                }
            }
            Ok(())
        })
    }

    pub fn drift(&self, workload: &Path) -> Result<Vec<ModuleDrift>, Error> {
        type Event = ((PathBuf, String), i64, Option<i64>);
        let query = "SELECT module, sha256, address, instructions FROM drift WHERE workload = ? ORDER BY 1, 2";
        let events: Vec<Event> = self.rows(query, [key(workload)], |row| {
            Ok(((path_in(row, 0)?, row.get(1)?), row.get(2)?, row.get(3)?))
        })?;
        let module = |events: &[Event]| {
            let (path, sha256) = events[0].0.clone();
            let mut module = ModuleDrift { path, sha256, ..ModuleDrift::default() };
            for (_, address, count) in events {
                module.addresses.insert(address.cast_unsigned());
                module
                    .instructions
                    .extend(count.map(|it| (address.cast_unsigned(), it.cast_unsigned())));
            }
            module
        };
        Ok(events.chunk_by(|one, other| one.0 == other.0).map(module).collect())
    }
}
