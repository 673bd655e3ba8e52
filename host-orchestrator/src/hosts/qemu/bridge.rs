//! A tap device on a bridge, from QEMU's helper. QEMU's sandbox keeps it from running that itself.

use std::io::{self, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::Command;

use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, recvmsg};

use super::PACKAGE;
use crate::hosts::Error;
use crate::system::tool;

/// Debian's place for the helper, and Fedora's.
const HELPER_FOLDERS: &str = "/usr/lib/qemu:/usr/libexec";

/// The device goes when the descriptor is closed.
pub fn join(bridge: &str) -> Result<OwnedFd, Error> {
    let refuse = |said: String| Error::Bridge { name: bridge.into(), said };
    let (ours, theirs) = UnixStream::pair().map_err(Error::Process)?;
    let mut helper = Command::new("qemu-bridge-helper");
    helper.env("PATH", HELPER_FOLDERS).args(["--use-vnet", "--fd=0", &format!("--br={bridge}")]);
    let ended = helper.stdin(OwnedFd::from(theirs)).output();
    let ended = ended.map_err(|cause| tool::Error::starting(&helper, PACKAGE, cause))?;
    if !ended.status.success() {
        return Err(refuse(tool::last_lines(&ended.stderr)));
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, flags) =
        (RecvAncillaryBuffer::new(&mut space), RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC);
    recvmsg(&ours, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
        .map_err(|cause| Error::Process(io::Error::from(cause)))?;
    let device = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    device.ok_or_else(|| refuse("the helper gave no device".into()))
}
