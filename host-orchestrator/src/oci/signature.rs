//! A pushed image's signature, as cosign stores one: an image whose layer is the signed statement.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use super::Error;
use super::layout::{write_document, write_index};
use super::source::copy_to_registry;

const STATEMENT: &str = "application/vnd.dev.cosign.simplesigning.v1+json";

/// `digest` is that of the image's manifest in `repository`. `scratch` is an empty folder.
pub fn push_signature(
    repository: &str,
    digest: &str,
    sign: impl FnOnce(&serde_json::Value) -> Vec<u8>,
    scratch: &Path,
) -> Result<(), Error> {
    let critical = json!({
        "type": "cosign container image signature",
        "identity": { "docker-reference": repository },
        "image": { "docker-manifest-digest": digest },
    });
    let statement = json!({ "critical": critical, "optional": null });
    let write = || {
        fs::create_dir_all(scratch.join("blobs/sha256"))?;
        let mut layer = write_document(STATEMENT, &statement, scratch)?;
        layer["annotations"] = json!({ "dev.cosignproject.cosign/signature": BASE64_STANDARD.encode(sign(&statement)) });
        let rootfs = json!({ "type": "layers", "diff_ids": [layer["digest"]] });
        write_index(&json!({ "architecture": "", "os": "", "rootfs": rootfs }), &[layer], scratch)
    };
    write().map_err(Error::writing(scratch))?;
    let reference = format!("{repository}:{}.sig", digest.replace(':', "-"));
    copy_to_registry(scratch, &reference, &["--preserve-digests"]).map(drop)
}
