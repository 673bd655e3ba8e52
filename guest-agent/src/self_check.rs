//! Checks of the kernel on the processor at hand, for `cfxctl doctor --launch`.
//!
//! No emulator raises #VC, so here some of the patched paths may run for the first time.

use std::arch::asm;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};
use std::{fs, io, ptr, thread};

use cfx_formats::doctor::SelfCheck;
use cfx_formats::kernel::RegisterProtection;

const THREADS: u64 = 3;
const ROUNDS: u64 = 200;
const SIGNALS_WANTED: u32 = 200;
const PATIENCE: Duration = Duration::from_secs(60);

static SIGNALS: AtomicU32 = AtomicU32::new(0);

/// Each result is on the console before the next check starts, which may end the guest.
pub fn run() {
    let checks: [fn() -> io::Result<String>; SelfCheck::NAMES.len()] = [protection, aes, registers];
    for (name, check) in SelfCheck::NAMES.into_iter().zip(checks) {
        let outcome = check();
        let (passed, found) = (outcome.is_ok(), outcome.unwrap_or_else(|error| error.to_string()));
        println!("{}", SelfCheck { name: name.into(), passed, found }.line());
    }
}

fn demand(holds: bool, found: String) -> io::Result<String> {
    if holds { Ok(found) } else { Err(io::Error::other(found)) }
}

fn protection() -> io::Result<String> {
    let protection = RegisterProtection::of_this_kernel()?;
    demand(protection == RegisterProtection::Active, protection.describe().into())
}

/// The channel to the secure processor must not go through tables.
fn aes() -> io::Result<String> {
    let listing = fs::read_to_string("/proc/crypto")?;
    let field = |entry: &str, key: &str| {
        let mut fields = entry.lines().filter_map(|line| line.split_once(':'));
        fields.find(|(name, _)| name.trim() == key).map(|(_, value)| value.trim().to_owned())
    };
    let drivers = |name: &str| {
        let entries = listing.split("\n\n").filter(|it| field(it, "name").as_deref() == Some(name));
        Vec::from_iter(entries.filter_map(|it| field(it, "driver")))
    };
    match (drivers("aes").join(", "), drivers("gcm(aes)").join(", ")) {
        (_, gcm) if gcm.is_empty() => {
            Err(io::Error::other("no gcm(aes); does the host hide AES-NI?"))
        }
        (cipher, gcm) => demand(cipher == "aes-aesni", format!("{cipher}; {gcm}")),
    }
}

/// Threads hold patterns while the kernel saves and restores them in every way that it can be made to.
fn registers() -> io::Result<String> {
    let (vectors, hold): (_, unsafe fn(&mut Held)) = match () {
        () if is_x86_feature_detected!("avx512bw") => ("ZMM and opmask", hold_zmm),
        () if is_x86_feature_detected!("avx") => ("YMM", hold_ymm),
        () => return Err(io::Error::other("the processor has no AVX")),
    };
    let start = Instant::now();
    let keeps_all = move |seed: u64| {
        let mut is_intact = true;
        while is_intact
            && SIGNALS.load(Ordering::Relaxed) < SIGNALS_WANTED
            && start.elapsed() < PATIENCE
        {
            let word = |index| (seed << 16 | index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            let mut held: Held = std::array::from_fn(word);
            // SAFETY: the processor has the registers that `hold` names.
            unsafe { hold(&mut held) };
            is_intact = held == std::array::from_fn(word);
        }
        is_intact
    };
    set_timer(Duration::from_millis(2))?;
    let threads = (1..=THREADS).map(|seed| thread::Builder::new().spawn(move || keeps_all(seed)));
    let threads = threads.collect::<io::Result<Vec<_>>>();
    let intact =
        threads.map(|all| all.into_iter().filter_map(|it| it.join().ok()).filter(|it| *it).count());
    set_timer(Duration::ZERO)?;
    let (intact, signals) = (intact? as u64, SIGNALS.load(Ordering::Relaxed));
    let found = format!(
        "{intact} of {THREADS} threads kept their general and {vectors} registers through CPUID, \
         context switches and {signals} signals"
    );
    demand(intact == THREADS && signals >= SIGNALS_WANTED, found)
}

/// The signal goes to whichever thread is running.
fn set_timer(interval: Duration) -> io::Result<()> {
    extern "C" fn count(_: i32) {
        SIGNALS.fetch_add(1, Ordering::Relaxed);
    }
    let period = libc::timeval { tv_sec: 0, tv_usec: interval.subsec_micros().into() };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the handler touches only an atomic, and `timer` outlives the call.
    let status = unsafe {
        libc::signal(libc::SIGPROF, count as *const () as libc::sighandler_t);
        libc::syscall(libc::SYS_setitimer, libc::ITIMER_PROF, &timer, ptr::null_mut::<()>())
    };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// 32 vectors of 64 bytes, 8 opmasks, and R8 to R15.
type Held = [u64; 32 * 8 + 16];

/// Loads registers from `held`, enters the kernel again and again, and stores them back. In an encrypted
/// guest each CPUID is a #VC.
macro_rules! holder {
    ($name:ident, $vector:literal, $move:literal, $numbers:literal, $load_masks:literal, $store_masks:literal) => {
        unsafe fn $name(held: &mut Held) {
            // SAFETY: every access lies in `held`. RBX is put back, and all else that changes is declared.
            unsafe {
                asm!(
                    "push rbx",
                    concat!(".irp n,", $numbers),
                    concat!($move, " ", $vector, r"\n, [rdi + 64 * \n]"),
                    ".endr",
                    ".irp n,0,1,2,3,4,5,6,7", $load_masks, ".endr",
                    ".irp n,8,9,10,12,13,14,15", r"mov r\n, [rdi + 2048 + 8 * \n]", ".endr",
                    "2:",
                    "xor eax, eax",
                    "cpuid",
                    "mov eax, {sched_yield}",
                    "syscall",
                    "dec rsi",
                    "jnz 2b",
                    concat!(".irp n,", $numbers),
                    concat!($move, r" [rdi + 64 * \n], ", $vector, r"\n"),
                    ".endr",
                    ".irp n,0,1,2,3,4,5,6,7", $store_masks, ".endr",
                    ".irp n,8,9,10,12,13,14,15", r"mov [rdi + 2048 + 8 * \n], r\n", ".endr",
                    "vzeroupper",
                    "pop rbx",
                    sched_yield = const libc::SYS_sched_yield,
                    in("rdi") held.as_mut_ptr(),
                    inout("rsi") ROUNDS => _,
                    out("r12") _, out("r13") _, out("r14") _, out("r15") _,
                    clobber_abi("C"),
                );
            }
        }
    };
}

holder!(hold_ymm, "ymm", "vmovdqu", "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15", "", "");
holder!(
    hold_zmm,
    "zmm",
    "vmovdqu64",
    "0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31",
    r"kmovq k\n, [rdi + 2048 + 8 * \n]",
    r"kmovq [rdi + 2048 + 8 * \n], k\n"
);

#[cfg(test)]
mod tests {
    #[test]
    fn this_machines_kernel_keeps_the_registers() {
        let found = super::registers().unwrap();
        assert!(found.starts_with("3 of 3 threads"), "{found}");
    }
}
