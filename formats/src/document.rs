//! JSON documents that carry the version of their format.

use std::io::{self, Read};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Room for some six million sites. A profile of nginx with its libraries has under 100,000.
const MOST_BYTES: usize = 512 << 20;

#[derive(Debug, thiserror::Error)]
pub enum DocumentError {
    #[error("not a cfx {kind}: {cause}")]
    Malformed { kind: &'static str, cause: serde_json::Error },
    #[error("the {kind} has format version {found}, and this cfx reads version {supported}")]
    Version { kind: &'static str, found: u32, supported: u32 },
    #[error("a {kind} may have at most {} MiB", MOST_BYTES >> 20)]
    TooLarge { kind: &'static str },
    #[error("cannot read the {kind}: {cause}")]
    Unreadable { kind: &'static str, cause: io::Error },
}

/// A JSON object with a `version` member beside the type's own.
pub trait Document: Serialize + DeserializeOwned {
    /// What error messages call it. Signatures cover it, so that of a signed document must never change.
    const KIND: &'static str;
    const VERSION: u32;

    fn to_json(&self) -> Result<Vec<u8>, DocumentError> {
        encode(self, |versioned| serde_json::to_vec_pretty(versioned))
    }

    /// For a stream of documents.
    fn to_json_line(&self) -> Result<Vec<u8>, DocumentError> {
        encode(self, |versioned| serde_json::to_vec(versioned))
    }

    /// Stops at the size limit, so the input may be endless.
    fn from_reader(reader: impl Read) -> Result<Self, DocumentError> {
        let mut json = Vec::new();
        (reader.take(MOST_BYTES as u64 + 1).read_to_end(&mut json))
            .map_err(|cause| DocumentError::Unreadable { kind: Self::KIND, cause })?;
        Self::from_json(&json)
    }

    fn from_json(json: &[u8]) -> Result<Self, DocumentError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
        }
        if json.len() > MOST_BYTES {
            return Err(DocumentError::TooLarge { kind: Self::KIND });
        }
        let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json);
        let malformed = |cause| DocumentError::Malformed { kind: Self::KIND, cause };
        let Header { version } = serde_json::from_slice(json).map_err(malformed)?;
        if version != Self::VERSION {
            let (kind, supported) = (Self::KIND, Self::VERSION);
            return Err(DocumentError::Version { kind, found: version, supported });
        }
        serde_json::from_slice(json).map_err(malformed)
    }
}

#[derive(Serialize)]
struct Versioned<'a, D> {
    version: u32,
    #[serde(flatten)]
    body: &'a D,
}

fn encode<D: Document>(
    body: &D,
    format: impl FnOnce(&Versioned<D>) -> serde_json::Result<Vec<u8>>,
) -> Result<Vec<u8>, DocumentError> {
    let mut json = format(&Versioned { version: D::VERSION, body })
        .map_err(|cause| DocumentError::Malformed { kind: D::KIND, cause })?;
    json.push(b'\n');
    Ok(json)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Serialize, serde::Deserialize)]
    struct Figure {
        value: f64,
    }

    impl Document for Figure {
        const KIND: &'static str = "figure";
        const VERSION: u32 = 1;
    }

    #[test]
    fn a_number_is_read_back_to_its_last_bit() {
        for value in [1.6298145055770874e-9, 4.423782229423523e-8] {
            let figure = Figure { value };
            assert_eq!(Figure::from_json(&figure.to_json().unwrap()).unwrap(), figure);
        }
    }
}
