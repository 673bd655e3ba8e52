//! What layers do to each other, and what they cannot do to this machine.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use cfxctl::oci::{Error, Image};
use serde_json::json;
use tar::EntryType;
use tempfile::TempDir;

use crate::image_builder::{Layer, Layout, open, text};

fn stack(layers: &[Layer]) -> (TempDir, Result<Image, Error>) {
    let folder = tempfile::tempdir().unwrap();
    Layout::of(&folder.path().join("image"), layers, json!(null));
    let image = open(folder.path(), "image");
    (folder, image)
}

fn paths(image: &Image) -> Vec<&str> {
    image.tree.nodes().map(|(path, _)| path.to_str().unwrap()).collect()
}

#[test]
fn whiteouts_hide_lower_layers_only() {
    let lower = ["gone", "tree/deep/file", "tree-not", "opaque/old", "opaque/sub/old", "again"];
    let lower = lower.iter().fold(Layer::default(), |layer, name| layer.file(name, "lower"));
    let upper = [".wh.gone", ".wh.tree", "opaque/sub/early", "opaque/.wh..wh..opq", "opaque/late"];
    let upper = upper.iter().fold(Layer::default(), |layer, name| layer.file(name, ""));
    let (_folder, image) = stack(&[lower, upper.file("again", "upper").file(".wh.again", "")]);
    let image = image.unwrap();
    let left =
        ["/again", "/opaque", "/opaque/late", "/opaque/sub", "/opaque/sub/early", "/tree-not"];
    assert_eq!(paths(&image), left);
    assert_eq!(text(&image, "/again").unwrap(), "upper");
}

#[test]
fn an_entry_replaces_one_of_another_kind_and_a_folder_keeps_its_files() {
    let lower = Layer::default().file("a/file", "").file("b", "").file("c/file", "");
    let upper = Layer::default().file("a", "").folder("b/", 0o755, 0).folder("./c/", 0o700, 9);
    let (_folder, image) =
        stack(&[lower, upper.entry(EntryType::Char, "tty", "", b"", (0o666, 0))]);
    let image = image.unwrap();
    assert_eq!(paths(&image), ["/a", "/b", "/c", "/c/file"]);
    assert_eq!(image.tree.node(Path::new("/c")).unwrap().attributes.uid, 9);
}

#[test]
fn a_hard_link_keeps_the_contents_that_it_was_made_to() {
    let lower = Layer::default().file("first", "old").hard_link("second", "./first");
    let upper = Layer::default().hard_link("third", "/second").file("first", "new");
    let (_folder, image) = stack(&[lower, upper]);
    let texts =
        ["/first", "/second", "/third"].map(|path| text(image.as_ref().unwrap(), path).unwrap());
    assert_eq!(texts, ["new", "old", "old"]);
}

#[test]
fn owners_and_modes_reach_the_guest_and_never_this_machine() {
    let layer =
        Layer::default().folder("closed", 0, 70_000).owned("closed/tool", "x", 0o4111, 1234);
    let layer = layer.hard_link("alias", "closed/tool");
    let (folder, image) = stack(&[layer]);
    let (tree, root) = (image.unwrap().tree, folder.path().join("root"));
    tree.materialize(&root).unwrap();
    let mode = |path| fs::metadata(root.join(path)).unwrap().permissions().mode() & 0o7700;
    assert_eq!((mode("closed"), mode("closed/tool")), (0o700, 0o700));

    let mut bytes = Vec::new();
    tree.write_archive(&mut bytes).unwrap();
    let mut archive = tar::Archive::new(&bytes[..]);
    let headers = archive.entries().unwrap().map(|entry| entry.unwrap().header().clone());
    let seen: Vec<_> =
        headers.map(|it| (it.entry_type(), it.mode().unwrap(), it.uid().unwrap())).collect();
    let file = |kind| (kind, 0o4111, 1234);
    assert_eq!(
        seen,
        [file(EntryType::Regular), (EntryType::Directory, 0, 70_000), file(EntryType::Link)]
    );
}

#[test]
fn absolute_paths_and_symbolic_links_stay_inside_the_root() {
    let outside = tempfile::tempdir().unwrap();
    let place = outside.path().to_str().unwrap();
    fs::write(outside.path().join("victim"), "untouched").unwrap();
    let layer = Layer::default()
        .file(&format!("{place}/absolute"), "1")
        .symlink("out", place)
        .file("out/victim", "2")
        .symlink("up", &format!("../../../../..{place}"))
        .file("up/relative", "3")
        .symlink("last", &format!("{place}/victim"))
        .file("last", "4");
    let (folder, image) = stack(&[layer, Layer::default().file("out/.wh.victim", "")]);
    let image = image.unwrap();
    image.tree.materialize(&folder.path().join("root")).unwrap();
    let inside = |name| text(&image, &format!("{place}/{name}"));
    assert_eq!(
        ["absolute", "victim", "relative"].map(inside),
        [Some("1".into()), None, Some("3".into())]
    );
    assert_eq!(fs::read_dir(place).unwrap().count(), 1);
    assert_eq!(fs::read(outside.path().join("victim")).unwrap(), b"untouched");
}

#[test]
fn entries_that_lead_nowhere_in_the_image_are_refused() {
    let outside = tempfile::NamedTempFile::new().unwrap();
    let (file, new) = (outside.path().to_str().unwrap(), Layer::default);
    for (layer, cause) in [
        (new().file("a/../../escape", ""), "leads outside"),
        (new().file("a/.wh...", ""), "leads outside"),
        (new().hard_link("link", &format!("../..{file}")), "leads outside"),
        (new().hard_link("link", file), "link to nothing"),
        (new().symlink("top", "/").hard_link("link", &format!("top{file}")), "link to nothing"),
        (new().symlink("loop", "loop").file("loop/file", ""), "loop of symbolic links"),
        (new().file("file", "").file("file/below", ""), "not a folder"),
    ] {
        let message = stack(&[layer]).1.err().expect(cause).to_string();
        assert!(message.contains(cause), "{message}");
    }
}
