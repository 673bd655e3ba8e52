//! The guest's addresses and its route.

use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;
use std::{fs, io, mem, thread};

use cfx_formats::network::Interface;
use socket2::{Domain, Socket, Type};

use crate::context::checked;

type Setting = libc::__c_anonymous_ifr_ifru;

const UP: Setting = Setting { ifru_flags: libc::IFF_UP as libc::c_short };

pub fn raise_loopback() -> io::Result<()> {
    set(&UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?, "lo", libc::SIOCSIFFLAGS, UP)
}

pub fn raise(Interface { subnet, gateway }: Interface) -> io::Result<()> {
    // The host would otherwise hand out addresses and routes of its own.
    fs::write("/proc/sys/net/ipv6/conf/eth0/disable_ipv6", "1")?;
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    set(&socket, "eth0", libc::SIOCSIFADDR, Setting { ifru_addr: address(subnet.address) })?;
    set(&socket, "eth0", libc::SIOCSIFNETMASK, Setting { ifru_addr: address(subnet.mask()) })?;
    set(&socket, "eth0", libc::SIOCSIFFLAGS, UP)?;
    gateway.map_or(Ok(()), |gateway| route_through(&socket, gateway).and_then(|()| greet(gateway)))
}

/// For a passt that libvirt replaces when it ends, without a sign to the guest.
pub fn keep_greeting(gateway: Ipv4Addr) -> io::Result<()> {
    const INTERVAL: Duration = Duration::from_secs(1);
    let repeat = move || {
        loop {
            thread::sleep(INTERVAL);
            // The next one may get through.
            let _ = greet(gateway);
        }
    };
    thread::Builder::new().spawn(repeat).map(drop)
}

/// passt cannot send to the guest until it has had a frame from it. This packet means nothing, but the
/// kernel first asks for the gateway's hardware address, and asks again if the card was not ready.
fn greet(gateway: Ipv4Addr) -> io::Result<()> {
    const EXPERIMENTAL: i32 = 253;
    let socket = Socket::new(Domain::IPV4, Type::RAW, Some(EXPERIMENTAL.into()))?;
    socket.set_mark(super::resolver::MARK)?;
    socket.send_to(&[], &SocketAddrV4::new(gateway, 0).into()).map(drop)
}

fn route_through(socket: &UdpSocket, gateway: Ipv4Addr) -> io::Result<()> {
    // SAFETY: `rtentry` holds only integers and raw pointers, for which zero is valid.
    let mut route: libc::rtentry = unsafe { mem::zeroed() };
    let any = address(Ipv4Addr::UNSPECIFIED);
    (route.rt_dst, route.rt_genmask, route.rt_gateway) = (any, any, address(gateway));
    route.rt_flags = libc::RTF_UP | libc::RTF_GATEWAY;
    // SAFETY: the request reads one `rtentry`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCADDRT, &raw const route) })
}

fn address(address: Ipv4Addr) -> libc::sockaddr {
    let mut sa_data = [0; 14];
    // The address follows the two bytes of the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
    libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data }
}

fn set(socket: &UdpSocket, name: &str, request: libc::Ioctl, setting: Setting) -> io::Result<()> {
    // SAFETY: `ifreq` holds only integers and raw pointers, for which zero is valid.
    let mut interface: libc::ifreq = unsafe { mem::zeroed() };
    interface.ifr_ifru = setting;
    for (slot, byte) in interface.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte.cast_signed();
    }
    // SAFETY: each request that is made here reads one `ifreq`, which outlives the call.
    checked(unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const interface) })
}
