//! A guest's network. The guest's own firewall decides what may pass; this only carries it.

use std::io;
use std::net::{TcpListener, UdpSocket};
use std::ops::Range;
use std::os::fd::OwnedFd;

use cfx_channel::keys;
use cfx_formats::enrollment::PublishedPort;
use cfx_formats::network::{Interface, Protocol};
use serde::{Deserialize, Serialize};

use super::Error;
use crate::system::janitor::ProcessGroup;

/// An SNP guest's devices reach only the memory that it shares through its DMA layer. Emulated guests
/// get the same devices.
pub(super) const VIRTIO: &str = "disable-legacy=on,iommu_platform=true";

/// The monitor command whose answer [`published`] reads.
pub(super) const LIST_FORWARDS: &str = "info usernet";

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Network {
    /// QEMU's own stack, which needs nothing of the host and queues only one new connection.
    Slirp {
        has_egress: bool,
    },
    /// Plain QEMU gets passt's socket, or a bridge's device, as its standard input.
    Passt,
    Link(Link),
}

/// A place on one of the host's own networks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Link {
    pub device: Device,
    pub interface: Interface,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Device {
    Tap(String),
    Bridge(String),
}

impl Link {
    pub(super) fn name(&self) -> &str {
        let (Device::Tap(name) | Device::Bridge(name)) = &self.device;
        name
    }

    /// It follows from the address, so neighbours need not learn another after a relaunch.
    pub(super) fn mac(&self) -> String {
        let [a, b, c, d] = self.interface.subnet.address.octets();
        format!("52:54:{a:02x}:{b:02x}:{c:02x}:{d:02x}")
    }

    /// Nothing is forwarded: each port is at the guest's own address.
    pub(super) fn ports(&self, asked: &[PublishedPort]) -> Vec<PublishedPort> {
        let address = self.interface.subnet.address;
        asked.iter().map(|port| PublishedPort { host: port.guest, address, ..*port }).collect()
    }
}

/// A guest's published ports, on 127.0.0.1 of this machine.
pub struct LocalPorts {
    pub ports: Vec<PublishedPort>,
    pub(super) _tunnel: Option<ProcessGroup>,
}

/// QEMU's options. The card has a fixed slot, because libvirt hands out slots without knowing of it.
pub(super) fn arguments(network: &Network, ports: &[PublishedPort]) -> [String; 4] {
    let forward = |PublishedPort { guest, host, address, protocol }: &PublishedPort| {
        format!(",hostfwd={}:{address}:{host}-:{guest}", protocol.name())
    };
    let (backend, mac) = match network {
        Network::Slirp { has_egress } => {
            let restrict = if *has_egress { "off" } else { "on" };
            let forwards: String = ports.iter().map(forward).collect();
            (format!("user,restrict={restrict},ipv6=off{forwards}"), None)
        }
        Network::Passt => ("socket,fd=0".into(), None),
        Network::Link(link) => match &link.device {
            Device::Tap(name) => {
                (format!("tap,ifname={name},script=no,downscript=no"), Some(link.mac()))
            }
            Device::Bridge(_) => ("tap,fd=0".into(), Some(link.mac())),
        },
    };
    let mac = mac.map(|mac| format!(",mac={mac}")).unwrap_or_default();
    [
        "-netdev".into(),
        format!("{backend},id=net"),
        "-device".into(),
        format!("virtio-net-pci,netdev=net,romfile=,bus=pcie.0,addr=0x10,{VIRTIO}{mac}"),
    ]
}

/// Finds each port free on this machine, and picks one for each that is 0.
pub(super) fn free_here(ports: &[PublishedPort]) -> Result<Vec<PublishedPort>, Error> {
    let mut held = Vec::<OwnedFd>::new();
    let reserve = |port: &PublishedPort| {
        let place = (port.address, port.host);
        let bound = match port.protocol {
            Protocol::Tcp => {
                TcpListener::bind(place).and_then(|it| Ok((it.local_addr()?, it.into())))
            }
            Protocol::Udp => {
                UdpSocket::bind(place).and_then(|it| Ok((it.local_addr()?, it.into())))
            }
        };
        let (place, socket) =
            bound.map_err(|cause| Error::Port { port: port.host, address: port.address, cause })?;
        held.push(socket);
        Ok(PublishedPort { host: place.port(), ..*port })
    };
    ports.iter().map(reserve).collect()
}

/// Picks one for each port that is 0, on a host that we cannot look into. They lie below those that Linux
/// hands out by itself.
pub(super) fn likely_free(ports: &[PublishedPort]) -> io::Result<Vec<PublishedPort>> {
    const CHOICES: Range<u16> = 16_384..32_768;
    let start = u16::from_ne_bytes(keys::random().map_err(io::Error::other)?);
    let pick = |(index, port): (u16, &PublishedPort)| match port.host {
        0 => {
            let host = CHOICES.start + start.wrapping_add(index) % (CHOICES.end - CHOICES.start);
            PublishedPort { host, ..*port }
        }
        _ => *port,
    };
    Ok((0..).zip(ports).map(pick).collect())
}

/// Where QEMU's own stack listens for the ports that were `asked`. Letting it pick leaves no moment in
/// which another program can take the port, and works on a host that we cannot look into.
pub(super) fn published(asked: &[PublishedPort], table: &str) -> Result<Vec<PublishedPort>, Error> {
    let forward = |line: &str| {
        let (protocol, host, guest) = match Vec::from_iter(line.split_whitespace())[..] {
            ["TCP[HOST_FORWARD]", _, _, host, _, guest, ..] => (Protocol::Tcp, host, guest),
            ["UDP[HOST_FORWARD]", _, _, host, _, guest, ..] => (Protocol::Udp, host, guest),
            _ => return None,
        };
        Some((protocol, host.parse::<u16>().ok()?, guest.parse::<u16>().ok()?))
    };
    let forwards = Vec::from_iter(table.lines().filter_map(forward));
    let find = |port: &PublishedPort| {
        let found = forwards.iter().find(|(protocol, host, guest)| {
            (*protocol, *guest) == (port.protocol, port.guest) && [0, *host].contains(&port.host)
        });
        found.map(|it| PublishedPort { host: it.1, ..*port }).ok_or(Error::Unpublished(port.guest))
    };
    asked.iter().map(find).collect()
}
