//! Finding the program, its libraries, its plug-ins and its children.

use std::fs;
use std::os::unix::fs::symlink;

use cfx_formats::report::{OpenKind, Report};

use crate::harness::{Sandbox, assert_protected};

fn has_module(report: &Report, path: &str) -> bool {
    report.modules.iter().any(|module| module.path.ends_with(path))
}

#[test]
fn a_link_in_path_keeps_its_name_and_finds_its_private_libraries() {
    let sandbox = Sandbox::new();
    for folder in ["app/bin", "app/lib", "extra", "links"] {
        fs::create_dir_all(sandbox.path(folder)).unwrap();
    }
    sandbox.compile_with("cc", "programs/empty", "-shared -o extra/libfar.so");
    sandbox.compile_with("cc", "programs/empty", "-shared -o app/lib/libnear.so");
    let flags = "-Wl,--no-as-needed,-rpath,$ORIGIN/../lib -Lapp/lib -lnear -Lextra -lfar";
    sandbox.compile_with("cc", "programs/mixer", &format!("-o app/bin/mixer {flags}"));
    symlink("../app/bin/mixer", sandbox.path("links/alias")).unwrap();
    sandbox.shell(
        0,
        r#"PATH=links:$PATH LD_LIBRARY_PATH=extra \
           "$CFXCTL" harden --out out --secret-file key1 -- alias key1"#,
    );
    let report = sandbox.report();
    assert!(has_module(&report, "app/lib/libnear.so") && has_module(&report, "extra/libfar.so"));
    assert_eq!(sandbox.listing("out/bin"), [sandbox.path("out/bin/alias")]);
    sandbox.shell(0, r#"cd app && "$CFXCTL" verify ../out -- ../key2"#);
}

#[test]
fn modules_that_the_analysis_never_loaded_still_load() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/convert");
    let report = sandbox.harden("-- ./convert");
    for name in ["gconv/EUC-JP.so", "gconv/libJIS.so", "libgcc_s.so.1", "libnss_files.so.2"] {
        let module = report.modules.iter().find(|module| module.path.ends_with(name));
        assert!(module.is_some_and(|module| !module.profiled), "{name}");
    }
    sandbox.assert_same_output("./convert", "out/bin/convert", "EUC-JP");
}

#[test]
fn a_damaged_optional_module_is_left_open() {
    let sandbox = Sandbox::with_mixer();
    sandbox.write("libnss_dns.so.2", "not a library");
    sandbox.shell(
        0,
        r#"LD_LIBRARY_PATH=. "$CFXCTL" harden --out out --secret-file key1 -- ./mixer key1"#,
    );
    let report = sandbox.report();
    assert_protected(&report.verification);
    let mut open = report.open.iter().filter(|item| item.kind == OpenKind::UnhardenedModule);
    assert!(open.any(|item| item.detail.contains("libnss_dns.so.2")), "{:#?}", report.open);
}

#[test]
fn static_and_musl_programs() {
    let sandbox = Sandbox::new();
    for (compiler, flags) in [("cc", "-static"), ("musl-gcc", "")] {
        sandbox.compile_with(compiler, "programs/mixer", &format!("-o mixer {flags}"));
        assert_protected(&sandbox.harden("--secret-file key1 -- ./mixer key1").verification);
        sandbox.assert_same_output("./mixer", "out/bin/mixer", "key2");
    }
}

#[test]
fn a_child_that_holds_the_secret_is_hardened_with_the_shell_between() {
    let sandbox = Sandbox::with_mixer();
    sandbox.compile_with("cc", "programs/mixer", "-O1 -o child");
    let report = sandbox.harden("--secret-file key1 -- ./mixer message1 spawn './child key1'");
    assert_protected(&report.verification);
    assert!(sandbox.path("out/bin/child").exists());
    assert!(report.open.iter().all(|item| item.kind != OpenKind::UnhardenedProgram));
}

#[test]
fn a_child_that_held_no_secret_is_hardened_for_the_day_when_it_does() {
    let sandbox = Sandbox::with_mixer();
    let report = sandbox.harden("--secret-file key1 -- ./mixer key1 spawn /bin/true");
    assert_protected(&report.verification);
    assert!(has_module(&report, "true") && sandbox.path("out/bin/true").exists());
    assert!(report.open.iter().all(|item| item.kind != OpenKind::UnhardenedProgram));
}
