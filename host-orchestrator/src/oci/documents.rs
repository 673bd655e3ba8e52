//! The parts of an image's JSON documents that cfx acts on. Docker's and OCI's have the same shape.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};

use super::blob::Digest;

pub const REF_NAME: &str = "org.opencontainers.image.ref.name";
const FULL_NAME: &str = "io.containerd.image.name";
const ATTACHMENT_MARKS: [&str; 2] =
    ["io.containerd.manifest.subject", "vnd.docker.reference.digest"];

/// An index, or a manifest.
#[derive(Deserialize)]
pub struct Listing {
    #[serde(default, deserialize_with = "or_default")]
    pub manifests: Vec<Descriptor>,
    pub config: Option<Descriptor>,
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub struct Descriptor {
    pub digest: Digest,
    pub platform: Option<Platform>,
    #[serde(default, deserialize_with = "or_default")]
    annotations: BTreeMap<String, String>,
}

impl Descriptor {
    /// Whether it is a signature or an attestation of another entry, and no image itself.
    pub fn is_attachment(&self) -> bool {
        ATTACHMENT_MARKS.iter().any(|mark| self.annotations.contains_key(*mark))
    }

    pub fn names(&self) -> Vec<String> {
        [REF_NAME, FULL_NAME].iter().filter_map(|key| self.annotations.get(*key).cloned()).collect()
    }
}

#[derive(Deserialize)]
pub struct Platform {
    os: String,
    architecture: String,
    pub variant: Option<String>,
}

impl Platform {
    pub fn name(&self) -> String {
        format!("{}/{}", self.os, self.architecture)
    }

    pub fn is_supported(&self) -> bool {
        self.name() == "linux/amd64"
    }
}

/// One entry of the `manifest.json` that `docker save` writes.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct SavedImage {
    pub config: String,
    #[serde(default, deserialize_with = "or_default")]
    pub repo_tags: Vec<String>,
    #[serde(default, deserialize_with = "or_default")]
    pub layers: Vec<String>,
}

/// An image's configuration. What cfx does not know of it is kept.
#[derive(Clone, Serialize, Deserialize)]
pub struct Config {
    #[serde(default, deserialize_with = "or_default")]
    pub config: RunConfig,
    pub rootfs: RootFs,
    #[serde(default, deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<serde_json::Value>,
    #[serde(flatten)]
    other: serde_json::Map<String, serde_json::Value>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct RootFs {
    r#type: String,
    #[serde(default, deserialize_with = "or_default")]
    pub diff_ids: Vec<Digest>,
}

/// How the image wants to be run.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct RunConfig {
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub entrypoint: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub cmd: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub user: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub working_dir: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "String::is_empty")]
    pub stop_signal: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "BTreeMap::is_empty")]
    pub volumes: BTreeMap<String, serde_json::Value>,
    #[serde(flatten)]
    other: serde_json::Map<String, serde_json::Value>,
}

/// Go writes an empty list or map as `null`.
fn or_default<'a, T: Deserialize<'a> + Default, D: Deserializer<'a>>(
    from: D,
) -> Result<T, D::Error> {
    Ok(Option::deserialize(from)?.unwrap_or_default())
}
