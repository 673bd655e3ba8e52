//! What `serve` gives to a workload's pods, and what their reports have to show.

use std::path::{Path, PathBuf};

use rusqlite::params;

use super::{State, json, json_in, key, path_in};
use crate::fleet::Error;
use crate::fleet::launch::Launch;

pub struct Offer {
    pub workload: PathBuf,
    pub revision: i64,
    pub launch: Launch,
    pub simulated: bool,
}

impl State {
    /// By the workload's id.
    pub fn offer(&self, id: &str) -> Result<Option<Offer>, Error> {
        let query = "SELECT workload, revision, launch, simulated FROM offers \
                     JOIN workloads ON path = workload WHERE id = ?";
        let mut offers: Vec<_> = self.rows(query, [id], |row| {
            Ok(Offer {
                workload: path_in(row, 0)?,
                revision: row.get(1)?,
                launch: json_in(row, 2)?,
                simulated: row.get(3)?,
            })
        })?;
        Ok(offers.pop())
    }

    pub fn save_offer(
        &self,
        Offer { workload, revision, launch, simulated }: &Offer,
    ) -> Result<(), Error> {
        let values = params![key(workload), revision, json(launch)?, simulated];
        self.database.execute("INSERT OR REPLACE INTO offers VALUES (?, ?, ?, ?)", values)?;
        Ok(())
    }

    /// Returns whether there was one.
    pub fn withdraw_offer(&self, workload: &Path) -> Result<bool, Error> {
        Ok(self.database.execute("DELETE FROM offers WHERE workload = ?", [key(workload)])? > 0)
    }
}
