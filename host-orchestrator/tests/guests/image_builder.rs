//! Writes images for the tests, independently of cfx's own writer.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_formats::profile::sha256_hex;
use cfxctl::oci::{Error, Image, Source};
use serde_json::{Value, json};
use tar::{EntryType, Header};

/// A tar archive whose names are written as given, however wrong.
#[derive(Clone, Default)]
pub struct Layer(Vec<u8>);

impl Layer {
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        self.owned(name, contents, 0o644, 0)
    }

    pub fn owned(self, name: &str, contents: impl AsRef<[u8]>, mode: u32, owner: u64) -> Self {
        self.entry(EntryType::Regular, name, "", contents.as_ref(), (mode, owner))
    }

    pub fn folder(self, name: &str, mode: u32, owner: u64) -> Self {
        self.entry(EntryType::Directory, name, "", b"", (mode, owner))
    }

    pub fn symlink(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Symlink, name, target, b"", (0o777, 0))
    }

    pub fn hard_link(self, name: &str, target: &str) -> Self {
        self.entry(EntryType::Link, name, target, b"", (0o644, 0))
    }

    pub fn entry(
        mut self,
        kind: EntryType,
        name: &str,
        target: &str,
        contents: &[u8],
        (mode, owner): (u32, u64),
    ) -> Self {
        let mut header = Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_link_name_literal(target).unwrap();
        header.set_entry_type(kind);
        header.set_mode(mode);
        header.set_uid(owner);
        header.set_gid(owner);
        header.set_size(contents.len() as u64);
        header.set_cksum();
        self.0.extend(header.as_bytes().iter().chain(contents));
        self.0.resize(self.0.len().next_multiple_of(512), 0);
        self
    }

    /// This machine's programs, with their libraries.
    pub fn of_programs(programs: &[String]) -> Self {
        let root = tempfile::tempdir().unwrap();
        succeed(
            Command::new(checkout().join("images/copy-programs.sh"))
                .arg(root.path())
                .args(programs),
        );
        let owners = ["--owner=0", "--group=0"];
        Self(succeed(Command::new("tar").args(owners).arg("-cC").arg(root.path()).arg(".")))
    }

    pub fn tar(&self) -> Vec<u8> {
        [&self.0[..], &[0; 1024]].concat()
    }
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn digest(bytes: &[u8]) -> String {
    format!("sha256:{}", sha256_hex(bytes))
}

pub fn config(layers: &[Layer], architecture: &str, run: Value) -> String {
    let diff_ids: Vec<_> = layers.iter().map(|layer| digest(&layer.tar())).collect();
    let rootfs = json!({ "type": "layers", "diff_ids": diff_ids });
    json!({ "os": "linux", "architecture": architecture, "config": run, "rootfs": rootfs })
        .to_string()
}

pub struct Layout(pub PathBuf);

impl Layout {
    pub fn new(folder: &Path) -> Self {
        fs::create_dir_all(folder.join("blobs/sha256")).unwrap();
        fs::write(folder.join("oci-layout"), r#"{"imageLayoutVersion":"1.0.0"}"#).unwrap();
        Self(folder.into())
    }

    /// A layout of one image.
    pub fn of(folder: &Path, layers: &[Layer], run: Value) -> Self {
        let layout = Self::new(folder);
        layout.list(&[layout.image(layers, "amd64", run)]);
        layout
    }

    pub fn path_of(&self, digest: &str) -> PathBuf {
        self.0.join("blobs").join(digest.replace(':', "/"))
    }

    /// This and the methods below return a descriptor.
    pub fn blob(&self, media_type: &str, bytes: impl AsRef<[u8]>) -> Value {
        let bytes = bytes.as_ref();
        fs::write(self.path_of(&digest(bytes)), bytes).unwrap();
        json!({ "mediaType": media_type, "digest": digest(bytes), "size": bytes.len() })
    }

    pub fn document(&self, media_type: &str, mut members: Value) -> Value {
        members["schemaVersion"] = 2.into();
        members["mediaType"] = media_type.into();
        self.blob(media_type, members.to_string())
    }

    pub fn image(&self, layers: &[Layer], architecture: &str, run: Value) -> Value {
        let config = config(layers, architecture, run);
        let config = self.blob("application/vnd.oci.image.config.v1+json", config);
        let blob = |layer: &Layer| self.blob("application/vnd.oci.image.layer.v1.tar", layer.tar());
        let members =
            json!({ "config": config, "layers": Vec::from_iter(layers.iter().map(blob)) });
        self.document("application/vnd.oci.image.manifest.v1+json", members)
    }

    pub fn list(&self, manifests: &[Value]) {
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        fs::write(self.0.join("index.json"), index.to_string()).unwrap();
    }
}

/// Opens `name` as a workload in `folder` would.
pub fn open(folder: &Path, name: &str) -> Result<Image, Error> {
    let scratch = tempfile::TempDir::with_prefix_in("scratch", folder).unwrap().keep();
    Image::open(&Source::parse(name, |path| folder.join(path))?, &scratch)
}

pub fn refusal(folder: &Path, name: &str) -> String {
    open(folder, name).err().expect("the image was accepted").to_string()
}

pub fn text(image: &Image, path: &str) -> Option<String> {
    fs::read_to_string(image.tree.contents(Path::new(path))?).ok()
}

pub fn checkout() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Returns the standard output.
pub fn succeed(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap();
    let said = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it)).concat();
    assert!(output.status.success(), "{command:?}: {said}");
    output.stdout
}
