//! Writes an image with one more layer, as an OCI layout.

use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::Path;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use super::blob::{Digest, Hashing, open_archive};
use super::documents::{REF_NAME, RunConfig};
use super::image::{Image, Layer};
use super::{Error, LayerBuilder};

/// The name of the one image in a layout that cfx writes.
pub const TAG: &str = "hardened";

const CONFIG: &str = "application/vnd.oci.image.config.v1+json";
const MANIFEST: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX: &str = "application/vnd.oci.image.index.v1+json";

impl Image {
    /// The image's own layers keep their bytes, so a registry that has them needs only the new one.
    pub fn write_layout(
        &self,
        top: &LayerBuilder,
        run: &RunConfig,
        folder: &Path,
    ) -> Result<(), Error> {
        self.write_files(top, run, folder).map_err(Error::writing(folder))
    }

    fn write_files(&self, top: &LayerBuilder, run: &RunConfig, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder.join("blobs/sha256"))?;
        let mut layers = Vec::new();
        for Layer { file, digest, media_type } in &self.layers {
            let size =
                io::copy(&mut File::open(file)?, &mut File::create(folder.join(digest.path()))?)?;
            layers.push(descriptor(media_type, digest, size));
        }
        let (layer, diff_id) = write_layer(top, folder)?;
        layers.push(layer);

        let mut config = self.config.clone();
        config.config = run.clone();
        config.rootfs.diff_ids.push(diff_id);
        // A history must account for every layer or be absent.
        if !config.history.is_empty() {
            config.history.push(json!({ "created_by": "cfxctl harden" }));
        }
        write_index(&serde_json::to_value(config)?, &layers, folder)
    }
}

/// Writes all but the layers.
pub(super) fn write_index(config: &Value, layers: &[Value], folder: &Path) -> io::Result<()> {
    let config = write_document(CONFIG, config, folder)?;
    let manifest =
        json!({ "schemaVersion": 2, "mediaType": MANIFEST, "config": config, "layers": layers });
    let mut manifest = write_document(MANIFEST, &manifest, folder)?;
    manifest["annotations"] = json!({ REF_NAME: TAG });
    let index = json!({ "schemaVersion": 2, "mediaType": INDEX, "manifests": [manifest] });
    fs::write(folder.join("index.json"), index.to_string())?;
    fs::write(folder.join("oci-layout"), json!({ "imageLayoutVersion": "1.0.0" }).to_string())
}

/// Returns the layer's descriptor, and the digest of its uncompressed bytes.
fn write_layer(layer: &LayerBuilder, folder: &Path) -> io::Result<(Value, Digest)> {
    let unnamed = folder.join("layer");
    let mut gzip = GzEncoder::new(BufWriter::new(File::create(&unnamed)?), Compression::fast());
    layer.write(&mut gzip)?;
    let size = gzip.finish()?.into_inner()?.metadata()?.len();
    let digest = Hashing::new(File::open(&unnamed)?).finish()?;
    let (archive, media_type) = open_archive(&unnamed)?;
    let diff_id = Hashing::new(archive).finish()?;
    fs::rename(unnamed, folder.join(digest.path()))?;
    Ok((descriptor(media_type, &digest, size), diff_id))
}

pub(super) fn write_document(
    media_type: &str,
    document: &Value,
    folder: &Path,
) -> io::Result<Value> {
    let json = document.to_string();
    let digest = Digest::of(json.as_bytes());
    fs::write(folder.join(digest.path()), &json)?;
    Ok(descriptor(media_type, &digest, json.len() as u64))
}

fn descriptor(media_type: &str, digest: &Digest, size: u64) -> Value {
    json!({ "mediaType": media_type, "digest": digest, "size": size })
}
