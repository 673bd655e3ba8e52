//! Picks one image out of a layout or an archive, and checks it against its digests.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;

use super::blob::{Digest, Hashing, open_archive};
use super::documents::{Config, Descriptor, Listing, Platform, RunConfig, SavedImage};
use super::source::{Source, fetch};
use super::tree::Tree;
use super::{Error, layer};

const LARGEST_DOCUMENT: u64 = 16 << 20;
const DEEPEST_INDEX: usize = 8;

pub struct Image {
    /// The digest of the configuration, which covers every layer. Docker calls it the image ID.
    pub id: String,
    pub tree: Tree,
    pub(super) config: Config,
    pub(super) layers: Vec<Layer>,
}

pub(super) struct Layer {
    pub file: PathBuf,
    pub digest: Digest,
    pub media_type: &'static str,
}

impl Image {
    /// The image's contents stay in `scratch`, a folder that need not exist yet.
    pub fn open(source: &Source, scratch: &Path) -> Result<Self, Error> {
        let mut tree = Tree::new(&scratch.join("contents"))?;
        let (files, tag) = match source {
            Source::Local { path, tag } => (Files::open(path, scratch)?, tag.as_deref()),
            Source::Registry(reference) => {
                fetch(reference, &scratch.join("fetched"))?;
                (Files::Folder(scratch.join("fetched")), None)
            }
        };
        let (config, layers) = files.choose(tag)?;
        let json = files.read(&config)?;
        let platform: Platform = parse(&json, &config)?;
        if !platform.is_supported() {
            return Err(Error::Platform(platform.name()));
        }
        let config: Config = parse(&json, &config)?;
        let described = &config.rootfs.diff_ids;
        if layers.len() != described.len() {
            return Err(Error::LayerCount { layers: layers.len(), described: described.len() });
        }
        let apply = |(part, diff_id)| files.apply(part, diff_id, &mut tree);
        let layers = layers.iter().zip(described).map(apply).collect::<Result<_, _>>()?;
        Ok(Self { id: Digest::of(&json).to_string(), tree, config, layers })
    }

    pub fn run_config(&self) -> &RunConfig {
        &self.config.config
    }
}

/// A file of an image, with its digest if something states one.
struct Part {
    path: PathBuf,
    digest: Option<Digest>,
}

impl Part {
    fn described(descriptor: &Descriptor) -> Self {
        Self { path: descriptor.digest.path(), digest: Some(descriptor.digest.clone()) }
    }

    fn named(path: &str) -> Self {
        Self { path: path.into(), digest: None }
    }

    fn check(&self, found: &Digest) -> Result<(), Error> {
        self.digest.iter().try_for_each(|digest| digest.expect(found, self.path.display()))
    }
}

enum Files {
    Folder(PathBuf),
    Archive(Tree),
}

impl Files {
    fn open(path: &Path, scratch: &Path) -> Result<Self, Error> {
        if path.is_dir() {
            return Ok(Self::Folder(path.into()));
        }
        let mut tree = Tree::new(&scratch.join("archive"))?;
        let (archive, _) = open_archive(path).map_err(Error::reading("it"))?;
        match layer::apply(&mut tree, Hashing::new(archive), "the archive") {
            // The tar crate quotes the bytes that it took for a header.
            Err(Error::Read { .. }) => Err(Error::NotAnImage("it is no whole tar archive".into())),
            applied => applied.map(|()| Self::Archive(tree)),
        }
    }

    fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        let file = match self {
            Self::Folder(folder) => Some(folder.join(path)).filter(|file| file.is_file()),
            Self::Archive(tree) => tree.contents(path).map(Path::to_owned),
        };
        file.ok_or_else(|| io::Error::other("it is missing"))
    }

    fn read(&self, part: &Part) -> Result<Vec<u8>, Error> {
        let mut json = Vec::new();
        let file = self.locate(&part.path).and_then(File::open);
        file.and_then(|file| match file.metadata()?.len() {
            0..=LARGEST_DOCUMENT => file.take(LARGEST_DOCUMENT).read_to_end(&mut json),
            _ => Err(io::ErrorKind::FileTooLarge.into()),
        })
        .map_err(Error::reading(part.path.display()))?;
        part.check(&Digest::of(&json))?;
        Ok(json)
    }

    fn document<D: DeserializeOwned>(&self, part: &Part) -> Result<D, Error> {
        parse(&self.read(part)?, part)
    }

    /// The configuration and the layers.
    fn choose(&self, tag: Option<&str>) -> Result<(Part, Vec<Part>), Error> {
        let (index, saved) = (Part::named("index.json"), Part::named("manifest.json"));
        let [has_index, is_saved] = [&index, &saved].map(|part| self.locate(&part.path).is_ok());
        if has_index {
            let index: Listing = self.document(&index)?;
            // Some versions of Docker leave the index empty for an image without a tag.
            if !index.manifests.is_empty() || !is_saved {
                return self.descend(with_tag(index.manifests, tag, Descriptor::names)?);
            }
        } else if !is_saved {
            return Err(Error::NotAnImage("it has no index.json and no manifest.json".into()));
        }
        let tags = |image: &SavedImage| image.repo_tags.clone();
        match &with_tag(self.document(&saved)?, tag, tags)?[..] {
            [image] => {
                let path = PathBuf::from(&image.config);
                let stem = path.file_stem().unwrap_or_default().to_string_lossy();
                let digest = format!("sha256:{}", stem.trim_start_matches("sha256:")).try_into();
                let layers = image.layers.iter().map(|layer| Part::named(layer)).collect();
                Ok((Part { digest: digest.ok(), path }, layers))
            }
            [] => Err(Error::NotAnImage("its manifest.json lists no image".into())),
            several => Err(Error::Ambiguous(list(several.iter().flat_map(tags)))),
        }
    }

    fn descend(&self, mut manifests: Vec<Descriptor>) -> Result<(Part, Vec<Part>), Error> {
        for _ in 0..DEEPEST_INDEX {
            let listing: Listing =
                self.document(&Part::described(for_our_platform(&manifests)?))?;
            if let Some(config) = &listing.config {
                let layers = listing.layers.iter().map(Part::described).collect();
                return Ok((Part::described(config), layers));
            }
            manifests = listing.manifests;
        }
        Err(Error::TooDeep)
    }

    fn apply(&self, part: &Part, diff_id: &Digest, tree: &mut Tree) -> Result<Layer, Error> {
        let what = format!("the layer {}", part.path.display());
        let unreadable = Error::reading(&what);
        let file = self.locate(&part.path).map_err(&unreadable)?;
        let digest = File::open(&file).and_then(|it| Hashing::new(it).finish());
        let digest = digest.map_err(&unreadable)?;
        part.check(&digest)?;
        let (archive, media_type) = open_archive(&file).map_err(&unreadable)?;
        let mut archive = Hashing::new(archive);
        layer::apply(tree, &mut archive, &what)?;
        diff_id.expect(&archive.finish().map_err(&unreadable)?, &what)?;
        Ok(Layer { file, digest, media_type })
    }
}

fn parse<D: DeserializeOwned>(json: &[u8], part: &Part) -> Result<D, Error> {
    serde_json::from_slice(json)
        .map_err(|cause| Error::Malformed { what: part.path.display().to_string(), cause })
}

/// A tag may leave out the registry, or the whole repository.
fn with_tag<T>(
    mut images: Vec<T>,
    tag: Option<&str>,
    names: impl Fn(&T) -> Vec<String>,
) -> Result<Vec<T>, Error> {
    let Some(wanted) = tag else { return Ok(images) };
    let tags = list(images.iter().flat_map(&names));
    let is_wanted = |name: &String| {
        name.strip_suffix(wanted).is_some_and(|rest| rest.is_empty() || rest.ends_with([':', '/']))
    };
    images.retain(|image| names(image).iter().any(is_wanted));
    if images.is_empty() {
        Err(Error::NoSuchTag { wanted: wanted.into(), tags })
    } else {
        Ok(images)
    }
}

fn for_our_platform(manifests: &[Descriptor]) -> Result<&Descriptor, Error> {
    let fits = |it: &&Descriptor| {
        !it.is_attachment() && it.platform.as_ref().is_none_or(Platform::is_supported)
    };
    let variant = |it: &Descriptor| it.platform.as_ref().and_then(|it| it.variant.clone());
    // The baseline variant sorts first, and runs on every processor.
    let Some(chosen) = manifests.iter().filter(fits).min_by_key(|it| variant(it)) else {
        return Err(match list(manifests.iter().flat_map(|it| &it.platform).map(Platform::name)) {
            _ if manifests.is_empty() => Error::NotAnImage("its index lists no image".into()),
            platforms => Error::Platform(platforms),
        });
    };
    let others = || manifests.iter().filter(fits).filter(|it| it.digest != chosen.digest);
    if others().any(|it| it.names() != chosen.names()) {
        return Err(Error::Ambiguous(list(manifests.iter().flat_map(Descriptor::names))));
    }
    // Entries that name a platform are builds of one image. Others are several images.
    if chosen.names().is_empty() && others().any(|it| it.platform.is_none()) {
        return Err(Error::Untagged);
    }
    Ok(chosen)
}

fn list(names: impl Iterator<Item = String>) -> String {
    let names = Vec::from_iter(names.collect::<BTreeSet<_>>());
    if names.is_empty() { "(none)".into() } else { names.join(", ") }
}
