//! What binds a hardened image to the verification that it went through.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::report::Verdict;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Release {
    /// The `workload.toml` that it was made from.
    pub workload: PathBuf,
    /// The digest of the hardened image's configuration, which covers all its layers.
    pub image_id: String,
    pub original_image_id: String,
    /// A hash of the workload's settings that decide what runs and what is secret.
    pub settings_sha256: String,
    /// A hash of what decided the paths that the analysis saw.
    pub exercises_sha256: String,
    /// A hash of the `cfxctl` that made it.
    pub cfx_sha256: String,
    pub verdict: Verdict,
    /// Whether it was verified in an emulated guest.
    pub simulated: bool,
}

impl Release {
    pub const FILE_NAME: &str = "release.json";
    /// The OCI layout beside that file.
    pub const IMAGE_FOLDER: &str = "image";
}

impl Document for Release {
    const KIND: &'static str = "release";
    const VERSION: u32 = 1;
}
