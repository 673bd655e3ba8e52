//! Launch measurements, against a published value and an independent tool.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_attestation::measure::{Launch, measure};
use tempfile::TempDir;

use crate::mutations::mutated;
use crate::real_evidence;

/// Two pages, which end with the tables of an AmdSev build.
fn firmware() -> Vec<u8> {
    let words = |words: &[u32]| Vec::from_iter(words.iter().flat_map(|it| it.to_le_bytes()));
    let entry = |guid, data: Vec<u8>| {
        let guid = sev::measurement::ovmf::guid_le_to_slice(guid).unwrap();
        [&data[..], &(data.len() as u16 + 18).to_le_bytes(), &guid].concat()
    };
    let table = [
        entry("dc886566-984a-4798-a75e-5585a7bf67cc", words(&[256])),
        entry("7255371f-3a3b-4b04-927b-1da6efa8d454", words(&[0x80_4c00, 0x400])),
        entry("00f771de-1a7e-4fcb-890e-68c77e2fb44e", words(&[0x80_b004])),
    ];
    let table = entry("96b582de-1fb2-45f7-baea-a366c55a082d", table.concat());
    let mut image = vec![0x90; 8192 - 256];
    image.extend([b"ASEV".to_vec(), words(&[64, 1, 4, 0x80_0000, 0x2000, 1])].concat());
    image.extend(words(&[0x80_2000, 0x1000, 2, 0x80_3000, 0x1000, 3, 0x80_4000, 0x1000, 0x10]));
    image.resize(8192 - 32 - table.len(), 0);
    [image, table, vec![0xf4; 32]].concat()
}

fn write(folder: &TempDir, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    let path = folder.path().join(name);
    fs::write(&path, contents).unwrap();
    path
}

fn launch<'a>(ovmf: &'a Path, kernel: &'a Path) -> Launch<'a> {
    let (command_line, vcpu_type) = ("console=ttyS0 loglevel=7", "EPYC-v4");
    Launch { ovmf, kernel, initrd: None, command_line, vcpus: 1, vcpu_type, guest_features: 1 }
}

#[test]
fn the_published_measurement_is_reproduced() {
    let Some(folder) = real_evidence::folder() else { return };
    let ovmf = folder.join("ovmf-amdsev-suffix.bin");
    assert_eq!(
        hex::encode(measure(&launch(&ovmf, Path::new("/dev/null"))).unwrap()),
        "6d287813eb5222d770f75005c664e34c204f385ce832cc2ce7d0d6f354454362\
         f390ef83a92046c042e706363b4b08fa"
    );
}

#[test]
fn every_input_counts_and_a_bad_one_is_named() {
    let folder = TempDir::new().unwrap();
    let (ovmf, kernel) = (write(&folder, "ovmf", firmware()), write(&folder, "kernel", "k"));
    let patched = write(&folder, "patched", [&[0][..], &firmware()[1..]].concat());
    let base = launch(&ovmf, &kernel);
    let launches = [
        base,
        Launch { ovmf: &patched, ..base },
        Launch { kernel: &ovmf, ..base },
        Launch { initrd: Some(&kernel), ..base },
        Launch { command_line: "", ..base },
        Launch { vcpus: 2, ..base },
        Launch { vcpu_type: "EPYC-Turin", ..base },
        Launch { guest_features: 0x21, ..base },
    ];
    let distinct: HashSet<_> = launches.iter().map(|it| measure(it).unwrap()).collect();
    assert_eq!(distinct.len(), launches.len());
    assert!(distinct.contains(&measure(&base).unwrap()));

    let (blank, absent) = (write(&folder, "blank", [0; 4096]), folder.path().join("absent"));
    for (launch, reason) in [
        (Launch { ovmf: &kernel, ..base }, "whole number of pages"),
        (Launch { ovmf: &blank, ..base }, "table of GUIDs"),
        (Launch { ovmf: Path::new("/dev/zero"), ..base }, "too large"),
        (Launch { initrd: Some(&absent), ..base }, "absent"),
        (Launch { command_line: "quiet\n", ..base }, "white space"),
        (Launch { vcpus: 0, ..base }, "1 to 4096"),
        (Launch { vcpu_type: "max", ..base }, "EPYC-Milan"),
        (Launch { guest_features: 0x20, ..base }, "bit 0"),
    ] {
        let message = measure(&launch).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
    }
}

#[test]
fn damaged_firmware_is_refused_or_measures_differently() {
    let (folder, mut random) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(5));
    let original = firmware();
    let measured = |image: &[u8]| {
        measure(&launch(&write(&folder, "ovmf", image), Path::new("/dev/null"))).ok()
    };
    let (genuine, (code, tables)) = (measured(&original), original.split_at(8192 - 256));
    let mut refused = 0;
    for _ in 0..2000 {
        let image = [code, &mutated(&mut random, tables)].concat();
        let found = measured(&image);
        assert_eq!(found == genuine, image == original);
        refused += usize::from(found.is_none());
    }
    assert!((500..1900).contains(&refused), "{refused}");
}

fn output(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
#[ignore = "installs a Python package"]
fn soak_measurements_agree_with_sev_snp_measure() {
    let (folder, mut random) = (TempDir::new().unwrap(), fastrand::Rng::with_seed(6));
    let venv = folder.path().join("venv");
    output(Command::new("python3").args(["-m", "venv"]).arg(&venv));
    output(Command::new(venv.join("bin/pip")).args(["install", "sev-snp-measure==0.0.13"]));
    let mut images = vec![write(&folder, "ovmf", firmware())];
    images.extend(real_evidence::folder().map(|it| it.join("ovmf-amdsev-suffix.bin")));
    let types = ["EPYC-v4", "EPYC-Rome", "EPYC-Milan", "EPYC-Genoa", "EPYC-Turin"];
    let rounds = 60;
    for round in 0..rounds {
        let [kernel, initrd] = ["kernel", "initrd"].map(|name| {
            write(&folder, name, Vec::from_iter((0..random.u32(..99_999)).map(|_| random.u8(..))))
        });
        let launch = Launch {
            ovmf: &images[round % images.len()],
            kernel: &kernel,
            initrd: random.bool().then_some(&initrd),
            command_line: ["", "quiet", "name=\"Zoë  x\" -- a,b"][round % 3],
            vcpus: random.choice([1, 2, 3, 64, 255]).unwrap(),
            vcpu_type: types[round % types.len()],
            guest_features: random.choice([0x1, 0x21, 0x4029]).unwrap(),
        };
        let mut tool = Command::new(venv.join("bin/sev-snp-measure"));
        tool.args(["--mode", "snp", "--vcpu-type", launch.vcpu_type]);
        tool.args(["--append", launch.command_line, "--vcpus", &launch.vcpus.to_string()]);
        tool.args(["--guest-features", &format!("{:#x}", launch.guest_features)]);
        tool.arg("--ovmf").arg(launch.ovmf).arg("--kernel").arg(launch.kernel);
        tool.args(launch.initrd.iter().flat_map(|initrd| [Path::new("--initrd"), initrd]));
        assert_eq!(hex::encode(measure(&launch).unwrap()), output(&mut tool).trim(), "{launch:?}");
    }
    println!("{rounds} launches of {} firmware images agree", images.len());
}
