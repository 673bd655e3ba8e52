//! What would launch an SEV-SNP guest, shown to the QEMU and the libvirt schema that know SEV-SNP.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use cfx_attestation::verify::launch_policy;
use cfx_formats::workload::AttestationDemands;
use cfxctl::guest::BootFiles;
use cfxctl::hosts::libvirt::{Volumes, description};
use cfxctl::hosts::{Machine, Mode, qemu};
use cfxctl::system::tool;
use serde_json::{Value, json};

use crate::hosts::{AWKWARD, machine, stuck_files};
use crate::image_builder::{checkout, succeed};
use crate::project::Project;

pub fn backports() -> PathBuf {
    let printed = succeed(&mut Command::new(checkout().join("scripts/unpack-backports.sh")));
    OsString::from_vec(printed.trim_ascii_end().into()).into()
}

fn snp_machine<'a>(project: &Project, files: &'a BootFiles) -> Machine<'a> {
    let firmware = project.write("firmware", [0xf4; 65536]).folder.join("firmware");
    let demands = AttestationDemands { require_no_page_moves: true, ..Default::default() };
    let mode = Mode::Snp { firmware, vcpu_type: "EPYC-Milan".into() };
    Machine { mode, policy: launch_policy(&demands), ..machine(files) }
}

#[test]
fn the_domain_fits_libvirts_schema_and_its_text_stays_text() {
    let project = Project::plain();
    let files = stuck_files(&project);
    let machine = snp_machine(&project, &files);
    let path = |name: &str| format!("/{AWKWARD}/{name}");
    let volumes = Volumes {
        kernel: path("kernel"),
        initramfs: path("initramfs"),
        firmware: Some(path("firmware")),
        disk: Some(path("disk")),
        console: path("console"),
        lasting: Vec::new(),
    };
    let xml = description("cfx-a", &machine, &volumes).unwrap();
    let xmllint = |xml: &str, option: &str, value: OsString| {
        let file = project.write("domain.xml", xml).folder.join("domain.xml");
        Command::new("xmllint").args(["--nonet", option]).arg(value).arg(file).output().unwrap()
    };
    let schema = backports().join("usr/share/libvirt/schemas/domain.rng");
    let checked = xmllint(&xml, "--relaxng", schema.clone().into());
    assert!(checked.status.success(), "{}{xml}", String::from_utf8_lossy(&checked.stderr));
    let misspelt = xml.replace("kernelHashes", "kernelHash");
    assert!(!xmllint(&misspelt, "--relaxng", schema.into()).status.success());

    for (place, expected) in [
        ("/domain/@type", "kvm".into()),
        ("//title", AWKWARD.into()),
        ("//kernel", path("kernel")),
        ("//initrd", path("initramfs")),
        ("//loader[@type='rom'][@stateless='yes']", path("firmware")),
        ("//disk[driver/@iommu='on']/source/@file", path("disk")),
        ("//serial/source/@path", path("console")),
        ("//cmdline", machine.command_line()),
        ("//cpu/model[@fallback='forbid']", "EPYC-Milan".into()),
        ("//launchSecurity[@type='sev-snp']/@kernelHashes", "yes".into()),
        ("//launchSecurity/policy", "0x02030000".into()),
        ("//launchSecurity/hostData", BASE64_STANDARD.encode(machine.host_data)),
    ] {
        let found = xmllint(&xml, "--xpath", format!("string({place})").into()).stdout;
        assert_eq!(String::from_utf8(found).unwrap(), expected + "\n", "{place}");
    }
}

/// Runs QEMU 10 under its emulator, with `from` removed from the arguments, and gives it `commands`.
pub fn run_qemu(project: &Project, machine: &Machine, from: &str, commands: &[Value]) -> Output {
    let adapt = |argument: OsString| match argument.into_string().unwrap() {
        accelerator if accelerator == "kvm" => "tcg".into(),
        other => other.replace(from, ""),
    };
    let mut command = Command::new(backports().join("usr/bin/qemu-system-x86_64"));
    command.args(qemu::arguments(machine).unwrap().into_iter().map(adapt)).args(["-qmp", "stdio"]);
    command.current_dir(&project.write("disk.img", [0; 4096]).folder);
    let [greeting, quit] = ["qmp_capabilities", "quit"].map(|name| [json!({ "execute": name })]);
    let input: String =
        [&greeting, commands, &quit].concat().iter().map(Value::to_string).collect();
    tool::capture(&mut command, input.as_bytes(), Duration::from_secs(120), |_| {})
        .unwrap()
        .unwrap()
}

#[test]
fn qemu_10_takes_every_argument_and_then_asks_for_kvm() {
    let project = Project::plain();
    let files = stuck_files(&project);
    let machine = snp_machine(&project, &files);
    let complaint =
        |from| String::from_utf8(run_qemu(&project, &machine, from, &[]).stderr).unwrap();
    let whole = complaint("");
    assert!(whole.contains("KVM"), "{whole}");
    let short = complaint("+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7+/v7");
    assert!(short.contains("not equal to 32"), "{short}");

    // Without the link from the machine to its encryption, QEMU builds all the rest.
    let expected = [
        ("/objects/snp", "host-data", json!(BASE64_STANDARD.encode(machine.host_data))),
        ("/objects/snp", "policy", json!(0x203_0000)),
        ("/objects/snp", "kernel-hashes", json!(true)),
        ("/objects/snp", "cbitpos", json!(51)),
        ("/machine", "memory-backend", json!("/objects/ram")),
        ("/machine", "append", json!(machine.command_line())),
        ("/machine", "kernel", json!(files.kernel)),
        ("/machine", "firmware", json!(project.folder.join("firmware"))),
    ];
    let get = |(path, property, _): &(&str, &str, Value)| json!({ "execute": "qom-get", "arguments": { "path": path, "property": property } });
    let mut commands = Vec::from_iter(expected.iter().map(get));
    commands.push(json!({ "execute": "query-name" }));
    let output = run_qemu(&project, &machine, "confidential-guest-support=snp,", &commands);
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let answers = messages.filter_map(|message| message.unwrap().get("return").cloned());
    let expected = expected.into_iter().map(|it| it.2).chain([json!({ "name": AWKWARD })]);
    assert_eq!(Vec::from_iter(answers.skip(1).take(commands.len())), Vec::from_iter(expected));
}
