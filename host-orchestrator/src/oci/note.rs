//! One file in a registry, as an ordinary image, since every registry takes those.

use std::fs;
use std::path::Path;

use serde_json::json;

use super::source::{Source, push};
use super::tree::{Kind, Node, Tree};
use super::{Error, Image, LayerBuilder};
use crate::system::tool;

const PATH: &str = "/note.json";

/// The distribution specification has a registry say one of the first two of a tag or repository that it
/// lacks. Harbor says "artifact NAME not found", or the same of a repository.
fn tells_of_absence(said: &str) -> bool {
    let harbor = |kind| {
        let rest = said.split_once(kind).and_then(|(_, rest)| rest.split_once(' '));
        rest.is_some_and(|(_, rest)| rest.starts_with("not found"))
    };
    ["manifest unknown", "name unknown"].iter().any(|it| said.contains(it))
        || [": artifact ", ": repository "].into_iter().any(harbor)
}

/// `scratch` need not exist yet, here and below.
pub fn push_note(reference: &str, contents: &[u8], scratch: &Path) -> Result<(), Error> {
    let rootfs = json!({ "type": "layers", "diff_ids": [] });
    let config =
        serde_json::from_value(json!({ "architecture": "amd64", "os": "linux", "rootfs": rootfs }));
    let config =
        config.map_err(|cause| Error::Malformed { what: "an empty image".into(), cause })?;
    let empty = Image { id: String::new(), tree: Tree::new(scratch)?, config, layers: Vec::new() };
    let (file, layout) = (scratch.join("note"), scratch.join("layout"));
    fs::write(&file, contents).map_err(Error::writing(&file))?;
    let mut layer = LayerBuilder::over(&empty.tree);
    layer.add(Path::new(PATH), Node::public(Kind::File(file)));
    empty.write_layout(&layer, empty.run_config(), &layout)?;
    push(&layout, reference).map(drop)
}

/// Nothing if the registry has no such tag.
pub fn fetch_note(reference: &str, scratch: &Path) -> Result<Option<Vec<u8>>, Error> {
    let image = match Image::open(&Source::Registry(reference.into()), scratch) {
        Err(Error::Fetch(tool::Error::Failed(said))) if tells_of_absence(&said) => return Ok(None),
        opened => opened?,
    };
    let file = image.tree.contents(Path::new(PATH));
    let file = file.ok_or_else(|| Error::NotAnImage(format!("it holds no {PATH}")))?;
    fs::read(file).map(Some).map_err(Error::reading(PATH))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_missing_tag_or_repository_counts_as_absent() {
        for (said, is_absent) in [
            ("manifest unknown", true),
            ("name unknown: repository name not known to registry", true),
            ("unknown: artifact team/web:drift not found", true),
            ("unknown: repository team/web not found", true),
            ("unauthorized: project team not found", false),
            ("unknown: repository team/web is read only; token not found", false),
            ("StatusCode: 404, 404 page not found", false),
        ] {
            let said = format!("reading manifest drift in registry.example/team/web: {said}");
            assert_eq!(super::tells_of_absence(&said), is_absent, "{said}");
        }
    }
}
