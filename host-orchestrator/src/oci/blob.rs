//! Content that is named by its digest, and may be compressed.

use std::fmt;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use super::Error;
use crate::system::interrupt;

/// Well-formed, and so safe to use as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    const PREFIX: &str = "sha256:";

    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(Sha256::new_with_prefix(bytes))
    }

    fn from_hash(hash: Sha256) -> Self {
        Self(format!("{}{:x}", Self::PREFIX, hash.finalize()))
    }

    /// Where a layout keeps the blob.
    pub fn path(&self) -> PathBuf {
        Path::new("blobs").join(self.0.replace(':', "/"))
    }

    pub fn expect(&self, found: &Self, what: impl ToString) -> Result<(), Error> {
        if self == found {
            return Ok(());
        }
        Err(Error::Damaged {
            what: what.to_string(),
            expected: self.0.clone(),
            found: found.0.clone(),
        })
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let is_hex =
            |digits: &str| digits.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
        match text.strip_prefix(Self::PREFIX) {
            Some(digits) if digits.len() == 64 && is_hex(digits) => Ok(Self(text)),
            _ => Err(Error::BadDigest(text)),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Hashes what is read through it. Every large read passes here, so it also notices Ctrl-C.
pub struct Hashing<R> {
    inner: R,
    hash: Sha256,
}

impl<R: Read> Hashing<R> {
    pub fn new(inner: R) -> Self {
        Self { inner, hash: Sha256::new() }
    }

    /// Reads the rest.
    pub fn finish(mut self) -> io::Result<Digest> {
        io::copy(&mut self, &mut io::sink())?;
        Ok(Digest::from_hash(self.hash))
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        interrupt::check().map_err(io::Error::other)?;
        let count = self.inner.read(buffer)?;
        self.hash.update(&buffer[..count]);
        Ok(count)
    }
}

/// Opens a tar archive, and returns its OCI media type too. The first bytes decide the compression,
/// because `docker save` declares none and some builders declare the wrong one.
pub fn open_archive(path: &Path) -> io::Result<(Box<dyn Read>, &'static str)> {
    let mut file = BufReader::new(File::open(path)?);
    Ok(match file.fill_buf()? {
        [0x1f, 0x8b, ..] => (
            Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            "application/vnd.oci.image.layer.v1.tar+gzip",
        ),
        // A data frame, or a skippable one.
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => (
            Box::new(zstd::Decoder::with_buffer(file)?),
            "application/vnd.oci.image.layer.v1.tar+zstd",
        ),
        [0xfd, b'7', b'z', b'X', b'Z', 0, ..] | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            return Err(io::Error::other("cfx reads gzip and zstd, but neither xz nor bzip2"));
        }
        _ => (Box::new(file), "application/vnd.oci.image.layer.v1.tar"),
    })
}
