//! `cfxctl init`, and each preset's way through the staging guest.

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use cfx_formats::document::Document;
use cfx_formats::receipts::Written;
use cfx_formats::report::Report;
use cfx_formats::workload::{self, Workload};
use cfxctl::oci::{Image, Source};
use cfxctl::workload::file::{Stage, WorkloadFile};

use crate::harness::{Sandbox, text};
use crate::site::assert_clean;

const PRESETS: [&str; 8] =
    ["nginx", "haproxy", "lighttpd", "caddy", "postgres", "pgbouncer", "ssh-agent", "minisign"];

#[test]
fn each_preset_has_every_file_and_program_that_its_workload_names() {
    let sandbox = Sandbox::new();
    for preset in PRESETS {
        sandbox.run(0, &format!("cfxctl init --preset {preset} new/{preset}"));
        let workload = WorkloadFile::load(&sandbox.path(&format!("new/{preset}"))).unwrap();
        workload.mounts(Stage::Staging).unwrap();
        for secret in &workload.settings.secrets.files {
            let Some(workload::Source::File(staging)) = &secret.staging else {
                panic!("{secret:?}")
            };
            let staging = workload.locate(staging);
            assert_eq!(staging.metadata().unwrap().mode() & 0o077, 0, "{staging:?}");
        }
        let image = workload.open_image(&sandbox.path(&format!("scratch-{preset}"))).unwrap();
        let has = |folder| image.tree.node(&Path::new(folder).join(preset)).is_some();
        let path = workload.settings.env.get(&workload::Variable("PATH".into()));
        let path = path.map_or("/usr/bin:/usr/sbin", String::as_str);
        assert!(path.split(':').any(has), "{preset} is not in {path}");
        let hidden = |path: &std::path::PathBuf| path.to_string_lossy().contains("/.cfx");
        assert!(!sandbox.listing(&format!("new/{preset}")).iter().any(hidden));
    }
    assert_ne!(
        sandbox.read("new/nginx/staging/tls.key"),
        sandbox.read("new/haproxy/staging/tls.key")
    );
}

#[test]
fn the_starter_is_valid_with_and_without_its_commented_settings() {
    let sandbox = Sandbox::new();
    let written = Written::from_json(&sandbox.run(0, "cfxctl init --json").stdout).unwrap();
    assert!(matches!(&written.paths[..], [path] if path.ends_with("workload.toml")));
    let starter = text(&sandbox.read("workload.toml"));
    assert!(!Workload::parse(starter.as_bytes()).unwrap().is_server());
    let filled = starter.replace("\n# ", "\n## ").replace("\n#", "\n");
    assert!(Workload::parse(filled.as_bytes()).unwrap().is_server());
}

#[test]
fn a_named_image_is_found_from_the_workloads_folder() {
    let sandbox = Sandbox::new();
    sandbox.run(0, "cfxctl init --preset minisign 'first \"one\"'");
    sandbox.run(0, "cfxctl init --preset minisign --image 'first \"one\"/image' second");
    assert!(!sandbox.path("second/image").exists());
    let first = Source::Local { path: sandbox.path("first \"one\"/image"), tag: None };
    let workload = WorkloadFile::load(&sandbox.path("second")).unwrap();
    let named = workload.open_image(&sandbox.path("scratch1")).unwrap();
    assert_eq!(named.id, Image::open(&first, &sandbox.path("scratch2")).unwrap().id);
}

#[test]
fn a_refusal_writes_nothing() {
    let sandbox = Sandbox::new();
    sandbox.write("nginx.conf", "mine");
    let before = sandbox.listing("");
    for (arguments, causes) in [
        ("--preset nginx", &["nginx.conf exists"][..]),
        ("--preset apache", &PRESETS),
        ("--image missing.tar", &["missing.tar", "does not exist"]),
        ("nginx.conf", &["cannot write to nginx.conf"]),
    ] {
        let said = text(&sandbox.run(2, &format!("cfxctl init {arguments}")).stderr);
        assert!(causes.iter().all(|cause| said.contains(cause)), "{said}");
        assert_eq!(sandbox.listing(""), before);
    }
    assert_eq!(sandbox.read("nginx.conf"), b"mine");
}

macro_rules! through_the_staging_guest {
    ($($test:ident: $preset:literal),*) => {$(
        #[test]
        #[ignore = "four passes under emulation"]
        fn $test() {
            harden_as_it_comes($preset);
        }
    )*};
}

through_the_staging_guest!(
    soak_the_nginx_preset_is_protected: "nginx",
    soak_the_haproxy_preset_is_protected: "haproxy",
    soak_the_lighttpd_preset_is_protected: "lighttpd",
    soak_the_caddy_preset_is_protected: "caddy",
    soak_the_postgres_preset_is_protected: "postgres",
    soak_the_pgbouncer_preset_is_protected: "pgbouncer",
    soak_the_ssh_agent_preset_is_protected: "ssh-agent",
    soak_the_minisign_preset_is_protected: "minisign"
);

fn harden_as_it_comes(preset: &str) {
    let sandbox = Sandbox::new();
    sandbox.run(0, &format!("cfxctl init --preset {preset}"));
    let output = sandbox.run(0, "cfxctl harden --workload workload.toml");
    println!("{}{}", text(&output.stderr), text(&output.stdout));
    let report = Report::from_json(&sandbox.read("workload.release/report.json")).unwrap();
    assert_clean(&report.verification);
}
