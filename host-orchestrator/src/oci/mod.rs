//! Container images: reading them from where users keep them, and writing the hardened one.

mod archive;
mod blob;
mod documents;
mod image;
mod layer;
mod layout;
mod note;
mod signature;
mod source;
mod tree;

use std::io;
use std::path::PathBuf;

pub use self::archive::LayerBuilder;
pub use self::documents::RunConfig;
pub use self::image::Image;
pub use self::layout::TAG;
pub use self::note::{fetch_note, push_note};
pub use self::signature::push_signature;
pub use self::source::{Source, fetch, push};
pub use self::tree::{Attributes, Kind, Node, Tree};
use crate::system::interrupt::Interrupted;
use crate::system::tool;

/// Messages do not name the image: callers do.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it does not exist; for an image in a registry, write docker://NAME")]
    NotFound,
    #[error("it is neither an OCI layout nor a `docker save` archive: {0}")]
    NotAnImage(String),
    #[error("cannot read {what}: {cause}")]
    Read { what: String, cause: io::Error },
    #[error("cannot write {path}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error("{what} is malformed: {cause}")]
    Malformed { what: String, cause: serde_json::Error },
    #[error("`{0}` is not a SHA-256 digest")]
    BadDigest(String),
    #[error(
        "{what} is damaged: its digest is {found}, and should be {expected}; save or fetch the image again"
    )]
    Damaged { what: String, expected: String, found: String },
    #[error("it has {layers} layers, and its configuration describes {described}")]
    LayerCount { layers: usize, described: usize },
    #[error("it holds no image tagged {wanted}; its tags are: {tags}")]
    NoSuchTag { wanted: String, tags: String },
    #[error("it holds several images; add :TAG to its path, with one of: {0}")]
    Ambiguous(String),
    #[error("it holds several images, and none has a tag; copy the one you want to a new layout")]
    Untagged,
    #[error(
        "there is no room to unpack it: {0}; free space in the temporary folder, or set TMPDIR"
    )]
    NoRoom(io::Error),
    #[error(
        "it is for {0}, and cfx hardens linux/amd64 only; build or pull it with --platform linux/amd64"
    )]
    Platform(String),
    #[error("its indexes are nested too deeply")]
    TooDeep,
    #[error("the entry {path} of {what} {problem}")]
    Entry { what: String, path: PathBuf, problem: tree::Problem },
    #[error("cannot fetch it: {}", with_remedy(.0))]
    Fetch(#[from] tool::Error),
    #[error("cannot push it: {}", with_remedy(.0))]
    Push(tool::Error),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

fn with_remedy(error: &tool::Error) -> String {
    match error {
        tool::Error::Failed(said) => format!(
            "{said}\n  Check the name and the tag. For a private registry, run: skopeo login HOST"
        ),
        other => other.to_string(),
    }
}

impl Error {
    fn reading(what: impl ToString) -> impl Fn(io::Error) -> Self {
        // Unpacking writes while it reads.
        move |cause| match cause.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::NoRoom(cause),
            _ => Self::Read { what: what.to_string(), cause },
        }
    }

    fn writing(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        |cause| Self::Write { path: path.into(), cause }
    }
}
