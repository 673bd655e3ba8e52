//! The few calls into libvirt's C library that `virsh` does not offer: a stream to a domain's channel.
//!
//! The library is loaded when first needed, so that `cfxctl` builds and runs where it is absent. The
//! `virt` crate would link it.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::thread;

use libloading::Library;

type Object = NonNull<c_void>;
type Release = unsafe extern "C" fn(Object) -> c_int;
type ErrorHandler = extern "C" fn(*mut c_void, *mut c_void);

/// Values of `virErrorNumber`.
const OPERATION_FAILED: c_int = 9;
const NO_DOMAIN: c_int = 42;
const OPERATION_INVALID: c_int = 55;

const NON_BLOCKING: c_uint = 1;
const WOULD_BLOCK: c_int = -2;

type LoadError = Box<dyn std::error::Error + Send + Sync>;

static API: LazyLock<Result<Api, LoadError>> = LazyLock::new(Api::load);

#[derive(Debug)]
pub enum Fault {
    /// Another client has the channel.
    Busy(String),
    /// The domain does not run.
    Down,
    Other(String),
}

struct Api {
    connect: unsafe extern "C" fn(*const c_char) -> Option<Object>,
    find_domain: unsafe extern "C" fn(Object, *const c_char) -> Option<Object>,
    new_stream: unsafe extern "C" fn(Object, c_uint) -> Option<Object>,
    open_channel: unsafe extern "C" fn(Object, *const c_char, Object, c_uint) -> c_int,
    send: unsafe extern "C" fn(Object, *const u8, usize) -> c_int,
    receive: unsafe extern "C" fn(Object, *mut u8, usize) -> c_int,
    is_alive: unsafe extern "C" fn(Object) -> c_int,
    finish: Release,
    free_stream: Release,
    free_domain: Release,
    disconnect: Release,
    error_code: extern "C" fn() -> c_int,
    error_message: extern "C" fn() -> *const c_char,
    _library: Library,
}

impl Api {
    fn load() -> Result<Self, LoadError> {
        extern "C" fn stay_silent(_: *mut c_void, _: *mut c_void) {}
        // SAFETY: the types are those of libvirt's headers, whose ABI is stable. The library stays
        // loaded for as long as the pointers exist.
        unsafe {
            let library = Library::new("libvirt.so.0")?;
            // The usual handler prints every error, also those that are retried.
            type SetHandler = unsafe extern "C" fn(*mut c_void, ErrorHandler);
            library.get::<SetHandler>(b"virSetErrorFunc")?(ptr::null_mut(), stay_silent);
            // The event loop takes in what arrives between calls, and answers keep-alive messages.
            type Action = extern "C" fn() -> c_int;
            let register: Action = *library.get(b"virEventRegisterDefaultImpl")?;
            let turn: Action = *library.get(b"virEventRunDefaultImpl")?;
            let api = Self {
                connect: *library.get(b"virConnectOpen")?,
                find_domain: *library.get(b"virDomainLookupByName")?,
                new_stream: *library.get(b"virStreamNew")?,
                open_channel: *library.get(b"virDomainOpenChannel")?,
                send: *library.get(b"virStreamSend")?,
                receive: *library.get(b"virStreamRecv")?,
                is_alive: *library.get(b"virConnectIsAlive")?,
                finish: *library.get(b"virStreamFinish")?,
                free_stream: *library.get(b"virStreamFree")?,
                free_domain: *library.get(b"virDomainFree")?,
                disconnect: *library.get(b"virConnectClose")?,
                error_code: *library.get(b"virGetLastErrorCode")?,
                error_message: *library.get(b"virGetLastErrorMessage")?,
                _library: library,
            };
            if register() != 0 {
                return Err("libvirt cannot start its event loop".into());
            }
            thread::Builder::new().spawn(move || while turn() == 0 {})?;
            Ok(api)
        }
    }

    /// Why this thread's last call failed.
    fn fault(&self) -> Fault {
        // SAFETY: the message is never null, and lasts until this thread's next call.
        let said = unsafe { CStr::from_ptr((self.error_message)()) }.to_string_lossy().into();
        match (self.error_code)() {
            OPERATION_FAILED => Fault::Busy(said),
            NO_DOMAIN | OPERATION_INVALID => Fault::Down,
            _ => Fault::Other(said),
        }
    }

    fn own(&self, object: Option<Object>, release: Release) -> Result<Owned, Fault> {
        object.map(|object| Owned { object, release }).ok_or_else(|| self.fault())
    }
}

/// One counted reference. Domains and streams hold one to their connection.
struct Owned {
    object: Object,
    release: Release,
}

// SAFETY: libvirt's objects may be used from any thread, and from several at once.
unsafe impl Sync for Owned {}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `release` is the function for this kind of object, and the reference is ours.
        unsafe { (self.release)(self.object) };
    }
}

pub struct Connection {
    api: &'static Api,
    domain: Owned,
    connection: Owned,
}

impl Connection {
    pub fn to_domain(uri: &CStr, name: &CStr) -> Result<Self, Fault> {
        let api = API.as_ref().map_err(|cause| Fault::Other(cause.to_string()))?;
        // SAFETY: the strings end with NUL, and the connection is live.
        unsafe {
            let connection = api.own((api.connect)(uri.as_ptr()), api.disconnect)?;
            let domain = (api.find_domain)(connection.object, name.as_ptr());
            Ok(Self { api, domain: api.own(domain, api.free_domain)?, connection })
        }
    }

    pub fn open_channel(&self, name: &CStr) -> Result<Stream<'_>, Fault> {
        let api = self.api;
        // SAFETY: the objects are live, and the string ends with NUL.
        unsafe {
            let stream =
                api.own((api.new_stream)(self.connection.object, NON_BLOCKING), api.free_stream)?;
            match (api.open_channel)(self.domain.object, name.as_ptr(), stream.object, 0) {
                0 => Ok(Stream { api, stream, connection: &self.connection }),
                _ => Err(api.fault()),
            }
        }
    }
}

/// Receiving never blocks: libvirt can lose a wake-up when two threads block on one connection.
pub struct Stream<'a> {
    connection: &'a Owned,
    api: &'static Api,
    stream: Owned,
}

impl Stream<'_> {
    /// Returns how much was sent, or nothing once the stream has ended.
    pub fn send(&self, bytes: &[u8]) -> Option<usize> {
        // SAFETY: the stream is live, and the length is the slice's.
        let count = unsafe { (self.api.send)(self.stream.object, bytes.as_ptr(), bytes.len()) };
        usize::try_from(count).ok().filter(|count| (1..=bytes.len()).contains(count))
    }

    /// Returns what has arrived, which may be empty, or nothing once the stream has ended.
    pub fn receive<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let (start, room) = (buffer.as_mut_ptr(), buffer.len());
        // SAFETY: the stream is live, and the length is the slice's.
        let count = unsafe { (self.api.receive)(self.stream.object, start, room) };
        if count == WOULD_BLOCK {
            // SAFETY: the connection is live.
            return (unsafe { (self.api.is_alive)(self.connection.object) } == 1).then_some(&[]);
        }
        buffer.get(..usize::try_from(count).ok().filter(|count| *count > 0)?)
    }

    /// Frees the channel for the next client.
    pub fn finish(&self) {
        // SAFETY: the stream is live.
        unsafe { (self.api.finish)(self.stream.object) };
    }
}
