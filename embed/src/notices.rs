//! The licence notices of the crates that go into a program, from the crates' own files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use cargo_metadata::{DependencyKind, Metadata, MetadataCommand, Package};

use crate::{TARGET, workspace_root};

const FILE_NAMES: [&str; 6] = ["licence", "license", "copying", "copyright", "notice", "unlicense"];

/// For the workspace's `members`, and all that they link. Crates with the same text share one copy.
pub fn notices(members: &[&str]) -> Result<String, String> {
    let metadata = MetadataCommand::new()
        .current_dir(workspace_root())
        .other_options(["--locked", "--filter-platform", TARGET].map(String::from))
        .exec()
        .map_err(|error| format!("cannot list the dependencies: {error}"))?;
    let (mut notices, mut texts) = (String::new(), BTreeMap::<_, Vec<_>>::new());
    for package in linked(&metadata, members) {
        let Package { name, version, license, authors, .. } = package;
        let folder = package.manifest_path.as_std_path().with_file_name("");
        let files = licence_files(&folder);
        let terms = license.as_deref().or((!files.is_empty()).then_some("see its text below"));
        notices += &format!("{name} {version}: {}", terms.ok_or(format!("{name} has no licence"))?);
        if files.is_empty() && !authors.is_empty() {
            notices += &format!(", by {}", authors.join(", "));
        }
        notices += "\n";
        for file in files {
            let text = fs::read(&file).map_err(|error| format!("{}: {error}", file.display()))?;
            let owner = format!("{name}/{}", file.strip_prefix(&folder).unwrap_or(&file).display());
            let text = String::from_utf8_lossy(&text).trim().replace("\r\n", "\n");
            texts.entry(text).or_default().push(owner);
        }
    }
    let mut texts = Vec::from_iter(texts.into_iter().map(|(text, owners)| (owners, text)));
    texts.sort();
    notices.extend(texts.iter().map(|(owners, text)| section(&owners.join("\n"), text)));
    Ok(notices)
}

pub fn section(title: &str, text: &str) -> String {
    format!("\n{0}\n{title}\n{0}\n\n{text}\n", "=".repeat(78))
}

/// Sorted, and without the workspace's own.
fn linked<'a>(metadata: &'a Metadata, members: &[&str]) -> Vec<&'a Package> {
    let nodes = metadata.resolve.iter().flat_map(|graph| &graph.nodes);
    let nodes = BTreeMap::from_iter(nodes.map(|node| (&node.id, node)));
    let roots = metadata.packages.iter().filter(|package| members.contains(&package.name.as_str()));
    let (mut pending, mut seen) = (Vec::from_iter(roots.map(|it| &it.id)), BTreeSet::new());
    while let Some(id) = pending.pop() {
        let Some(node) = nodes.get(id).filter(|_| seen.insert(id)) else { continue };
        for dependency in &node.deps {
            if dependency.dep_kinds.iter().any(|it| it.kind == DependencyKind::Normal) {
                pending.push(&dependency.pkg);
            }
        }
    }
    let is_linked = |package: &&Package| package.source.is_some() && seen.contains(&package.id);
    let mut packages = Vec::from_iter(metadata.packages.iter().filter(is_linked));
    packages.sort_by_key(|package| (&package.name, &package.version));
    packages
}

/// A crate that bundles a C library keeps that library's licence one folder down.
fn licence_files(folder: &Path) -> Vec<PathBuf> {
    let entries =
        |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|it| it.path());
    let is_licence = |path: &PathBuf| {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        path.is_file() && !name.ends_with(".rs") && FILE_NAMES.iter().any(|it| name.starts_with(it))
    };
    let paths = entries(folder).flat_map(|entry| entries(&entry).chain([entry]));
    Vec::from_iter(BTreeSet::from_iter(paths.filter(is_licence)))
}
