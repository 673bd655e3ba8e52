//! `cfxctl doctor`, and the refusal to emulate unasked.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use cfx_formats::attestation::Outcome;
use cfx_formats::doctor::{Diagnosis, LaunchReport, SelfCheck};
use cfx_formats::document::Document;
use cfxctl::guest::{BootFiles, Build};

use crate::fleet::trust::with_snp_libvirt;
use crate::image_builder::{checkout, succeed};
use crate::libvirtd::Libvirtd;
use crate::project::{Project, assert_fails};
use crate::waiting::eventually;

fn diagnose(doctor: &mut Command) -> Diagnosis {
    let output = doctor.arg("--json").output().unwrap();
    let diagnosis = Diagnosis::from_json(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(i32::from(!diagnosis.can_launch_snp)));
    diagnosis
}

fn remedy<'a>(diagnosis: &'a Diagnosis, subject: &str) -> Option<&'a str> {
    diagnosis.findings.iter().find(|it| it.subject == subject).unwrap().remedy.as_deref()
}

/// Runs `command` where QEMU is too old for SEV-SNP, whatever this machine has.
fn with_old_qemu<'a>(project: &Project, command: &'a mut Command) -> &'a mut Command {
    let script = "#!/bin/sh\n[ \"$1\" = --version ] && exec echo QEMU emulator version 9.0.2\n\
                  echo \"launched with $*\"; exit 1";
    let qemu = project.write("qemu-system-x86_64", script).folder.join("qemu-system-x86_64");
    fs::set_permissions(qemu, fs::Permissions::from_mode(0o755)).unwrap();
    command.env("PATH", format!("{}:/usr/bin:/bin", project.folder.display()))
}

#[test]
fn doctor_names_what_is_lacking_and_whether_simulation_works() {
    let project = Project::plain();
    let mut doctor = project.cfxctl(&["doctor", "--firmware", "/bin/sh"]);
    let lines =
        assert_fails(with_old_qemu(&project, &mut doctor), 1, &["simulated ones can,"]).stdout;
    assert!(String::from_utf8(lines).unwrap().contains("lacking  QEMU 9.1: version 9.0\n"));
    let diagnosis = diagnose(&mut doctor);
    assert!(diagnosis.can_launch_simulated && !diagnosis.can_launch_snp);
    assert!(remedy(&diagnosis, "firmware").unwrap().contains("cfxctl firmware build"));
    assert_eq!([remedy(&diagnosis, "kernel packages"), remedy(&diagnosis, "passt")], [None; 2]);

    let bare = project.folder.join("bare");
    fs::create_dir(&bare).unwrap();
    for program in ["bash", "dirname"] {
        std::os::unix::fs::symlink(format!("/usr/bin/{program}"), bare.join(program)).unwrap();
    }
    let diagnosis = diagnose(project.cfxctl(&["doctor"]).env("PATH", &bare));
    assert!(!diagnosis.can_launch_simulated);
    assert!(remedy(&diagnosis, "QEMU").unwrap().ends_with("install qemu-system-x86"));
    assert!(remedy(&diagnosis, "initramfs packages").unwrap().ends_with("install cpio"));
    assert!(remedy(&diagnosis, "registries").unwrap().ends_with("install skopeo"));
    assert!(remedy(&diagnosis, "passt").unwrap().ends_with("install passt"));
    let uri = format!("qemu+unix:///session?socket={}", "/nonexistent/socket");
    let diagnosis = diagnose(project.cfxctl(&["doctor", "--connect", &uri]).env("PATH", &bare));
    assert!(remedy(&diagnosis, "libvirt").unwrap().ends_with("install libvirt-clients"));
}

#[test]
fn doctor_notices_that_passt_gets_no_user_namespace() {
    let project = Project::plain();
    // The limit is that of a namespace of the test's own. passt's user is then not root there.
    let script = "echo 1 >/proc/sys/user/max_user_namespaces; exec unshare --map-user=1 --map-group=1 \"$@\"";
    let mut doctor = Command::new("unshare");
    doctor.args([
        "--map-root-user",
        "sh",
        "-ec",
        script,
        "sh",
        env!("CARGO_BIN_EXE_cfxctl"),
        "doctor",
    ]);
    let diagnosis = diagnose(doctor.env("TMPDIR", project.folder.join("tmp")));
    let passt = diagnosis.findings.iter().find(|it| it.subject == "passt").unwrap();
    assert!(passt.found.contains("namespace"), "{passt:?}");
    assert!(passt.remedy.as_ref().unwrap().contains("user.max_user_namespaces"));
    assert!(diagnosis.can_launch_simulated);
}

#[test]
fn doctor_starts_and_ends_a_guest_on_a_host_that_seems_fit() {
    let project = Project::plain();
    let doctor = |complaint| {
        let command = project.cfxctl(&["doctor", "--connect", "qemu:///system"]);
        with_snp_libvirt(&project, command, complaint)
    };
    let log = || fs::read_to_string(project.folder.join("virsh.log")).unwrap();
    let unbuilt = diagnose(doctor("").env("CFX_CACHE_DIR", project.folder.join("empty")));
    assert!(unbuilt.findings.last().unwrap().found.starts_with("not tried"), "{unbuilt:?}");
    assert_eq!(log().matches("\ncreate\n").count(), 1, "only passt is tried");
    assert_eq!(remedy(&unbuilt, "passt"), None);

    Build::Kernel.obtain().and(Build::Firmware.obtain()).unwrap();
    assert!(diagnose(&mut doctor("")).can_launch_snp);
    assert!(log().contains("\ncreate\ndestroy\n"), "{}", log());
    let confined = diagnose(&mut doctor("Failed to open /dev/sev 'Permission denied'"));
    assert!(!confined.can_launch_snp && confined.can_launch_simulated);
    assert!(remedy(&confined, "passt").unwrap().contains("a default route"));
    assert!(remedy(&confined, "a start").unwrap().contains("/dev/sev rw,"));
    assert!(project.remains().is_empty());
}

#[test]
fn a_guest_is_emulated_only_when_someone_asks() {
    let project = Project::plain();
    project.write("kernel", "");
    let ways =
        ["QEMU 9.1", "cfxctl doctor", "--simulate", "CFX_SIMULATE=1", "guest.simulate = true"];
    let emulated = &["launched with", "-accel tcg"][..];
    for (option, variable, setting, causes) in [
        (None, "", "", &ways[..]),
        (None, "0", "guest.simulate = false", &ways),
        (None, "yes", "", &["set it to 1 or 0"]),
        (Some("--simulate"), "", "", emulated),
        (None, "1", "", emulated),
        (None, "", "guest.simulate = true", emulated),
    ] {
        project.workload(&format!("command = ['id']\nguest.kernel = 'kernel'\n{setting}"));
        let mut harden = project.on_workload(&["harden"]);
        harden.args(option).env("CFX_SIMULATE", variable);
        assert_fails(with_old_qemu(&project, &mut harden), 2, causes);
    }
}

#[test]
fn a_host_is_refused_where_no_guest_would_run() {
    let project = Project::plain();
    assert_fails(&mut project.cfxctl(&["verify", ".", "--simulate"]), 2, &["holds none"]);
    let mut harden = project.cfxctl(&["harden", "--out", "out", "--simulate", "--", "true"]);
    let output = harden.output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot be used with"));
}

fn launch(project: &Project) -> Command {
    let mut doctor = project.cfxctl(&["doctor", "--launch"]);
    doctor.current_dir(&project.folder);
    doctor
}

fn launch_report(project: &Project) -> LaunchReport {
    LaunchReport::from_json(&fs::read(project.folder.join("cfx-launch.json")).unwrap()).unwrap()
}

#[test]
fn a_trial_launch_boots_attests_checks_the_kernel_and_leaves_one_file() {
    let project = Project::plain();
    let said = String::from_utf8(succeed(&mut launch(&project))).unwrap();
    let report = launch_report(&project);
    assert!(report.passed && report.simulated && report.error.is_none(), "{report:?}");
    assert!(said.contains(&format!("The chip is {}\n", report.chip.unwrap())), "{said}");
    assert!(said.lines().last().unwrap().contains("simulated"), "{said}");
    let measurement = report.verdict.as_ref().unwrap().check("measurement").unwrap();
    assert_eq!(
        (measurement.outcome, &measurement.found),
        (Outcome::Passed, &report.inputs["measurement"])
    );
    assert!(
        report.self_checks.iter().map(|it| it.passed).eq([true; 3]),
        "{:?}",
        report.self_checks
    );
    let console = report.console.unwrap();
    assert!(console.contains("EDK II") && console.contains("2 CPUs"), "{console}");
    assert!(project.remains().is_empty() && !project.folder.join("state").exists());
}

#[test]
fn a_trial_launch_that_fails_says_how_far_it_got() {
    let project = Project::plain();
    // A host that hides AES-NI.
    let script = "#!/bin/bash\nexec /usr/bin/qemu-system-x86_64 \"${@/la57=off/la57=off,aes=off}\"";
    let qemu = project.write("qemu-system-x86_64", script).folder.join("qemu-system-x86_64");
    fs::set_permissions(qemu, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:/usr/bin:/bin", project.folder.display());
    assert_fails(
        launch(&project).env("PATH", path),
        1,
        &["cfx-launch.json", "does the host hide AES-NI?"],
    );
    let report = launch_report(&project);
    assert!(report.self_checks.iter().map(|it| it.passed).eq([true, false, true]), "{report:?}");

    let mut real = launch(&project);
    assert_fails(with_old_qemu(&project, real.env("CFX_SIMULATE", "0")), 1, &["QEMU 9.1"]);
    let report = launch_report(&project);
    assert!(!report.passed && !report.simulated && report.console.is_none(), "{report:?}");

    project.write("cfx-launch.json", "mine");
    assert_fails(&mut launch(&project), 2, &["is no launch report"]);
    assert_eq!(fs::read(project.folder.join("cfx-launch.json")).unwrap(), b"mine");
    assert!(project.remains().is_empty());
}

#[test]
#[ignore = "needs Bochs 3"]
fn soak_the_self_checks_pass_with_avx_512_and_xsaves() {
    let project = Project::plain();
    let files = BootFiles::prepare(None, &project.folder.join("boot")).unwrap();
    let mut bochs = Command::new(checkout().join("kernel-patch/bochs.sh"));
    bochs.args([files.kernel, files.initramfs]).arg(SelfCheck::BOOT_OPTION);
    let output = bochs.stderr(Stdio::inherit()).output().unwrap();
    // The script has said that this machine lacks it.
    if output.status.code() == Some(3) {
        return;
    }
    let console = String::from_utf8_lossy(&output.stdout);
    let checks = SelfCheck::all_in(&console);
    assert!(
        checks.iter().all(|it| it.passed) && console.contains("'compacted' format"),
        "{console}"
    );
    assert!(checks[2].found.contains("ZMM and opmask"), "{checks:?}");
    println!("{checks:#?}");
}

/// What `doctor` would have the daemon's host do about passt.
pub fn remedy_for_passt(daemon: &Libvirtd) -> Option<String> {
    let diagnosis = diagnose(&mut Project::plain().cfxctl(&["doctor", "--connect", &daemon.uri]));
    eventually("the trial machine is gone", || daemon.is_empty());
    remedy(&diagnosis, "passt").map(String::from)
}

/// Leaves the daemon with a pool.
pub fn check_libvirt(project: &Project, daemon: &Libvirtd) {
    let doctor = || diagnose(&mut project.cfxctl(&["doctor", "--connect", &daemon.uri]));
    let before = doctor();
    assert!(!before.can_launch_simulated);
    assert!(remedy(&before, "storage pool").unwrap().contains("pool-define-as cfx"));
    daemon.add_pool();
    let after = doctor();
    assert!(after.can_launch_simulated, "{after:?}");
    for subject in ["QEMU 9.1", "libvirt 10.5"] {
        let finding = after.findings.iter().find(|it| it.subject == subject).unwrap();
        assert!(finding.found.starts_with("version "), "{finding:?}");
    }
}
