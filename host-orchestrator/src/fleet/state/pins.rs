//! The hardware that each workload trusts. It is kept outside the database, whose loss must not make
//! the next enrolment a first one.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use cfx_formats::attestation::Pins;
use cfx_formats::document::Document;

use super::{State, files};
use crate::fleet::Error;

#[derive(Clone)]
pub struct PinFile(PathBuf);

impl State {
    /// A simulated chip says nothing of real ones, so each kind has its own.
    pub fn pin_file(&self, workload: &Path, simulated: bool) -> Result<PinFile, Error> {
        let kind = if simulated { "simulated" } else { "hardware" };
        Ok(PinFile(self.folder.join(format!("trust/{}.{kind}.json", self.workload_id(workload)?))))
    }
}

impl PinFile {
    /// Nothing before the first enrolment.
    pub fn read(&self) -> Result<Option<Pins>, Error> {
        let damaged = |cause| Error::at(&self.0)(io::Error::other(cause));
        match fs::read(&self.0) {
            Ok(json) => Pins::from_json(&json).map(Some).map_err(damaged),
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(Error::at(&self.0)(cause)),
        }
    }

    /// Of two first enrolments at once, the second sees the pins of the first.
    pub fn update(&self, next: impl Fn(Option<&Pins>) -> Result<Pins, Error>) -> Result<(), Error> {
        // Most reports change nothing, and are judged without a write, even on a full disk.
        let pins = self.read()?;
        if Some(next(pins.as_ref())?) == pins {
            return Ok(());
        }
        let folder = self.0.with_file_name("");
        let lock = fs::create_dir_all(&folder).and_then(|()| File::open(&folder));
        let _lock = lock.and_then(|it| it.lock().map(|()| it)).map_err(Error::at(&folder))?;
        files::write(&self.0, &next(self.read()?.as_ref())?.to_json()?)
    }
}
