//! What the last release wrote, in `stored/`, still opens.

use std::fs;
use std::path::{Path, PathBuf};

use cfx_formats::document::Document;
use cfx_formats::manifest::Manifest;
use cfx_formats::profile::Profile;
use cfx_formats::report::Report;
use cfx_formats::settings::Level;

use crate::harness::{Sandbox, text};

fn folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/local/stored")
}

#[test]
fn a_folder_of_level_fast_opens_whole() {
    let read = |name| fs::read(folder().join(name)).unwrap();
    let report = Report::from_json(&read("report.json")).unwrap();
    assert_eq!(report.masking.level, Level::Fast);
    assert!(report.verification.before.expected_by_chance > 0.0);
    assert!(!Profile::from_json(&read("profile.json")).unwrap().modules[0].sites.is_empty());
    assert_eq!(Manifest::from_json(&read("manifest.json")).unwrap().secrets.names().len(), 1);

    let sandbox = Sandbox::new();
    for options in ["", "--html"] {
        let line = format!("cfxctl report '{}' {options}", folder().display());
        let shown = text(&sandbox.run(0, &line).stdout);
        assert!(shown.contains("paths that the analysis did not see"), "{shown}");
    }
}
