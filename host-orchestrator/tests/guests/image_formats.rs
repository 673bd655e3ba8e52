//! The forms in which users have images.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::process::Command;
use std::{fs, thread};

use cfx_formats::profile::sha256_hex;
use serde_json::{Value, json};

use crate::image_builder::{Layer, Layout, config, digest, gzip, open, refusal, succeed, text};

const INDEX: &str = "application/vnd.oci.image.index.v1+json";

fn saying(words: &str) -> [Layer; 1] {
    [Layer::default().file("says", words)]
}

fn says(folder: &Path, name: &str) -> String {
    text(&open(folder, name).unwrap(), "/says").unwrap()
}

fn with(mut descriptor: Value, member: &str, value: Value) -> Value {
    descriptor[member] = value;
    descriptor
}

fn for_platform(layout: &Layout, architecture: &str) -> Value {
    let image = layout.image(&saying(architecture), architecture, json!({}));
    with(image, "platform", json!({ "os": "linux", "architecture": architecture }))
}

#[test]
fn layers_may_be_plain_gzip_or_zstd_under_dockers_media_types() {
    let folder = tempfile::tempdir().unwrap();
    let layout = Layout::new(&folder.path().join("image"));
    let layers = ["plain", "gzip", "zstd"].map(|name| Layer::default().file(name, name));
    let in_two = |layer: &Layer, compress: fn(&[u8]) -> Vec<u8>| {
        [compress(&layer.tar()[..700]), compress(&layer.tar()[700..])].concat()
    };
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    let blobs = [layers[0].tar(), in_two(&layers[1], gzip), in_two(&layers[2], zstd)]
        .map(|bytes| layout.blob("application/vnd.docker.image.rootfs.diff.tar.gzip", bytes));
    let config = config(&layers, "amd64", json!({ "Cmd": null, "Env": ["A=b"] }));
    let config = layout.blob("application/vnd.docker.container.image.v1+json", config);
    let members = json!({ "config": config, "layers": blobs });
    layout
        .list(&[layout.document("application/vnd.docker.distribution.manifest.v2+json", members)]);
    let image = open(folder.path(), "image").unwrap();
    for name in ["plain", "gzip", "zstd"] {
        assert_eq!(text(&image, name).unwrap(), name);
    }
    assert_eq!(image.run_config().env, ["A=b"]);
}

#[test]
fn an_index_gives_its_amd64_image_or_names_what_it_has() {
    let folder = tempfile::tempdir().unwrap();
    let layout = Layout::new(&folder.path().join("image"));
    let manifests = ["arm64", "unknown", "amd64"].map(|it| for_platform(&layout, it));
    layout.list(&[layout.document(INDEX, json!({ "manifests": manifests }))]);
    assert_eq!(says(folder.path(), "image"), "amd64");
    let mark = json!({ "io.containerd.manifest.subject": manifests[2]["digest"] });
    let signature =
        with(layout.image(&saying("signature"), "amd64", json!({})), "annotations", mark);
    layout.list(&[signature, manifests[2].clone()]);
    assert_eq!(says(folder.path(), "image"), "amd64");
    layout.list(&manifests[..1]);
    assert!(refusal(folder.path(), "image").contains("it is for linux/arm64"));
    layout.list(&[layout.image(&saying(""), "riscv64", json!({}))]);
    assert!(refusal(folder.path(), "image").contains("it is for linux/riscv64"));
}

#[test]
fn several_images_need_a_tag() {
    let folder = tempfile::tempdir().unwrap();
    let layout = Layout::new(&folder.path().join("image"));
    layout.list(&["v1", "v11"].map(|tag| {
        let names = json!({ "org.opencontainers.image.ref.name": tag });
        with(layout.image(&saying(tag), "amd64", json!({})), "annotations", names)
    }));
    assert_eq!(says(folder.path(), "image:v1"), "v1");
    assert!(refusal(folder.path(), "image").contains("one of: v1, v11"));
    assert!(refusal(folder.path(), "image:1").contains("its tags are: v1, v11"));
    layout.list(&["old", "new"].map(|build| layout.image(&saying(build), "amd64", json!({}))));
    assert!(refusal(folder.path(), "image").contains("none has a tag"));
}

#[test]
fn archives_of_both_docker_styles_are_read() {
    let folder = tempfile::tempdir().unwrap();
    let folder = folder.path();
    let layers = [saying("first"), saying("saved"), saying("first"), saying("saved")].concat();
    Layout::of(&folder.join("image"), &layers, json!({}));
    succeed(Command::new("tar").current_dir(folder).args(["-czf", "new.tgz", "-C", "image", "."]));
    let copy = ["copy", "oci:image", "docker-archive:skopeo.tar:app:v1"];
    succeed(Command::new("skopeo").current_dir(folder).args(copy));

    let config = config(&layers, "amd64", json!({}));
    let config_name = format!("{}.json", sha256_hex(config.as_bytes()));
    let names = ["a/layer.tar", "b/layer.tar", "c/layer.tar", "d/layer.tar"];
    let manifest = json!([{ "Config": config_name, "RepoTags": null, "Layers": names }]);
    let old = Layer::default()
        .file(names[0], layers[0].tar())
        .file(names[1], layers[1].tar())
        .symlink(names[2], "../a/layer.tar")
        .symlink(names[3], "../b/layer.tar")
        .file(&config_name, config)
        .file("manifest.json", manifest.to_string());
    fs::write(folder.join("old.tar"), old.tar()).unwrap();
    fs::write(
        folder.join("untagged.tar"),
        old.clone().file("index.json", r#"{"manifests":null}"#).tar(),
    )
    .unwrap();
    for name in
        ["new.tgz", "old.tar", "untagged.tar", "skopeo.tar", "docker-archive:skopeo.tar:app:v1"]
    {
        assert_eq!(says(folder, name), "saved", "{name}");
    }

    fs::write(folder.join("cut.tar"), &old.tar()[..1000]).unwrap();
    assert!(refusal(folder, "cut.tar").contains("no whole tar archive"));
    fs::write(folder.join("changed.tar"), old.file(names[1], layers[0].tar()).tar()).unwrap();
    assert!(refusal(folder, "changed.tar").contains("b/layer.tar is damaged"));
    fs::write(folder.join("export.tar"), layers[0].tar()).unwrap();
    assert!(refusal(folder, "export.tar").contains("no index.json and no manifest.json"));
}

#[test]
fn every_blob_is_checked_against_its_digest() {
    let folder = tempfile::tempdir().unwrap();
    let layout = Layout::of(&folder.path().join("image"), &saying("whole"), json!({}));
    let blobs: Vec<_> = fs::read_dir(layout.0.join("blobs/sha256")).unwrap().flatten().collect();
    assert_eq!(blobs.len(), 3);
    for path in blobs.iter().map(fs::DirEntry::path) {
        let whole = fs::read(&path).unwrap();
        fs::write(&path, [&whole[..], b" "].concat()).unwrap();
        assert!(refusal(folder.path(), "image").contains("is damaged"));
        fs::remove_file(&path).unwrap();
        assert!(refusal(folder.path(), "image").contains("it is missing"));
        fs::write(&path, whole).unwrap();
    }
    layout.list(&[json!({ "digest": "sha256:../../index.json" })]);
    assert!(refusal(folder.path(), "image").contains("is not a SHA-256 digest"));
}

/// Answers one request as a registry that holds `app:v1`.
fn serve(mut client: TcpStream, layout: &Layout, tagged: &str) {
    let mut request = BufReader::new(&client);
    // A client tries TLS first.
    if !request.fill_buf().is_ok_and(|start| start.starts_with(b"GET ")) {
        let _ = client.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
        return;
    }
    let head: Vec<_> =
        request.lines().map_while(Result::ok).take_while(|it| !it.is_empty()).collect();
    let body = match head[0].split(' ').nth(1).unwrap().rsplit('/').next().unwrap() {
        "" => Some(Vec::new()),
        "v1" => fs::read(layout.path_of(tagged)).ok(),
        digest => fs::read(layout.path_of(digest)).ok(),
    };
    let status = if body.is_some() { "200 OK" } else { "404 Not Found" };
    let unknown = br#"{"errors":[{"code":"MANIFEST_UNKNOWN","message":"manifest unknown"}]}"#;
    let body = body.unwrap_or(unknown.into());
    let document: Value = serde_json::from_slice(&body).unwrap_or_default();
    let (kind, length) = (document["mediaType"].as_str().unwrap_or("application/json"), body.len());
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {length}\r\nConnection: close\r\n\r\n"
    );
    let _ = client.write_all(&[head.as_bytes(), &body].concat());
}

#[test]
fn an_image_is_fetched_from_a_registry_on_loopback() {
    let folder = tempfile::tempdir().unwrap();
    let layout = Layout::new(&folder.path().join("registry"));
    let manifests = ["arm64", "amd64"].map(|it| for_platform(&layout, it));
    let index = layout.document(INDEX, json!({ "manifests": manifests }));
    let layer = layout.path_of(&digest(&saying("amd64")[0].tar()));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let repository = format!("{}/app", listener.local_addr().unwrap());
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            serve(client, &layout, index["digest"].as_str().unwrap());
        }
    });
    assert_eq!(says(folder.path(), &format!("{repository}:v1")), "amd64");
    assert!(
        refusal(folder.path(), &format!("docker://{repository}:v2")).contains("manifest unknown")
    );
    fs::write(layer, saying("forged")[0].tar()).unwrap();
    assert!(refusal(folder.path(), &format!("{repository}:v1")).contains("cannot fetch"));
}
