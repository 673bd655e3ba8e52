//! QEMU's command line.

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, Path};

use cfx_formats::agent::PORT_NAME;

use super::{AGENT_SOCKET, CONSOLE, DISK, MONITOR_SOCKET};
use crate::hosts::machine::{C_BIT, REDUCED_PHYSICAL_BITS};
use crate::hosts::network::{self, VIRTIO};
use crate::hosts::{Error, Machine, Mode};

/// As under libvirt: a guest that breaks into QEMU can start no program and gain no privilege.
const SANDBOX: &str = "on,obsolete=deny,elevateprivileges=deny,spawn=deny,resourcecontrol=deny";

/// QEMU is to run in the guest's folder. Lists of options name files relative to it, and other paths
/// are whole arguments. So no comma in a path can end a value, and no depth of folders can overflow a
/// socket's address. Only a volume is elsewhere, and has its commas doubled.
pub fn arguments(machine: &Machine) -> Result<Vec<OsString>, Error> {
    let whole = |path: &Path| path::absolute(path).map(OsString::from).map_err(Error::at(path));
    let mut arguments =
        Vec::from(["-nodefaults", "-no-user-config", "-no-reboot", "-S"].map(Into::into));
    let mut add = |option: &str, value: OsString| arguments.extend([option.into(), value]);
    let memory = format!("{}M", machine.memory_mib);

    match &machine.mode {
        Mode::Simulated { .. } => {
            add("-machine", "q35".into());
            // Processors take turns. At once, QEMU can run a stale `int3` after the kernel has
            // patched its own code, and the guest then dies as it boots.
            add("-accel", if machine.cpus > 1 { "tcg,thread=single" } else { "tcg" }.into());
            add("-cpu", "max,la57=off".into());
        }
        Mode::Snp { vcpu_type, .. } => {
            let (host_data, policy) = (machine.host_data_base64(), machine.policy);
            let snp = format!(
                "sev-snp-guest,id=snp,cbitpos={C_BIT},reduced-phys-bits={REDUCED_PHYSICAL_BITS},\
                 policy={policy:#x},kernel-hashes=on,host-data={host_data}"
            );
            add(
                "-machine",
                "q35,confidential-guest-support=snp,memory-backend=ram,vmport=off".into(),
            );
            add("-accel", "kvm".into());
            add("-cpu", vcpu_type.into());
            add("-object", format!("memory-backend-memfd,id=ram,size={memory},share=on").into());
            add("-object", snp.into());
        }
    }
    if let Some(firmware) = machine.mode.firmware() {
        add("-bios", whole(firmware)?);
    }
    add("-sandbox", SANDBOX.into());
    add("-name", format!("guest={}", machine.name.replace(',', ",,")).into());
    add("-m", memory.into());
    add("-smp", machine.cpus.to_string().into());
    add("-kernel", whole(&machine.files.kernel)?);
    add("-initrd", whole(&machine.files.initramfs)?);
    add("-append", machine.command_line().into());
    add("-display", "none".into());
    add("-qmp", format!("unix:{MONITOR_SOCKET},server=on,wait=off").into());
    add("-chardev", format!("file,id=console,path={CONSOLE},append=on").into());
    add("-serial", "chardev:console".into());
    add("-chardev", format!("socket,id=agent,path={AGENT_SOCKET},server=on,wait=off").into());
    add("-device", format!("virtio-serial-pci,max_ports=2,{VIRTIO}").into());
    add("-device", format!("virtserialport,chardev=agent,name={PORT_NAME}").into());
    if machine.disk_mib.is_some() {
        // QEMU would otherwise pause the guest, unseen, when the host's disk is full.
        add("-drive", format!("if=none,id=disk,format=raw,file={DISK},werror=report").into());
        add("-device", format!("virtio-blk-pci,drive=disk,{VIRTIO}").into());
    }
    for (index, storage) in machine.storage.iter().enumerate() {
        let (file, serial) = (whole(&storage.file())?, &storage.serial);
        let parts = Vec::from_iter(file.as_bytes().split(|byte| *byte == b','));
        let mut drive =
            OsString::from(format!("if=none,id=volume{index},format=raw,werror=report,file="));
        drive.push(OsString::from_vec(parts.join(&b",,"[..])));
        add("-drive", drive);
        add(
            "-device",
            format!("virtio-blk-pci,drive=volume{index},serial={serial},{VIRTIO}").into(),
        );
    }
    let hashes = machine.simulated_hashes(whole(&machine.files.kernel)?.as_ref())?;
    arguments.extend(hashes.into_iter().map(Into::into));
    arguments.extend(network::arguments(&machine.network, machine.ports).map(Into::into));
    Ok(arguments)
}
