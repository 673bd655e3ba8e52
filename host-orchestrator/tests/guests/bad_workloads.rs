//! Each of these gets one message that names the cause, exit status 2, and no output.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::image_builder::Layer;
use crate::project::{Project, assert_fails, stuck_kernel};

#[test]
fn mistakes_in_the_workload_are_found_before_a_guest_boots() {
    let project = Project::plain();
    project.write("key", "the same").write("copy", "the same");
    let secret = |values| format!("command = ['id']\n[[secrets.files]]\npath = '/key'\n{values}");
    for (settings, cause) in [
        ("\nprots = [80]".into(), "line 4"),
        (String::new(), "the image has no command"),
        ("command = ['openssl']".into(), "no executable file openssl"),
        ("command = ['id']\nuser = 'app'".into(), "no user named app"),
        ("command = ['id']\nready.run = ['curl']".into(), "no executable file curl"),
        ("command = ['id']\nguest.kernel = 'nowhere'".into(), "nowhere: No such file"),
        ("attestation.min_tcb = 'spn=24'".into(), "attestation.min_tcb: "),
        ("attestation.key_server = 'kds'".into(), "attestation.key_server: "),
        (secret("staging = 'lost'"), "lost, the staging value of /key"),
        (secret("staging = 'key'\nproduction = 'copy'"), "needs a throwaway value"),
    ] {
        project.workload(&settings).assert_refused(&[cause]);
    }
    project.write("workload.toml", "version = 1\nimage = 'imge'");
    project.assert_refused(&["the image imge: it does not exist"]);
}

#[test]
fn a_workload_that_is_missing_or_cannot_be_recorded_is_named() {
    let project = Project::plain();
    project.assert_refused(&["workload.toml does not exist", "cfxctl init"]);
    let latin1 = project.folder.join(OsStr::from_bytes(b"caf\xe9.toml"));
    fs::write(&latin1, "version = 1\nimage = 'image'").unwrap();
    assert_fails(project.cfxctl(&["harden", "--workload"]).arg(latin1), 2, &["is not UTF-8"]);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let project = Project::plain();
    let secret = "[[secrets.files]]\npath = '/key'\nstaging = '~/clé perdue'";
    project.write(
        "elsewhere.toml",
        format!("version = 1\nimage = '~/image'\nargs = ['id']\n{secret}"),
    );
    let home = project.folder.join("home");
    fs::create_dir(&home).unwrap();
    fs::rename(project.folder.join("image"), home.join("image")).unwrap();
    let mut harden = project.cfxctl(&["harden", "--workload"]);
    harden.arg(project.folder.join("elsewhere.toml")).env("HOME", &home);
    assert_fails(&mut harden, 2, &[&format!("cannot read {}/clé perdue,", home.display())]);
}

#[test]
fn programs_that_cannot_run_or_be_hardened_are_named() {
    let elf = fs::read("/usr/bin/cat").unwrap();
    let patched = |offset: usize, byte| [&elf[..offset], &[byte], &elf[offset + 1..]].concat();
    let programs = [
        ("arm", patched(18, 183), "/arm: "),
        ("narrow", patched(4, 1), "32-bit"),
        ("cut", elf[..2000].to_vec(), "truncated"),
        ("lonely", fs::read("/usr/bin/openssl").unwrap(), "libssl.so.3, which is missing"),
        ("script", b"#!/bin/sh\r\n".to_vec(), "needs /bin/sh\\r"),
    ];
    let layer = Layer::default().file("usr/bin/.wh.sh", "");
    let layer = programs.iter().fold(layer, |layer, it| layer.owned(it.0, &it.1, 0o755, 0));
    let project = Project::new(layer, json!({}));
    for (name, _, cause) in &programs {
        project.workload(&format!("command = ['/{name}']")).assert_refused(&[name, cause]);
    }
    project.workload("command = 'id | cat'").assert_refused(&["no /bin/sh", "list of words"]);
}

#[test]
fn a_jit_and_fips_mode_are_refused_before_a_guest_boots() {
    let programs = ["luajit", "gpgv"].map(|name| format!("/usr/bin/{name}"));
    let project = Project::new(Layer::of_programs(&programs), json!({}));
    for (settings, cause) in [
        ("command = ['luajit', '-v']", "-joff"),
        ("command = ['gpgv']\nenv.LIBGCRYPT_FORCE_FIPS_MODE = '1'", "runs in FIPS mode"),
    ] {
        project.workload(settings).assert_refused(&[cause]);
    }
}

#[test]
fn a_command_that_fails_is_quoted() {
    Project::plain().workload("[[exercise]]\nrun = ['cat', '/absent']").assert_refused(&[
        "exercise 1 (cat /absent) failed with status 1",
        "cat: /absent: No such file",
    ]);
}

#[test]
fn a_command_that_hangs_is_stopped() {
    Project::plain()
        .workload("command = ['sleep', '1000']\ntimeouts.exercise = 1")
        .assert_refused(&["did not end within 1 s", "a server needs `ports` or `ready`"]);
}

#[test]
fn a_server_that_ends_is_quoted() {
    Project::plain()
        .workload("command = 'echo no licence >&2; exit 7'\nports = [80]")
        .assert_refused(&["the server ended with status 7 before it was ready", "no licence"]);
}

#[test]
fn a_server_that_never_listens_times_out() {
    Project::plain()
        .workload("command = ['sleep', '1000']\nports = [80]\ntimeouts.ready = 1")
        .assert_refused(&["not ready within 1 s", "nothing listens on port 80"]);
}

#[test]
fn a_secret_that_is_never_read_is_refused() {
    Project::plain()
        .write("key", "throwaway")
        .workload("command = 'true'\n[[secrets.files]]\npath = '/run/key'\nstaging = 'key'")
        .assert_refused(&["the secret /run/key was never read"]);
}

#[test]
fn a_guest_that_does_not_boot_times_out_with_the_end_of_its_console() {
    let project = Project::plain();
    project.workload("command = ['id']\nguest.kernel = 'kernel'\ntimeouts.boot = 10");
    project.write("kernel", stuck_kernel("no root device\n"));
    project.assert_refused(&["did not boot within 10 s", "console ends with:\n  no root device"]);
    project.write("kernel", "not a kernel").assert_refused(&["QEMU ended", "qemu"]);
}

#[test]
fn commands_for_guests_refuse_what_they_cannot_do() {
    let project = Project::plain();
    project.workload("command = ['id']");
    for (arguments, cause) in [
        (&["enroll", "vm", "a"][..], "first run: cfxctl harden --workload"),
        (&["enroll", "vm", "../a"], "cannot be a guest's name"),
        (&["enroll", "vm", "a", "--connect", "test:///default"], "needs libvirt's QEMU driver"),
        (&["enroll", "vm", "a", "--connect", "qemu:///embed?root=a"], "/system or /session"),
        (&["enroll", "vm", "a", "--connect", "a host"], "is no URI of a host"),
    ] {
        assert_fails(&mut project.on_workload(arguments), 2, &[cause]);
    }
    for command in ["status", "logs", "stop"] {
        assert_fails(&mut project.cfxctl(&[command, "a"]), 2, &["no guest named a"]);
    }
    assert!(!project.folder.join("state").exists());
}
