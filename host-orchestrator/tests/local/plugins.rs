//! Modules that the analysed run never loaded.

use std::fs;

use crate::harness::{Sandbox, text};

fn add_modules(sandbox: &Sandbox, paths: &[&str]) {
    for path in paths {
        fs::create_dir_all(sandbox.path(path).with_file_name("")).unwrap();
        let flags = format!(r#"-shared -fPIC '-DNAME="{path}"' -o {path}"#);
        sandbox.compile_with("cc", "programs/loader", &flags);
    }
}

#[test]
fn modules_are_found_by_neighbour_by_name_and_by_option() {
    let sandbox = Sandbox::new();
    let found = [
        "seen/one.so",
        "seen/neighbour.so",
        "app/lib/loader2/deep/namesake.so",
        "named/file.so",
        "folder/deep/member.so.1",
    ];
    add_modules(&sandbox, &found);
    add_modules(&sandbox, &["named/stranger.so"]);
    fs::create_dir(sandbox.path("app/bin")).unwrap();
    sandbox.compile_with("cc", "programs/loader", "-o app/bin/loader2.1");
    sandbox.harden("--module named/file.so --module folder -- app/bin/loader2.1 seen/one.so");
    sandbox.assert_same_output("app/bin/loader2.1", "out/bin/loader2.1", &found.join(" "));

    let refusal = text(&sandbox.run(3, "out/bin/loader2.1 named/stranger.so").stderr);
    assert!(refusal.contains("stranger.so was not hardened") && refusal.contains("--module"));
    for bad in ["missing.so", "key1", "app/bin"] {
        let line = format!("cfxctl harden --out out --module {bad} -- app/bin/loader2.1");
        assert!(text(&sandbox.run(2, &line).stderr).contains(bad));
    }
}

#[test]
fn a_static_program_loads_modules_from_a_folder_that_it_names() {
    // The folder's path has to be a plain word, which the sandbox's own is not.
    let home = tempfile::tempdir().unwrap();
    let folder = home.path().join("modules").display().to_string();
    let (sandbox, module) = (Sandbox::new(), format!("{folder}/extra.so"));
    add_modules(&sandbox, &[&module]);
    let flags = format!(r#"-static '-DFOLDER="{folder}"' -o loader"#);
    sandbox.compile_with("cc", "programs/loader", &flags);
    sandbox.harden("--mask-everything -- ./loader");
    sandbox.assert_same_output("./loader", "out/bin/loader", &module);
}

#[test]
fn a_static_program_loads_character_sets_and_name_services() {
    let sandbox = Sandbox::new();
    sandbox.compile_with("cc", "programs/lookup", "-static -o lookup");
    sandbox.harden(
        "--mask-everything --module /usr/lib/x86_64-linux-gnu/libnss_compat.so.2 -- ./lookup",
    );
    sandbox.assert_same_output("./lookup", "out/bin/lookup", "EUC-JP");
}
