//! What `kata export` writes.

use std::fs;

use base64::prelude::{BASE64_STANDARD, Engine};
use cfx_attestation::measure::{Launch, SNP_ACTIVE, measure};
use serde_json::Value;

use super::service::{SERVER, Service};
use crate::image_builder::succeed;

#[test]
fn kata_gets_the_image_the_patches_and_the_measurement_of_its_own_boot_files() {
    let service = Service::new();
    let (project, folder) = (&service.0, &service.0.folder);
    let sha256 = crate::firmware::write_foreign(&folder.join("own.fd"));
    service
        .configure(&format!("guest.firmware = 'own.fd'\nattestation.firmware_sha256 = '{sha256}'"));
    service.release("1", SERVER);
    project.write("vmlinuz", "a kernel").write("initrd", "Kata's agent");
    let files = ["--kernel=vmlinuz", "--initrd=initrd", "--append=quiet"];
    succeed(project.on_workload(&["kata", "export", "--out=kata"]).args(files).current_dir(folder));

    let id = |image| crate::image_builder::open(folder, image).unwrap().id;
    assert_eq!(id("kata/image"), id("workload.release/image"));
    assert!(folder.join("kata/patches/options.config").exists());
    assert_eq!(fs::read(folder.join("kata/bzImage")).unwrap(), b"a kernel");
    let measurement = measure(&Launch {
        ovmf: &folder.join("kata/OVMF.fd"),
        kernel: &folder.join("kata/bzImage"),
        initrd: Some(&folder.join("initrd")),
        command_line: "quiet",
        vcpus: 1,
        vcpu_type: "EPYC-Milan",
        guest_features: SNP_ACTIVE,
    });
    let message: Value =
        serde_json::from_slice(&fs::read(folder.join("kata/reference-values.json")).unwrap())
            .unwrap();
    let payload = BASE64_STANDARD.decode(message["payload"].as_str().unwrap()).unwrap();
    let payload: Value = serde_json::from_slice(&payload).unwrap();
    assert_eq!(payload["snp_launch_measurement"][0], hex::encode(measurement.unwrap()));
}

/// cfx's agent stands in for Kata's, and refuses a kernel that does not protect saved registers.
#[test]
#[ignore = "builds a kernel"]
fn soak_the_kernel_for_kata_protects_registers_and_has_what_its_agent_needs() {
    let service = Service::new();
    service.release("1", SERVER);
    succeed(
        service.0.on_workload(&["kata", "export", "--out=kata"]).current_dir(&service.0.folder),
    );
    service.configure("guest.kernel = 'kata/bzImage'");
    assert!(service.run(&["enroll", "vm", "a"]).contains("saved registers protected"));
    let present =
        service.ask("a", "echo /sys/bus/virtio/drivers/*; cat /proc/filesystems /proc/cgroups");
    for name in ["vmw_vsock_virtio_transport", "virtiofs", "virtio_scsi", "freezer", "cpuset"] {
        assert!(present.contains(name), "no {name} in {present}");
    }
}
