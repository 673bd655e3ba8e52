//! `ioctl`: the requests that are known by name, and those that encode the size of their argument.

use linux_raw_sys::ioctl::*;

use super::signature::Argument::{In, InOut, Out, Pointing, Value};
use super::signature::Size::{self, Bytes, Counted};
use super::signature::{Pointer, Signature};
use super::table::{FILTER, INT, LONG, TIME};

const TERMINAL_SETTINGS: Size = Bytes(36);
const TERMINAL_SETTINGS_2: Size = Bytes(44);
const OLD_TERMINAL_SETTINGS: Size = Bytes(18);
const INTERFACE_REQUEST: Size = Bytes(40);
const INTERFACE_LIST: Pointer = Pointer {
    holder_size: 16,
    offset: 8,
    size: Counted { header: 0, at: 0, width: 4, element: 1 },
};

const SIOCGSTAMPNS: u32 = 0x8907;
const SIOCOUTQNSD: u32 = 0x894b;
const SIOCGSKNS: u32 = 0x894c;

pub fn signature(request: u32) -> Option<Signature> {
    Some(match request {
        FIOCLEX | FIONCLEX | TIOCNOTTY | TIOCEXCL | TIOCNXCL | TIOCCONS | TIOCSBRK | TIOCCBRK
        | TIOCVHANGUP | BLKRRPART | BLKFLSBUF | RNDZAPENTCNT | RNDCLEARPOOL | RNDRESEEDCRNG
        | NS_GET_USERNS | NS_GET_PARENT | NS_GET_NSTYPE | SIOCGSKNS => &[Value; 2],
        TCSBRK | TCSBRKP | TCXONC | TCFLSH | TIOCSCTTY | TIOCGPTPEER | TIOCSIG | TIOCMIWAIT
        | FICLONE | BLKRASET | TUNSETPERSIST | TUNSETOWNER | TUNSETGROUP | TUNSETOFFLOAD => {
            &[Value; 3]
        }
        TIOCSTI | TIOCLINUX => &[Value, Value, In(Bytes(1))],
        KDGKBTYPE | KDGETLED => &[Value, Value, Out(Bytes(1))],
        BLKSECTGET | BLKROTATIONAL => &[Value, Value, Out(Bytes(2))],
        FIONBIO | FIOASYNC | FIOSETOWN | SIOCSPGRP | TIOCSPGRP | TIOCSPTLCK | TIOCPKT
        | TIOCSETD | TIOCMSET | TIOCMBIS | TIOCMBIC | TIOCSSOFTCAR | FS_IOC_SETFLAGS | BLKROSET => {
            &[Value, Value, In(INT)]
        }
        FIONREAD | FIOGETOWN | FIGETBSZ | TIOCOUTQ | TIOCGPGRP | TIOCGSID | TIOCGPTN | TIOCMGET
        | TIOCGETD | TIOCGSOFTCAR | TIOCSERGETLSR | KDGETMODE | KDGKBMODE | SIOCATMARK
        | SIOCGPGRP | SIOCOUTQNSD | BLKSSZGET | BLKPBSZGET | BLKROGET | BLKIOMIN | BLKIOOPT
        | BLKALIGNOFF | BLKDISCARDZEROES | FS_IOC_GETFLAGS | FS_IOC_GETVERSION | RNDGETENTCNT
        | NS_GET_OWNER_UID => &[Value, Value, Out(INT)],
        FIBMAP => &[Value, Value, InOut(INT)],
        TIOCGWINSZ | FIOQSIZE | BLKGETSIZE | BLKGETSIZE64 | BLKRAGET => &[Value, Value, Out(LONG)],
        TIOCSWINSZ => &[Value, Value, In(LONG)],
        SIOCGSTAMP | SIOCGSTAMPNS => &[Value, Value, Out(TIME)],
        BLKDISCARD | BLKSECDISCARD | BLKZEROOUT => &[Value, Value, In(Bytes(16))],
        FICLONERANGE => &[Value, Value, In(Bytes(32))],
        VT_GETSTATE => &[Value, Value, InOut(Bytes(6))],
        TIOCGSERIAL => &[Value, Value, Out(Bytes(72))],
        TIOCGICOUNT => &[Value, Value, Out(Bytes(80))],
        TCGETS | TIOCGLCKTRMIOS => &[Value, Value, Out(TERMINAL_SETTINGS)],
        TCSETS | TCSETSW | TCSETSF | TIOCSLCKTRMIOS => &[Value, Value, In(TERMINAL_SETTINGS)],
        TCGETS2 => &[Value, Value, Out(TERMINAL_SETTINGS_2)],
        TCSETS2 | TCSETSW2 | TCSETSF2 => &[Value, Value, In(TERMINAL_SETTINGS_2)],
        TCGETA => &[Value, Value, Out(OLD_TERMINAL_SETTINGS)],
        TCSETA | TCSETAW | TCSETAF => &[Value, Value, In(OLD_TERMINAL_SETTINGS)],
        SIOCGIFNAME | SIOCGIFINDEX | SIOCGIFFLAGS | SIOCSIFFLAGS | SIOCGIFADDR | SIOCSIFADDR
        | SIOCDIFADDR | SIOCGIFDSTADDR | SIOCSIFDSTADDR | SIOCGIFBRDADDR | SIOCSIFBRDADDR
        | SIOCGIFNETMASK | SIOCSIFNETMASK | SIOCGIFMETRIC | SIOCSIFMETRIC | SIOCGIFMTU
        | SIOCSIFMTU | SIOCGIFHWADDR | SIOCSIFHWADDR | SIOCGIFMAP | SIOCGIFTXQLEN
        | SIOCSIFTXQLEN | SIOCSIFNAME | SIOCADDMULTI | SIOCDELMULTI | TUNSETIFF | TUNGETIFF
        | TUNSETQUEUE => &[Value, Value, InOut(INTERFACE_REQUEST)],
        SIOCGARP | SIOCSARP | SIOCDARP => &[Value, Value, InOut(Bytes(68))],
        SIOCGIFCONF => &[Value, Value, Pointing(&INTERFACE_LIST)],
        TUNATTACHFILTER => &[Value, Value, FILTER],
        FS_IOC_FIEMAP => {
            &[Value, Value, InOut(Counted { header: 32, at: 24, width: 4, element: 56 })]
        }
        FIDEDUPERANGE => {
            &[Value, Value, InOut(Counted { header: 24, at: 16, width: 2, element: 32 })]
        }
        RNDADDENTROPY => &[Value, Value, In(Counted { header: 8, at: 4, width: 4, element: 1 })],
        _ => return None,
    })
}

/// The size that a request states for its argument.
pub fn encoded_size(request: u32) -> Option<u64> {
    let (direction, size) = (request >> 30, request >> 16 & 0x3fff);
    (direction != 0 && size != 0).then_some(size.into())
}
