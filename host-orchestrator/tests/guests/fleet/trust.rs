//! Which hosts, and which firmware, get a workload's secrets.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use cfx_formats::attestation::Pins;
use cfx_formats::document::Document;
use cfx_formats::evidence::Trace;

use super::service::{SERVER, Service};
use crate::firmware::write_foreign;
use crate::image_builder::succeed;
use crate::project::{Project, assert_fails};

fn pins(service: &Service, arguments: &[&str]) -> Pins {
    Pins::from_json(service.run(&[&["trust"], arguments, &["--json"]].concat()).as_bytes()).unwrap()
}

#[test]
fn a_workload_keeps_to_its_first_chip_and_its_evidence_names_the_firmware() {
    let service = Service::new();
    let (project, state) = (&service.0, service.0.folder.join("state"));
    let sha256 = write_foreign(&project.folder.join("own.fd"));
    service
        .configure(&format!("guest.firmware = 'own.fd'\nattestation.firmware_sha256 = '{sha256}'"));
    service.release("1", SERVER);
    assert!(service.run(&["trust", "show"]).starts_with("No host yet") && !state.exists());
    service.run(&["enroll", "vm", "a"]);
    let first = pins(&service, &["show"]);
    assert!(first.products.iter().eq(["Milan"]) && first.hosts.len() == 1, "{first:?}");
    let status = fs::read_to_string(project.processes()[0].join("status")).unwrap();
    assert!(status.contains("Seccomp:\t2\n"), "QEMU has no sandbox: {status}");

    let evidence = project.folder.join("evidence");
    let trace =
        succeed(project.cfxctl(&["evidence", "export", "a", "--json", "--out"]).arg(&evidence));
    let key = Trace::from_json(&trace).unwrap().operator_key;
    let mut verify =
        project.cfxctl(&["evidence", "verify", "--allow-simulated", "--operator-key", &key]);
    assert_fails(verify.arg(&evidence), 1, &["is not cfx's firmware", "--firmware-sha256"]);
    succeed(verify.args(["--firmware-sha256", &sha256]));

    // From here on the simulator plays another chip.
    succeed(&mut project.cfxctl(&["stop", "a"]));
    fs::remove_file(state.join("simulator.json")).unwrap();
    service.configure("");
    let mut enroll = project.on_workload(&["enroll", "vm", "b"]);
    let said = String::from_utf8(assert_fails(&mut enroll, 1, &["pinned-chip"]).stderr).unwrap();
    assert!(!said.contains("pushing release") && project.processes().is_empty(), "{said}");
    let chip = said.split_once("cfxctl trust add ").unwrap().1.split(' ').next().unwrap();
    assert_eq!(pins(&service, &["add", &chip.to_uppercase()]).hosts[chip], None);
    succeed(&mut enroll);
    assert!(pins(&service, &["show"]).hosts[chip].is_some());

    assert_eq!(pins(&service, &["remove", chip]), first);
    let mut export = project.cfxctl(&["evidence", "export", "b", "--out"]);
    assert_fails(export.arg(&evidence), 1, &["pinned-chip"]);
    assert_fails(&mut project.on_workload(&["trust", "remove", chip]), 2, &["is not one of"]);
    let real = succeed(project.on_workload(&["trust", "show"]).env("CFX_SIMULATE", "0"));
    assert!(real.starts_with(b"No host yet"));
}

/// Runs `command` where virsh describes an SEV-SNP host, and fails to start a domain with `complaint`, unless
/// that is empty. Its commands go to `virsh.log`.
pub fn with_snp_libvirt(project: &Project, mut command: Command, complaint: &str) -> Command {
    let script = format!(
        "#!/bin/sh
echo $4 >>\"$0.log\"
case $4 in
version) echo 'Running hypervisor: QEMU 10.0.2'; echo 'Running against daemon: 11.3.0' ;;
pool-list) echo cfx ;;
domcapabilities) echo \"<a><sev supported='yes'/><launchSecurity supported='yes'>sev-snp</launchSecurity></a>\" ;;
vol-path) echo /volume ;;
create) [ -z \"{complaint}\" ] || {{ echo \"error: {complaint}\" >&2; exit 1; }} ;;
esac"
    );
    let virsh = project.write("virsh", script).folder.join("virsh");
    fs::set_permissions(virsh, fs::Permissions::from_mode(0o755)).unwrap();
    command.env("PATH", format!("{}:/usr/bin:/bin", project.folder.display()));
    command.env("CFX_SIMULATE", "0");
    command
}

#[test]
fn real_guests_stay_off_the_machine_that_has_the_keys() {
    let project = Project::plain();
    let (refused, allowed) = ("attestation.trust_local_host = true", "cfxctl harden");
    for (uri, setting, cause) in [
        ("qemu:///system", "", refused),
        ("qemu+ssh://root@localhost/system", "", refused),
        ("qemu+ssh://[::1]:22/system", "", refused),
        ("qemu+ssh://host.invalid/system", "", allowed),
        ("qemu:///system", refused, allowed),
    ] {
        project.workload(&format!("command = ['id']\n{setting}"));
        let enroll = project.on_workload(&["enroll", "vm", "a", "--connect", uri]);
        assert_fails(&mut with_snp_libvirt(&project, enroll, ""), 2, &[cause]);
        assert!(!project.folder.join("state").exists());
    }
}

#[test]
fn a_refused_launch_comes_with_its_remedy() {
    let project = Project::plain();
    project.workload("command = ['id']");
    for (complaint, remedy) in [
        ("sev_common_kvm_init: Failed to open /dev/sev 'Permission denied'", "/dev/sev rw,"),
        ("sev_snp_launch_start: SNP_LAUNCH_START ret=-22 fw_error=0 ''", "require_no_page_moves"),
    ] {
        let harden = project.on_workload(&["harden", "--connect", "qemu:///system"]);
        assert_fails(&mut with_snp_libvirt(&project, harden, complaint), 2, &[complaint, remedy]);
    }
}
