//! A release's folder: the hardened image, and the record of its verification.

use std::fs;
use std::path::{Path, PathBuf};

use cfx_formats::document::{Document, DocumentError};
use cfx_formats::drift::Drift;
use cfx_formats::release::Release;
use cfx_formats::report::Verdict;

use super::Error;
use super::container::Container;
use super::file::WorkloadFile;
use crate::oci::{self, Image, Kind, LayerBuilder, Node, Source, Tree};
use crate::pipeline::rewrite::store::Store;
use crate::system::environment;
use crate::terminal::quoted;

/// Where a hardened image has its hardened modules and launchers.
pub const STORE: &str = "/.cfx/store";

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("there is no release in {folder}; first run: cfxctl harden --workload {}", quoted(.workload))]
    Missing { folder: PathBuf, workload: PathBuf },
    #[error("{path}: {cause}")]
    Malformed { path: PathBuf, cause: DocumentError },
    #[error("the release in {} did not pass verification; `cfxctl report {}` says why", .0.display(), quoted(.0))]
    Unprotected(PathBuf),
    #[error(
        "the workload's image, command, environment, secrets or masking changed after {0} was made; \
         harden it again"
    )]
    Stale(PathBuf),
    #[error("the image in {0} is not the one that was verified; harden the workload again")]
    Replaced(PathBuf),
}

/// Writes the hardened image into `release`, in place of any other. `store_folder` holds the files of `store`.
pub fn write_image(
    original: &Container,
    store: &Store,
    store_folder: &Path,
    release: &Path,
) -> Result<(), oci::Error> {
    let tree = &original.image.tree;
    let mut layer = LayerBuilder::over(tree);
    for file in store.files() {
        layer.add(&Path::new(STORE).join(file), Node::public(Kind::File(store_folder.join(file))));
    }
    // Whichever user the container runs as has to write it.
    let mut log = Node::public(Kind::File(store_folder.join(Drift::LOG_NAME)));
    log.attributes.mode = 0o666;
    layer.add(&Path::new(STORE).join(Drift::LOG_NAME), log);
    for (program, launcher) in &store.launchers {
        let Some(node) = tree.node(program) else { continue };
        // Under a name of its own, or it would become a link to the store's copy and take its owner.
        let contents = store_folder.join(launcher).with_added_extension("in-place");
        fs::copy(store_folder.join(launcher), &contents)
            .map_err(|cause| oci::Error::Write { path: contents.clone(), cause })?;
        let replacement = Node { kind: Kind::File(contents), attributes: node.attributes.clone() };
        let is_its_name = |path: &&Path| path == program || !store.launchers.contains_key(*path);
        for path in hard_links(tree, node).filter(is_its_name) {
            layer.add(path, replacement.clone());
        }
    }
    let path = release.join(Release::IMAGE_FOLDER);
    if path.exists() {
        fs::remove_dir_all(&path)
            .map_err(|cause| oci::Error::Write { path: path.clone(), cause })?;
    }
    original.image.write_layout(&layer, &original.run, &path)
}

fn hard_links<'a>(tree: &'a Tree, file: &'a Node) -> impl Iterator<Item = &'a Path> {
    tree.nodes().filter(|(_, node)| node.kind == file.kind).map(|(path, _)| path)
}

/// Reads the image back from the bytes in `release`, into the new folder `scratch`.
pub fn open_image(release: &Path, scratch: &Path) -> Result<Container, Error> {
    let path = release.join(Release::IMAGE_FOLDER);
    let name = path.display().to_string();
    let image = Image::open(&Source::Local { path, tag: Some(oci::TAG.into()) }, scratch)
        .map_err(|cause| Error::Image { name, cause })?;
    let run = image.run_config().clone();
    Container::new(image, run, scratch.join("root"))
}

pub fn cfx_sha256() -> Result<String, Error> {
    let unreadable = |cause| Error::Read { path: environment::EXECUTABLE.into(), cause };
    environment::executable_sha256().map(hex::encode).map_err(unreadable)
}

pub fn is_release(folder: &Path) -> bool {
    folder.join(Release::FILE_NAME).exists()
}

pub fn read<D: Document>(folder: &Path, name: &str) -> Result<D, Error> {
    let path = folder.join(name);
    let json = fs::read(&path).map_err(|cause| Error::Read { path: path.clone(), cause })?;
    D::from_json(&json).map_err(|cause| Error::Release(Problem::Malformed { path, cause }))
}

/// Opens the image only if it is the very one that `release` records, and was made for this workload.
pub fn open_recorded(
    workload: &WorkloadFile,
    release: &Release,
    folder: &Path,
    scratch: &Path,
) -> Result<Container, Error> {
    if release.settings_sha256 != workload.settings_sha256() {
        return Err(Error::Release(Problem::Stale(folder.into())));
    }
    let container = open_image(folder, scratch)?;
    if container.image.id != release.image_id {
        return Err(Error::Release(Problem::Replaced(folder.into())));
    }
    Ok(container)
}

pub fn require(workload: &WorkloadFile, folder: &Path) -> Result<(), Error> {
    if !is_release(folder) {
        let (folder, workload) = (folder.into(), workload.path.clone());
        return Err(Error::Release(Problem::Missing { folder, workload }));
    }
    Ok(())
}

/// Opens a release for production, which takes only what passed verification.
pub fn open_protected(
    workload: &WorkloadFile,
    folder: &Path,
    scratch: &Path,
) -> Result<Container, Error> {
    require(workload, folder)?;
    let release: Release = read(folder, Release::FILE_NAME)?;
    if release.verdict != Verdict::Protected {
        return Err(Error::Release(Problem::Unprotected(folder.into())));
    }
    open_recorded(workload, &release, folder, scratch)
}
