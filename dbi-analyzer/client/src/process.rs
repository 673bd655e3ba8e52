//! The journal, and what it says about this run.

use alloc::ffi::CString;
use core::ffi::CStr;
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cfx_abi::cpuid::Features;
use cfx_journal::records::{self, Failure, Record};
use cfx_journal::{COMMONS_SIZE, Entry, FILE_NAME, FILE_SIZE, Journal, Word};
use dynamorio_sys as dr;
use spin::Once;

use crate::commons::Commons;

static PROCESS: Once<Process> = Once::new();

pub struct Process {
    pub journal: Journal<'static>,
    pub commons: &'static Commons,
    /// Where this client was loaded from.
    pub client_path: &'static CStr,
    pub record: &'static records::Process,
    pub is_hardened: bool,
    /// No rule is compiled, and every store is judged at once.
    pub is_reference: bool,
    pub secret_randomness: bool,
    pub features: Features,
    /// Until this is set nothing is tainted, and no rule needs to be applied.
    may_hold_secrets: AtomicBool,
}

pub fn start(client: dr::client_id_t) {
    // SAFETY: DynamoRIO keeps the client's path, a C string, for the life of the process.
    let client_path = unsafe { CStr::from_ptr(dr::dr_get_client_path(client)) };
    let Some((journal, commons)) = map_journal(client_path.to_bytes()) else {
        give_up("cannot map the journal")
    };
    let header = journal.header;
    let Some(record) = journal.append(&[]) else { give_up("the journal is full") };
    let features = Features::of_this_processor();
    let features = if header.hides_avx512.is_set() { features.without_avx512() } else { features };
    for (absent, present) in header.absent_features.iter().zip(features.0) {
        absent.add_bits((!present).into());
    }
    PROCESS.call_once(|| Process {
        journal,
        commons,
        client_path,
        record: record.fields,
        is_hardened: header.hardened.is_set(),
        is_reference: header.reference.is_set(),
        secret_randomness: header.secret_randomness.is_set(),
        features,
        may_hold_secrets: AtomicBool::new(false),
    });
}

/// The journal lies beside the client.
fn map_journal(client: &[u8]) -> Option<(Journal<'static>, &'static Commons)> {
    let folder = &client[..=client.iter().rposition(|&byte| byte == b'/')?];
    let path = CString::new([folder, FILE_NAME.as_bytes()].concat()).ok()?;
    let (mut size, access) = (FILE_SIZE + COMMONS_SIZE, dr::DR_MEMPROT_READ | dr::DR_MEMPROT_WRITE);
    // SAFETY: the mapping is never removed, and `Word`s and the commons are made to be shared.
    unsafe {
        let file = dr::dr_open_file(path.as_ptr(), dr::DR_FILE_READ | dr::DR_FILE_WRITE_APPEND);
        let words = dr::dr_map_file(file, &mut size, 0, core::ptr::null_mut(), access, 0);
        dr::dr_close_file(file);
        let words = core::ptr::NonNull::new(words.cast::<Word>())?;
        let commons = words.byte_add(FILE_SIZE).cast().as_ref();
        let words = core::slice::from_raw_parts(words.as_ptr(), FILE_SIZE / size_of::<Word>());
        Some((Journal::open(words)?, commons))
    }
}

#[inline]
pub fn process() -> &'static Process {
    PROCESS.get().unwrap_or_else(|| give_up("an event came before the client's start"))
}

/// Ends the process. The reason goes to the journal, or to standard error if there is none.
#[cold]
pub fn give_up(reason: &str) -> ! {
    match PROCESS.get() {
        Some(process) => drop(process.journal.append::<Failure>(reason.as_bytes())),
        None => {
            let line = ["cfx: ", reason, "\n"].concat();
            // SAFETY: `line` is readable for its length.
            unsafe { dr::dr_write_file(2, line.as_ptr().cast(), line.len()) };
        }
    }
    loop {
        // SAFETY: DynamoRIO may be asked to abort at any time.
        unsafe { dr::dr_abort() };
    }
}

impl Process {
    pub fn append<R: Record>(&self, tail: &[u8]) -> Entry<'static, R> {
        self.journal.append(tail).unwrap_or_else(|| give_up("the journal is full"))
    }

    #[inline]
    pub fn may_hold_secrets(&self) -> bool {
        self.may_hold_secrets.load(Relaxed)
    }

    /// For compiled code to read.
    pub fn may_hold_secrets_flag(&self) -> *const bool {
        self.may_hold_secrets.as_ptr()
    }

    /// Another process may put secrets into this one's memory.
    pub fn expect_secrets(&self) {
        self.may_hold_secrets.store(true, Relaxed);
    }

    /// Secrets have come from a source.
    pub fn count_entered(&self, bytes: u64) {
        self.journal.header.secret_bytes.add(bytes);
    }

    pub fn count_drawn(&self, bytes: u64) {
        self.count_entered(bytes);
        self.journal.header.random_bytes.add(bytes);
    }

    pub fn meet_secret(&self) {
        self.expect_secrets();
        self.record.held_secrets.set(1);
    }
}
