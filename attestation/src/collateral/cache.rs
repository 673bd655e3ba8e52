//! A folder of what the key server has sent.
//!
//! The folder is not trusted: an entry is checked against the root each time it is read. Whoever can
//! write there can only remove an entry or put back an older genuine one.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use cfx_formats::receipts::{Filled, Source};

use super::entries::{Entry, Shelf};
use super::{Error, KeyServer, Supplied};
use crate::authority::Authority;
use crate::encoding::MOST_BYTES;
use crate::x509::Signed;

pub struct Cache {
    folder: PathBuf,
}

impl Cache {
    /// The folder is created by the first write.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        Self { folder: folder.into() }
    }

    /// Fetches what is missing, damaged or expired of a report's signer, VCEK and revocation list.
    /// With `refresh_crl` it asks for the list even if the cached one is current. Entries that were
    /// written before an error stay.
    pub fn fill(
        &self,
        supplied: &Supplied,
        development: Option<&Authority>,
        server: &KeyServer,
        refresh_crl: bool,
        now: SystemTime,
    ) -> Result<Vec<Filled>, Error> {
        let shelf = Shelf::of(supplied, development)?;
        let needs_key = supplied.key().is_none();
        if needs_key {
            // Say so before any request if the server cannot have it.
            shelf.vcek(&supplied.report, &[])?;
        }
        let (signer, first) = self.ensure(&shelf.signer(), server, false, now)?;
        let mut filled = vec![first];
        if needs_key {
            let chain = [signer];
            filled.push(self.ensure(&shelf.vcek(&supplied.report, &chain)?, server, false, now)?.1);
        }
        filled.push(self.ensure(&shelf.crl(), server, refresh_crl, now)?.1);
        Ok(filled)
    }

    pub(super) fn read<T: Signed>(&self, entry: &Entry<T>) -> Result<Option<T>, Error> {
        let path = self.folder.join(&entry.file);
        let value = match read_bounded(&path) {
            Ok(bytes) => entry.accept(&bytes),
            Err(cause) => match cause.kind() {
                io::ErrorKind::NotFound | io::ErrorKind::NotADirectory => return Ok(None),
                _ => Err(cause.to_string()),
            },
        };
        value.map(Some).map_err(|reason| Error::Damaged { path, reason })
    }

    pub(super) fn ensure<T: Signed>(
        &self,
        entry: &Entry<T>,
        server: &KeyServer,
        refresh: bool,
        now: SystemTime,
    ) -> Result<(T, Filled), Error> {
        let path = self.folder.join(&entry.file);
        let filled = |source| Filled { title: entry.title.clone(), path: path.clone(), source };
        let (held_since, source) = match self.read(entry) {
            Ok(Some(held)) if !refresh && held.validity().lapse(now).is_none() => {
                return Ok((held, filled(Source::Cached)));
            }
            Ok(held) => (held.map(|it| it.validity().from), Source::Fetched),
            Err(_) => (None, Source::Repaired),
        };
        let useless = |reason| Error::BadAnswer { url: server.url(&entry.resource), reason };
        let value = entry.accept(&server.get(&entry.resource)?).map_err(useless)?;
        // An older list could take back a revocation.
        if held_since.is_some_and(|since| value.validity().from < since) {
            return Err(useless(format!("it is older than the cached {}", entry.title)));
        }
        write_whole(&path, value.der())
            .map_err(|cause| Error::Unwritable { path: path.clone(), cause })?;
        // It is kept even so: an expired list still proves its revocations.
        match value.validity().lapse(now) {
            Some(lapse) => Err(useless(format!("the {} {lapse}", entry.title))),
            None => Ok((value, filled(source))),
        }
    }
}

fn read_bounded(path: &Path) -> io::Result<Vec<u8>> {
    // Opening a FIFO would wait for ever.
    if !fs::metadata(path)?.is_file() {
        return Err(io::Error::other("it is not a file"));
    }
    let mut bytes = Vec::new();
    File::open(path)?.take(MOST_BYTES + 1).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Other processes see the old entry or the new one, also after a crash.
fn write_whole(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let public = Permissions::from_mode(0o644);
    let mut file = tempfile::Builder::new().permissions(public).tempfile_in(folder)?;
    file.write_all(bytes)?;
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
