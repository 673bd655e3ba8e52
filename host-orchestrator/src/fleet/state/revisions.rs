//! The releases that are kept for each workload.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use cfx_formats::deployment::Signed;
use cfx_formats::profile::sha256_hex;
use rusqlite::params;

use super::{State, files, json, json_in, key, path_in};
use crate::fleet::Error;

/// How far back a workload can be rolled.
const KEPT_ROLLOUTS: u32 = 5;

impl State {
    /// The folder that holds a folder for each of the workload's releases.
    pub fn shelf(&self, workload: &Path) -> Result<PathBuf, Error> {
        let shelf = self.folder.join("releases").join(self.workload_id(workload)?);
        fs::create_dir_all(&shelf).map_err(Error::at(&shelf)).map(|()| shelf)
    }

    /// Returns the path of a copy, which outlasts an upgrade of the original.
    pub fn keep_firmware(&self, firmware: &Path) -> Result<PathBuf, Error> {
        let bytes = fs::read(firmware).map_err(Error::at(firmware))?;
        let copy = self.folder.join(format!("firmware-{}", sha256_hex(&bytes)));
        files::write(&copy, &bytes).map(|()| copy)
    }

    /// Returns its number, which is the old one if it was known.
    pub fn add_revision(
        &self,
        workload: &Path,
        signed: &Signed,
        settings: &[u8],
    ) -> Result<i64, Error> {
        let query = "INSERT INTO revisions (workload, release, manifest, settings) VALUES (?, ?, ?, ?) \
                     ON CONFLICT DO UPDATE SET manifest = excluded.manifest RETURNING number";
        let values = params![key(workload), signed.id(), json(signed)?, settings];
        self.atomically(|| Ok(self.database.query_row(query, values, |row| row.get(0))?))
    }

    /// The workload's path, the manifest, and the workload's text.
    pub fn revision(&self, number: i64) -> Result<(PathBuf, Signed, Vec<u8>), Error> {
        let query = "SELECT workload, manifest, settings FROM revisions WHERE number = ?";
        Ok(self.database.query_row(query, [number], |row| {
            Ok((path_in(row, 0)?, json_in(row, 1)?, row.get(2)?))
        })?)
    }

    /// Any that has this release.
    pub fn revision_of(&self, release: &str) -> Result<Option<i64>, Error> {
        let query = "SELECT max(number) FROM revisions WHERE release = ?";
        Ok(self.database.query_row(query, [release], |row| row.get(0))?)
    }

    pub fn release_id(&self, number: i64) -> Result<String, Error> {
        let query = "SELECT release FROM revisions WHERE number = ?";
        Ok(self.database.query_row(query, [number], |row| row.get(0))?)
    }

    /// By the number of the revision.
    pub fn release_ids(&self) -> Result<BTreeMap<i64, String>, Error> {
        self.rows("SELECT number, release FROM revisions", [], |row| row.try_into())
    }

    /// Removes what no guest runs and no recent rollout names. The caller holds the workload's lock.
    pub fn prune(&self, workload: &Path) -> Result<(), Error> {
        if !self.has_guests_of(workload)? {
            self.database.execute("DELETE FROM rollouts WHERE workload = ?", [key(workload)])?;
        }
        self.database.execute(
            "DELETE FROM rollouts WHERE workload = ?1 AND number < (SELECT min(number) FROM (SELECT \
             number FROM rollouts WHERE workload = ?1 AND phase = '\"done\"' ORDER BY 1 DESC LIMIT ?2))",
            params![key(workload), KEPT_ROLLOUTS],
        )?;
        self.database.execute(
            "DELETE FROM revisions WHERE workload = ? AND number NOT IN (\
             SELECT revision FROM guests WHERE revision NOTNULL UNION SELECT target FROM rollouts \
             UNION SELECT revision FROM offers \
             UNION SELECT replaced FROM rollouts WHERE replaced NOTNULL \
             UNION SELECT earlier FROM steps WHERE earlier NOTNULL)",
            [key(workload)],
        )?;
        let query = "SELECT release FROM revisions WHERE workload = ?";
        let kept: BTreeSet<String> = self.rows(query, [key(workload)], |row| row.get(0))?;
        let shelf = self.shelf(workload)?;
        for entry in fs::read_dir(&shelf).map_err(Error::at(&shelf))?.flatten() {
            if !kept.contains(&*entry.file_name().to_string_lossy()) {
                // What stays behind goes after the next rollout.
                let _ = fs::remove_dir_all(entry.path());
            }
        }
        Ok(())
    }
}
