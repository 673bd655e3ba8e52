//! QEMU's command line.

use std::ffi::OsString;
use std::path::{self, Path};

use cfx_formats::agent::PORT_NAME;

use super::{AGENT_SOCKET, CONSOLE, DISK, MONITOR_SOCKET};
use crate::hosts::machine::{C_BIT, REDUCED_PHYSICAL_BITS};
use crate::hosts::network::{self, VIRTIO};
use crate::hosts::{Error, Machine, Mode, SNP_POLICY};

/// QEMU is to run in the guest's folder. Lists of options name files relative to it, and other paths
/// are whole arguments. So no comma in a path can end a value, and no depth of folders can overflow a
/// socket's address.
pub fn arguments(machine: &Machine) -> Result<Vec<OsString>, Error> {
    let whole = |path: &Path| path::absolute(path).map(OsString::from).map_err(Error::at(path));
    let mut arguments =
        Vec::from(["-nodefaults", "-no-user-config", "-no-reboot", "-S"].map(Into::into));
    let mut add = |option: &str, value: OsString| arguments.extend([option.into(), value]);
    let memory = format!("{}M", machine.memory_mib);

    match &machine.mode {
        Mode::Simulated => {
            add("-machine", "q35".into());
            // Processors take turns. At once, QEMU can run a stale `int3` after the kernel has
            // patched its own code, and the guest then dies as it boots.
            add("-accel", if machine.cpus > 1 { "tcg,thread=single" } else { "tcg" }.into());
            add("-cpu", "max,la57=off".into());
        }
        Mode::Snp { firmware, vcpu_type } => {
            let host_data = machine.host_data_base64();
            let snp = format!(
                "sev-snp-guest,id=snp,cbitpos={C_BIT},reduced-phys-bits={REDUCED_PHYSICAL_BITS},\
                 policy={SNP_POLICY:#x},kernel-hashes=on,host-data={host_data}"
            );
            add(
                "-machine",
                "q35,confidential-guest-support=snp,memory-backend=ram,vmport=off".into(),
            );
            add("-accel", "kvm".into());
            add("-cpu", vcpu_type.into());
            add("-object", format!("memory-backend-memfd,id=ram,size={memory},share=on").into());
            add("-object", snp.into());
            add("-bios", whole(firmware)?);
        }
    }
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
    arguments.extend(network::arguments(machine.ports).map(Into::into));
    Ok(arguments)
}
