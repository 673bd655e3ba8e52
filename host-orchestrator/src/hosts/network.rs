//! A guest's network: QEMU's user-mode stack, closed but for the published ports.

use std::net::{Ipv4Addr, TcpListener};

use cfx_formats::enrollment::PublishedPort;

use super::Error;
use crate::system::janitor::ProcessGroup;

/// An SNP guest's devices reach only the memory that it shares through its DMA layer. Emulated guests
/// get the same devices.
pub(super) const VIRTIO: &str = "disable-legacy=on,iommu_platform=true";

/// The monitor command whose answer [`published`] reads.
pub(super) const LIST_FORWARDS: &str = "info usernet";

/// A guest's published ports, on 127.0.0.1 of this machine.
pub struct LocalPorts {
    pub ports: Vec<PublishedPort>,
    pub(super) _tunnel: Option<ProcessGroup>,
}

/// QEMU's options. The card has a fixed slot, because libvirt hands out slots without knowing of it.
pub(super) fn arguments(ports: &[PublishedPort]) -> [String; 4] {
    let forward =
        |port: &PublishedPort| format!(",hostfwd=tcp:127.0.0.1:{}-:{}", port.host, port.guest);
    let forwards: String = ports.iter().map(forward).collect();
    [
        "-netdev".into(),
        format!("user,id=net,restrict=on,ipv6=off{forwards}"),
        "-device".into(),
        format!("virtio-net-pci,netdev=net,romfile=,bus=pcie.0,addr=0x10,{VIRTIO}"),
    ]
}

/// Finds each port free on this machine, and picks one for each that is 0.
pub(super) fn free_here(ports: &[PublishedPort]) -> Result<Vec<PublishedPort>, Error> {
    let mut held = Vec::new();
    let reserve = |port: &PublishedPort| {
        let refuse = |cause| Error::Port { port: port.host, cause };
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, port.host)).map_err(refuse)?;
        let host = listener.local_addr().map_err(refuse)?.port();
        held.push(listener);
        Ok(PublishedPort { host, ..*port })
    };
    ports.iter().map(reserve).collect()
}

/// Where QEMU listens for the ports that were `asked`. Letting it pick leaves no moment in which
/// another program can take the port, and works on a host that we cannot look into.
pub(super) fn published(asked: &[PublishedPort], table: &str) -> Result<Vec<PublishedPort>, Error> {
    let forward = |line: &str| match Vec::from_iter(line.split_whitespace())[..] {
        ["TCP[HOST_FORWARD]", _, _, host, _, guest, ..] => {
            Some(PublishedPort { guest: guest.parse().ok()?, host: host.parse().ok()? })
        }
        _ => None,
    };
    let forwards = Vec::from_iter(table.lines().filter_map(forward));
    let find = |port: &PublishedPort| {
        let fits =
            |it: &&PublishedPort| it.guest == port.guest && [0, it.host].contains(&port.host);
        forwards.iter().find(fits).copied().ok_or(Error::Unpublished(port.guest))
    };
    asked.iter().map(find).collect()
}
