//! The guest's addresses. It has no route beyond QEMU's private network.

use std::net::{Ipv4Addr, UdpSocket};
use std::os::fd::AsRawFd;
use std::{io, mem};

/// Where QEMU's user network delivers forwarded ports.
const ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 0, 2, 15);
const NETMASK: Ipv4Addr = Ipv4Addr::new(255, 255, 255, 0);

type Setting = libc::__c_anonymous_ifr_ifru;

pub fn configure() -> io::Result<()> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    let up = Setting { ifru_flags: libc::IFF_UP as libc::c_short };
    set(&socket, "lo", libc::SIOCSIFFLAGS, up)?;
    set(&socket, "eth0", libc::SIOCSIFADDR, address(ADDRESS))?;
    set(&socket, "eth0", libc::SIOCSIFNETMASK, address(NETMASK))?;
    set(&socket, "eth0", libc::SIOCSIFFLAGS, up)
}

fn address(address: Ipv4Addr) -> Setting {
    let mut sa_data = [0; 14];
    // The address follows the two bytes of the port.
    sa_data[2..6].copy_from_slice(&address.octets().map(u8::cast_signed));
    Setting { ifru_addr: libc::sockaddr { sa_family: libc::AF_INET as libc::sa_family_t, sa_data } }
}

fn set(socket: &UdpSocket, name: &str, request: libc::Ioctl, setting: Setting) -> io::Result<()> {
    // SAFETY: `ifreq` holds only integers and raw pointers, for which zero is valid.
    let mut interface: libc::ifreq = unsafe { mem::zeroed() };
    interface.ifr_ifru = setting;
    for (slot, byte) in interface.ifr_name.iter_mut().zip(name.bytes()) {
        *slot = byte.cast_signed();
    }
    // SAFETY: each request that this module makes reads one `ifreq`, which outlives the call.
    match unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw const interface) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
