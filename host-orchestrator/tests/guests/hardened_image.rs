//! The layout that cfx writes, as other tools see it.

use std::fs;
use std::path::Path;
use std::process::Command;

use cfxctl::oci::{Kind, LayerBuilder, Node};
use serde_json::{Value, json};

use crate::image_builder::{Layer, Layout, digest, open, succeed, text};

#[test]
fn skopeo_accepts_the_original_layers_with_one_more() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let base = Layer::default().folder("home", 0o750, 7).owned("home/tool", "original", 0o4750, 7);
    Layout::of(
        &folder.join("image"),
        std::slice::from_ref(&base),
        json!({ "Labels": { "kept": "yes" } }),
    );
    let original = open(folder, "image").unwrap();
    fs::write(folder.join("launcher"), "launcher").unwrap();
    let tool = Path::new("/home/tool");
    let attributes = original.tree.node(tool).unwrap().attributes.clone();
    let mut top = LayerBuilder::over(&original.tree);
    top.add(tool, Node { kind: Kind::File(folder.join("launcher")), attributes });
    original.write_layout(&top, original.run_config(), &folder.join("out")).unwrap();

    let skopeo =
        |arguments: &[&str]| succeed(Command::new("skopeo").current_dir(folder).args(arguments));
    let seen: Value = serde_json::from_slice(&skopeo(&["inspect", "oci:out:hardened"])).unwrap();
    assert_eq!(seen["Labels"]["kept"], "yes");
    assert_eq!(seen["Layers"].as_array().unwrap().len(), 2);
    assert_eq!(seen["Layers"][0], digest(&base.tar()));
    skopeo(&["copy", "oci:out", "docker-archive:copy.tar:app:hardened"]);
    let copy = open(folder, "copy.tar").unwrap();
    assert_eq!(text(&copy, "/home/tool").unwrap(), "launcher");
    let owners = copy.tree.nodes().map(|(_, node)| (node.attributes.mode, node.attributes.uid));
    assert_eq!(owners.collect::<Vec<_>>(), [(0o750, 7), (0o4750, 7)]);
}
