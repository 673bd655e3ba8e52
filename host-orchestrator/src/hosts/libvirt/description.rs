//! A guest's domain XML. It describes the machine that plain QEMU's arguments do.

use cfx_formats::agent::PORT_NAME;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::network::{ASKING_CARD, Interface, Subnet};
use quick_xml::escape::escape;

use crate::hosts::machine::{C_BIT, REDUCED_PHYSICAL_BITS};
use crate::hosts::{Device, Error, Link, Machine, Mode, Network, network};

/// Paths on the guest's host.
pub struct Volumes {
    pub kernel: String,
    pub initramfs: String,
    pub firmware: Option<String>,
    pub disk: Option<String>,
    pub console: String,
    /// One for each of the machine's `storage`.
    pub lasting: Vec<String>,
}

/// libvirt can neither restrict QEMU's own network stack nor have it forward a port. So that network goes
/// to QEMU as arguments. With passt, no port may be 0.
pub fn description(domain: &str, machine: &Machine, volumes: &Volumes) -> Result<String, Error> {
    let Machine { memory_mib, cpus, .. } = machine;
    let (domain, title, line) =
        (escape(domain), escape(machine.name), escape(machine.command_line()));
    let [kernel, initramfs, console] =
        [&volumes.kernel, &volumes.initramfs, &volumes.console].map(escape);
    let kind = if machine.mode.is_simulated() { "qemu" } else { "kvm" };
    let platform = platform(machine);
    let loader = volumes.firmware.as_deref().map(loader).unwrap_or_default();
    let lasting = volumes.lasting.iter().zip(machine.storage).map(|(path, it)| (path, &*it.serial));
    let disks = volumes.disk.iter().map(|path| (path, "release")).chain(lasting);
    let disk: String =
        (0..).zip(disks).map(|(index, (path, serial))| disk(index, path, serial)).collect();
    let argument = |text: String| format!("<qemu:arg value='{}'/>", escape(text));
    let (interface, network) = match &machine.network {
        Network::Link(link) => (linked(link), String::new()),
        Network::Passt => (passt(machine.ports), String::new()),
        slirp @ Network::Slirp { .. } => {
            (String::new(), network::arguments(slirp, machine.ports).map(argument).concat())
        }
    };
    let hashes = machine.simulated_hashes(volumes.kernel.as_ref())?;
    let hashes = String::from_iter(hashes.into_iter().map(argument));
    Ok(format!(
        "<domain type='{kind}' xmlns:qemu='http://libvirt.org/schemas/domain/qemu/1.0'>
  <name>{domain}</name>
  <title>{title}</title>
  <memory unit='MiB'>{memory_mib}</memory>
  <vcpu>{cpus}</vcpu>
  <os>
    <type arch='x86_64' machine='q35'>hvm</type>
    {loader}
    <kernel>{kernel}</kernel>
    <initrd>{initramfs}</initrd>
    <cmdline>{line}</cmdline>
  </os>
  <features><acpi/><apic/><vmport state='off'/></features>
  {platform}
  <on_poweroff>destroy</on_poweroff>
  <on_reboot>destroy</on_reboot>
  <on_crash>destroy</on_crash>
  <devices>
    <serial type='file'><source path='{console}' append='on'/></serial>
    <controller type='virtio-serial' model='virtio-non-transitional' ports='2'>
      <driver iommu='on'/>
      <address type='pci' bus='0' slot='3'/>
    </controller>
    <channel type='unix'><target type='virtio' name='{PORT_NAME}'/></channel>
    {disk}
    {interface}
    <controller type='usb' model='none'/>
    <memballoon model='none'/>
  </devices>
  <qemu:commandline>{network}{hashes}</qemu:commandline>
</domain>
"
    ))
}

/// A machine with nothing but the card that passt serves.
pub fn empty(domain: &str) -> String {
    format!(
        "<domain type='qemu'>
  <name>{}</name>
  <memory unit='MiB'>16</memory>
  <os><type arch='x86_64' machine='q35'>hvm</type></os>
  <devices>
    {}
    <controller type='usb' model='none'/>
    <memballoon model='none'/>
  </devices>
</domain>
",
        escape(domain),
        passt(&[])
    )
}

fn platform(machine: &Machine) -> String {
    let Mode::Snp { vcpu_type, .. } = &machine.mode else {
        return "<cpu mode='maximum'><feature policy='disable' name='la57'/></cpu>".into();
    };
    let (vcpu_type, host_data) = (escape(vcpu_type), machine.host_data_base64());
    let policy = machine.policy;
    // The measurement covers the model, so libvirt must not substitute a near one.
    format!(
        "<cpu mode='custom' match='exact' check='none'>
    <model fallback='forbid'>{vcpu_type}</model>
  </cpu>
  <memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>
  <launchSecurity type='sev-snp' kernelHashes='yes'>
    <cbitpos>{C_BIT}</cbitpos>
    <reducedPhysBits>{REDUCED_PHYSICAL_BITS}</reducedPhysBits>
    <policy>{policy:#010x}</policy>
    <hostData>{host_data}</hostData>
  </launchSecurity>"
    )
}

fn loader(path: &str) -> String {
    format!("<loader type='rom' stateless='yes'>{}</loader>", escape(path))
}

fn passt(ports: &[PublishedPort]) -> String {
    let forward = |PublishedPort { guest, host, address, protocol }: &PublishedPort| {
        let (protocol, range) = (protocol.name(), format!("<range start='{host}' to='{guest}'/>"));
        format!("<portForward proto='{protocol}' address='{address}'>{range}</portForward>")
    };
    let Subnet { address, prefix } = Interface::PRIVATE.subnet;
    let own =
        format!("<backend type='passt'/><ip family='ipv4' address='{address}' prefix='{prefix}'/>");
    interface("user", &(own + &String::from_iter(ports.iter().map(forward))), ASKING_CARD)
}

fn linked(link: &Link) -> String {
    let name = escape(link.name());
    let (kind, end) = match link.device {
        Device::Bridge(_) => ("bridge", format!("<source bridge='{name}'/>")),
        Device::Tap(_) => ("ethernet", format!("<target dev='{name}' managed='no'/>")),
    };
    interface(kind, &end, &link.mac())
}

fn interface(kind: &str, end: &str, mac: &str) -> String {
    format!(
        "<interface type='{kind}'>
      {end}
      <mac address='{mac}'/>
      <model type='virtio-non-transitional'/>
      <driver iommu='on'/>
      <rom enabled='no'/>
      <address type='pci' bus='0' slot='16'/>
    </interface>"
    )
}

fn disk(index: u8, path: &str, serial: &str) -> String {
    format!(
        "<disk type='file' device='disk' model='virtio-non-transitional'>
      <driver name='qemu' type='raw' error_policy='report' iommu='on'/>
      <source file='{}'/>
      <target dev='vd{}' bus='virtio'/>
      <serial>{}</serial>
      <address type='pci' bus='0' slot='{}'/>
    </disk>",
        escape(path),
        char::from(b'a' + index),
        escape(serial),
        4 + index
    )
}
