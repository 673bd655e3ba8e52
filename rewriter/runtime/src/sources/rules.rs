//! The sources that the manifest and the operator name, and what else is secret when keys may lie anywhere.

use core::ffi::CStr;

use cfx_abi::manifest::{self, Kind};
use linux_raw_sys::general::{AT_FDCWD, S_IFBLK, S_IFCHR, S_IFDIR, S_IFIFO, S_IFREG, statx};

use super::descriptors::{self, Arrival, identity, kind, status_at, status_of, version};
use super::{handover, ledger};
use crate::linux::{self, PATH_MAX};
use crate::manifest::Path;
use crate::mutex::Mutex;
use crate::syscalls::is_filtered;

/// Each holds a list, separated by commas.
const VARIABLES: [(&[u8], Kind); 5] = [
    (b"CFX_SECRET_FILES=", Kind::SecretFile),
    (b"CFX_SECRET_SOCKETS=", Kind::SecretSocket),
    (b"CFX_SECRET_DESCRIPTORS=", Kind::SecretDescriptor),
    (b"CFX_SECRET_ENV=", Kind::SecretVariable),
    (b"CFX_PUBLIC_FILES=", Kind::PublicFile),
];

/// What starts so is public, if root owns it and anyone may read it.
const SYSTEM_FILES: [&[u8]; 19] = [
    b"/usr/bin/",
    b"/usr/include/",
    b"/usr/lib",
    b"/usr/share/",
    b"/usr/local/lib/",
    b"/lib/",
    b"/sys/",
    b"/etc/gai.conf",
    b"/etc/group",
    b"/etc/host",
    b"/etc/ld.so.",
    b"/etc/locale.",
    b"/etc/localtime",
    b"/etc/nsswitch.conf",
    b"/etc/passwd",
    b"/etc/protocols",
    b"/etc/resolv.conf",
    b"/etc/services",
    b"/etc/ssl/openssl.cnf",
];

pub static RULES: Mutex<Rules> = Mutex::new(Rules {
    built_in: None,
    added: [0; _],
    added_length: 0,
    kinds: 0,
    secret: Identities::NONE,
    public_descriptors: Identities::NONE,
    public_arguments: Identities::NONE,
    verdicts: [0; _],
    has_folders: false,
    has_secret_strings: false,
});

pub struct Rules {
    /// Records of the manifest, and in the same format those that the operator has added.
    built_in: Option<&'static [u8]>,
    added: [u8; 32 << 10],
    added_length: usize,
    /// A bit for each kind that there is a record of.
    kinds: u32,
    /// All that a secret path or descriptor has led to. A file stays secret after it is renamed.
    pub secret: Identities,
    pub public_descriptors: Identities,
    public_arguments: Identities,
    /// Of files that were judged by their paths: each one's [`version`], with the lowest bit set if it is secret.
    verdicts: [u64; 256],
    has_folders: bool,
    /// Whether an argument or a variable was secret at the start.
    pub has_secret_strings: bool,
}

/// When it is full, the latter half is used again: those named at the start stay.
pub struct Identities {
    list: [u64; 1024],
    count: usize,
}

impl Identities {
    const NONE: Self = Self { list: [0; _], count: 0 };

    pub fn all(&self) -> &[u64] {
        &self.list[..self.count.min(self.list.len())]
    }

    pub fn insert(&mut self, identity: u64) {
        if !self.all().contains(&identity) {
            let half = self.list.len() / 2;
            self.list[self.count.min(half + self.count % half)] = identity;
            self.count += 1;
        }
    }

    fn has(&self, status: &statx) -> bool {
        self.all().contains(&identity(status))
    }
}

pub fn number(text: &[u8]) -> Option<u64> {
    core::str::from_utf8(text).ok()?.parse().ok()
}

fn text(content: &[u8]) -> &CStr {
    CStr::from_bytes_until_nul(content).unwrap_or_default()
}

/// `argument` gives the program's arguments by position.
pub fn start(
    built_in: &'static [u8],
    argument: impl Fn(usize) -> Option<&'static CStr>,
    environment: impl Iterator<Item = &'static CStr> + Clone,
) {
    if let Err(error) = ledger::open() {
        stop!("cannot map the ledger of secret files and pipes: {error}");
    }
    let mut rules = RULES.lock();
    rules.built_in = Some(built_in);
    rules.kinds = manifest::records(built_in).fold(0, |kinds, (kind, _)| kinds | 1 << kind as u32);
    let earlier_ledger = handover::receive(&mut rules, environment.clone());
    for (name, kind) in VARIABLES {
        let lists = environment.clone().filter(|string| linux::starts_with(string, name));
        let items =
            lists.flat_map(|string| string.to_bytes()[name.len()..].split(|byte| *byte == b','));
        items
            .map(<[u8]>::trim_ascii)
            .filter(|item| !item.is_empty())
            .for_each(|item| rules.add_from_operator(name, kind, item));
    }
    // Descriptors are named by their numbers in the first hardened program, not in its children.
    for (kind, content) in manifest::records(built_in) {
        let descriptor = || {
            status_of(number(text(content).to_bytes())? as u32)
                .ok()
                .filter(|_| earlier_ledger.is_none())
        };
        match kind {
            Kind::SecretDescriptor => {
                descriptor().into_iter().for_each(|it| rules.secret.insert(identity(&it)))
            }
            Kind::PublicDescriptor => descriptor()
                .into_iter()
                .for_each(|it| rules.public_descriptors.insert(identity(&it))),
            Kind::PublicArgument => {
                let file = path_in_place(content, &argument)
                    .and_then(|path| status_at(AT_FDCWD, path).ok());
                file.into_iter().for_each(|it| rules.public_arguments.insert(identity(&it)));
            }
            _ => {}
        }
    }
    rules.refresh_paths();
    drop(rules);
    if earlier_ledger.is_some_and(|earlier| earlier == 0 || earlier != ledger::own_identity()) {
        descriptors::assume_all_shared_are_secret();
    }
}

/// The path in the argument that a [`Kind::PublicArgument`] describes, if the command has that place.
fn path_in_place(
    place: &[u8],
    argument: impl Fn(usize) -> Option<&'static CStr>,
) -> Option<&'static CStr> {
    let mut parts = place.split(|byte| *byte == 0);
    let (position, option, prefix) =
        (number(parts.next()?)? as usize, parts.next()?, parts.next()?);
    let (before, word) = (argument(position.checked_sub(1)?)?, argument(position)?);
    let is_after_option = position > 1 && linux::starts_with(before, b"-");
    let has_place = if is_after_option {
        before.count_bytes() == option.len() && linux::starts_with(before, option)
    } else {
        option.is_empty()
    };
    (has_place && linux::starts_with(word, prefix))
        .then(|| &word[prefix.len()..])
        .filter(|path| !path.is_empty())
}

impl Rules {
    pub fn has(&self, kind: Kind) -> bool {
        self.kinds >> kind as u32 & 1 != 0
    }

    pub fn added(&self) -> impl Iterator<Item = (Kind, &CStr)> {
        manifest::records(&self.added[..self.added_length])
            .map(|(kind, content)| (kind, text(content)))
    }

    pub fn all(&self, wanted: Kind) -> impl Iterator<Item = &CStr> {
        let lists = [self.built_in.unwrap_or_default(), &self.added[..self.added_length]];
        let records =
            lists.into_iter().filter(move |_| self.has(wanted)).flat_map(manifest::records);
        records.filter(move |(kind, _)| *kind == wanted).map(|(_, content)| text(content))
    }

    pub fn add(&mut self, kind: Kind, content: &[u8]) {
        if self.all(kind).any(|known| known.to_bytes() == content) {
            return;
        }
        let has_room = self.added_length + content.len() + 4 <= self.added.len();
        let Some(record) = manifest::record(kind, content).filter(|_| has_room) else {
            stop!("the CFX_ variables name more than {} bytes of sources", self.added.len());
        };
        for byte in record {
            self.added[self.added_length] = byte;
            self.added_length += 1;
        }
        self.kinds |= 1 << kind as u32;
    }

    fn add_from_operator(&mut self, variable: &[u8], kind: Kind, item: &[u8]) {
        let refuse = |what: &str| -> ! {
            let shown = |bytes| core::str::from_utf8(bytes).unwrap_or("?");
            stop!("{}{}: {what}", shown(variable), shown(item))
        };
        match kind {
            Kind::SecretDescriptor => {
                let number = number(item)
                    .and_then(|it| u32::try_from(it).ok())
                    .unwrap_or_else(|| refuse("not a descriptor's number"));
                status_of(number)
                    .into_iter()
                    .for_each(|status| self.secret.insert(identity(&status)));
            }
            Kind::SecretSocket
                if item
                    .strip_prefix(b"tcp:")
                    .is_some_and(|port| number(port).is_none_or(|port| port > 65535)) =>
            {
                refuse("not a port's number")
            }
            Kind::SecretFile | Kind::PublicFile => {
                let path = Path::absolute(item).unwrap_or_else(|_| refuse("the path is too long"));
                self.add(kind, path.as_c_str().to_bytes());
            }
            _ => self.add(kind, item),
        }
    }

    /// Looks the secret paths up again, because a program may create or replace its key. Returns whether
    /// the path by which a file is opened can matter.
    pub fn refresh_paths(&mut self) -> bool {
        let lists = [self.built_in.unwrap_or_default(), &self.added[..self.added_length]];
        if self.has(Kind::SecretFile) {
            let files = lists
                .into_iter()
                .flat_map(manifest::records)
                .filter(|(kind, _)| *kind == Kind::SecretFile);
            for status in files.filter_map(|(_, path)| status_at(AT_FDCWD, text(path)).ok()) {
                self.secret.insert(identity(&status));
                self.has_folders |= kind(&status) == S_IFDIR;
            }
        }
        self.has_folders || self.has(Kind::SecretUnlessPublic)
    }

    pub fn names(&self, status: &statx) -> bool {
        self.secret.has(status)
    }

    pub fn is_source(
        &mut self,
        number: u32,
        status: &statx,
        address: Option<&SocketAddress>,
        arrival: Arrival<'_>,
    ) -> bool {
        const MEMORY_DEVICES: u32 = 1;
        let doubts = self.has(Kind::SecretUnlessPublic);
        if self.names(status) {
            return true;
        }
        if matches!(arrival, Arrival::Created) {
            return false;
        }
        if let Some(address) = address {
            return self.all(Kind::SecretSocket).any(|source| address.is(source))
                || doubts && number == 0 && !self.is_public_descriptor(status, arrival);
        }
        match kind(status) {
            S_IFCHR if status.stx_rdev_major == MEMORY_DEVICES => {
                return matches!(status.stx_rdev_minor, 8 | 9) && self.has(Kind::SecretRandomness);
            }
            S_IFREG | S_IFIFO | S_IFCHR | S_IFBLK => {}
            _ => return false,
        }
        let is_empty_file = kind(status) == S_IFREG && status.stx_size == 0;
        if !(doubts || self.has_folders || self.has_secret_strings && is_empty_file) {
            return false;
        }
        // A server opens the same files again and again, and asking for a real path takes longer than that.
        let is_settled = matches!(arrival, Arrival::Opened { .. })
            && kind(status) == S_IFREG
            && !is_empty_file
            && !self.has_folders;
        if !is_settled {
            return self.is_secret_by_path(number, status, arrival);
        }
        let version = version(status) & !1;
        let place = (version >> 32) as usize % self.verdicts.len();
        if self.verdicts[place] & !1 != version {
            self.verdicts[place] =
                version | u64::from(self.is_secret_by_path(number, status, arrival));
        }
        self.verdicts[place] & 1 != 0
    }

    fn is_secret_by_path(&self, number: u32, status: &statx, arrival: Arrival<'_>) -> bool {
        let is_empty_file = kind(status) == S_IFREG && status.stx_size == 0;
        let real = (!is_filtered()).then(|| Path::of_descriptor(number).ok()).flatten();
        let real = real.as_ref().map(Path::as_c_str);
        let (folder, opened) = match arrival {
            Arrival::Opened { folder, path } => (folder, Some(path)),
            _ => (AT_FDCWD, None),
        };
        let paths = || real.into_iter().chain(opened);
        let shows_strings = |path: &CStr| {
            path.to_bytes().ends_with(b"/environ") || path.to_bytes().ends_with(b"/cmdline")
        };
        if self.has_secret_strings && is_empty_file && paths().any(shows_strings)
            || self.has_folders
                && (real.is_none() && kind(status) == S_IFREG
                    || paths().any(|path| self.leads_through_secret_folder(folder, path)))
        {
            return true;
        }
        let is_system_file = |path: &CStr| {
            status.stx_uid == 0
                && status.stx_mode & 0o4 != 0
                && SYSTEM_FILES.iter().any(|start| path.to_bytes().starts_with(start))
        };
        // An empty file gets its contents from this run, or is one of the kernel's.
        self.has(Kind::SecretUnlessPublic)
            && !(self.is_public_descriptor(status, arrival)
                || is_empty_file
                || self.public_arguments.has(status)
                || real.or(opened).is_some_and(is_system_file)
                || self
                    .all(Kind::PublicFile)
                    .any(|public| paths().any(|path| is_within(path, public)))
                || real.or(opened).is_some_and(is_library))
    }

    fn is_public_descriptor(&self, status: &statx, arrival: Arrival<'_>) -> bool {
        matches!(arrival, Arrival::Unseen) && self.public_descriptors.has(status)
    }

    fn leads_through_secret_folder(&self, folder: i32, path: &CStr) -> bool {
        let mut part = [0; PATH_MAX];
        let path = path.to_bytes();
        let Some(copy) = part[..PATH_MAX - 1].get_mut(..path.len()) else { return false };
        copy.copy_from_slice(path);
        let ends = (0..path.len()).rev().filter(|at| path[*at] == b'/').map(|slash| slash + 1);
        // A relative path also starts in a folder.
        ends.chain((!path.starts_with(b"/")).then_some(0)).any(|end| {
            part[end] = 0;
            status_at(folder, text(&part)).is_ok_and(|status| self.names(&status))
        })
    }
}

/// By its name: a look at its contents would put the start of a key on the runtime's stack.
fn is_library(path: &CStr) -> bool {
    let name = path.to_bytes().rsplit(|byte| *byte == b'/').next().unwrap_or_default();
    let mut parts = name.rsplit(|byte| *byte == b'.');
    parts.find(|part| !part.iter().all(u8::is_ascii_digit)) == Some(b"so") && parts.next().is_some()
}

/// Whether `path` is `other`, or lies in it.
fn is_within(path: &CStr, other: &CStr) -> bool {
    let rest = path.to_bytes().strip_prefix(other.to_bytes());
    rest.is_some_and(|rest| rest.is_empty() || rest[0] == b'/' || other.to_bytes().ends_with(b"/"))
}

/// A socket's own address. An accepted connection has that of its listener.
pub struct SocketAddress {
    bytes: [u8; 130],
    length: u32,
}

impl SocketAddress {
    const UNIX: u8 = 1;
    const INET: u8 = 2;
    const INET6: u8 = 10;

    pub fn of(number: u32) -> Self {
        let mut address = Self { bytes: [0; _], length: 128 };
        // SAFETY: the kernel writes only within the two.
        let _ = unsafe {
            syscall!(__NR_getsockname, number, address.bytes.as_mut_ptr(), &raw mut address.length)
        };
        address
    }

    pub fn is_unix(&self) -> bool {
        self.bytes[0] == Self::UNIX
    }

    fn is(&self, source: &CStr) -> bool {
        let (name, rest) = (source.to_bytes(), &self.bytes[2..self.length.clamp(2, 128) as usize]);
        let file_name =
            |path: &CStr| path.to_bytes().rsplit(|byte| *byte == b'/').next().map(<[u8]>::len);
        let identity_at = |path| status_at(AT_FDCWD, path).ok().map(|status| identity(&status));
        match (self.bytes[0], rest) {
            (Self::INET | Self::INET6, &[high, low, ..]) => {
                name.strip_prefix(b"tcp:").and_then(number)
                    == Some(u16::from_be_bytes([high, low]).into())
            }
            (Self::UNIX, [0, abstract_name @ ..]) => name.strip_prefix(b"@") == Some(abstract_name),
            (Self::UNIX, [_, ..]) => {
                let bound = text(&self.bytes[2..]);
                // A relative path means something else after a `chdir`, so its last part has to do.
                let last = &bound.to_bytes()[bound.count_bytes() - file_name(bound).unwrap_or(0)..];
                bound == source
                    || rest[0] != b'/'
                        && file_name(source) == Some(last.len())
                        && name.ends_with(last)
                    || identity_at(bound).is_some_and(|it| Some(it) == identity_at(source))
            }
            _ => false,
        }
    }
}
