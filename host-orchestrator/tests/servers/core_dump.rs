//! Looks for a key in what `gcore` saves of a process.

use std::collections::HashMap;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{fs, io};

use goblin::elf::Elf;
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use openssl::base64;

use crate::harness::Sandbox;

/// A fragment is this many bytes of a form. In the sparsest, hexadecimal, that is 48 bits.
const TEXT_FRAGMENT: usize = 12;
const BINARY_FRAGMENT: usize = 8;
/// Above it a hardened process has its masks and its runtime.
const HARDENED_PROGRAM_END: u64 = 1 << 40;
const LARGEST_CORE: u64 = 256 << 20;

pub fn take(sandbox: &Sandbox, pid: u32) -> Vec<u8> {
    sandbox.run(0, &format!("gcore -o core {pid}"));
    let path = sandbox.path(&format!("core.{pid}"));
    assert!(path.metadata().unwrap().len() < LARGEST_CORE, "the core holds a reservation");
    let core = fs::read(&path).unwrap();
    fs::remove_file(path).unwrap();
    assert_holds_the_programs_memory(&core, pid);
    core
}

/// A core that left out the heap would hold no key either.
fn assert_holds_the_programs_memory(core: &[u8], pid: u32) {
    let segments = Elf::parse(core).unwrap().program_headers;
    for line in fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().lines() {
        let [range, "rw-p", _, _, "0", ..] = line.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        let bounds = range.split('-').map(|it| u64::from_str_radix(it, 16).unwrap());
        let [start, end] = bounds.collect::<Vec<_>>()[..] else { panic!("{line}") };
        let is_saved =
            segments.iter().any(|it| it.p_vaddr <= start && end <= it.p_vaddr + it.p_filesz);
        assert!(is_saved || start >= HARDENED_PROGRAM_END, "the core lacks {line}");
    }
}

/// Names each form of `secret` of which `memory` holds a fragment. A secret's DER holds it as it is,
/// and the lines of its PEM file are one of the three ways that it falls into base64.
pub fn traces(memory: &[u8], secret: &[u8]) -> Vec<&'static str> {
    let reversed: Vec<_> = secret.iter().rev().copied().collect();
    let swapped = |size| reversed.chunks(size).flat_map(|it| it.iter().rev().copied()).collect();
    let encoded = |skip: usize| base64::encode_block(&secret[skip..]).into_bytes();
    let hex: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();
    let forms: [(_, Vec<u8>, _); 9] = [
        ("raw or DER", secret.into(), BINARY_FRAGMENT),
        ("little-endian limbs", reversed.clone(), BINARY_FRAGMENT),
        ("big-endian 32-bit limbs", swapped(4), BINARY_FRAGMENT),
        ("big-endian 64-bit limbs", swapped(8), BINARY_FRAGMENT),
        ("PEM", encoded(0), TEXT_FRAGMENT),
        ("PEM", encoded(1), TEXT_FRAGMENT),
        ("PEM", encoded(2), TEXT_FRAGMENT),
        ("hexadecimal", hex.to_uppercase().into(), TEXT_FRAGMENT),
        ("hexadecimal", hex.into(), TEXT_FRAGMENT),
    ];
    let mut by_first_bytes = vec![Vec::new(); 1 << 16];
    let first_bytes = |bytes: &[u8]| usize::from(u16::from_le_bytes([bytes[0], bytes[1]]));
    for (name, form, length) in &forms {
        form.windows(*length).for_each(|it| by_first_bytes[first_bytes(it)].push((*name, it)));
    }
    let mut found = Vec::new();
    for rest in (0..memory.len().saturating_sub(1)).map(|start| &memory[start..]) {
        let candidates = by_first_bytes[first_bytes(rest)].iter();
        found.extend(candidates.filter(|it| rest.starts_with(it.1)).map(|it| it.0));
    }
    found.sort_unstable();
    found.dedup();
    found
}

/// ssh-agent keeps each key encrypted, with AES-256-CTR under the SHA-512 of 16 KiB of random bytes
/// that lie beside it. This tries every such stretch on every block, and returns the Ed25519 keys.
pub fn unshielded_ssh_keys(core: &[u8]) -> Vec<Vec<u8>> {
    const PREKEY: usize = 16 << 10;
    const KEY: usize = 160;
    const BEGINNING: &[u8] = b"\0\0\0\x0bssh-ed25519";
    let xor = |one: &[u8], other: &[u8]| Vec::from_iter(one.iter().zip(other).map(|(a, b)| a ^ b));
    let segments = Elf::parse(core).unwrap().program_headers;
    let writable = segments.iter().filter(|it| it.is_write()).map(|it| &core[it.file_range()]);
    let memory = writable.collect::<Vec<_>>().concat();
    // Both come from malloc.
    let starts = || (0..memory.len().saturating_sub(KEY)).step_by(16);
    let mut streams = HashMap::new();
    let mut random_since = 0;
    for end in starts() {
        if memory[end..end + 16].chunks(8).any(|word| word == [0; 8]) {
            random_since = end + 16;
        }
        if let Some(start) = (end + 16).checked_sub(PREKEY).filter(|start| *start >= random_since) {
            let digest = openssl::sha::sha512(&memory[start..][..PREKEY]);
            let (cipher, key, counter) =
                (openssl::symm::Cipher::aes_256_ctr(), &digest[..32], &digest[32..48]);
            let stream = openssl::symm::encrypt(cipher, key, Some(counter), &[0; KEY]).unwrap();
            streams.insert(xor(&stream, BEGINNING), stream);
        }
    }
    let blocks = starts().map(|start| &memory[start..][..KEY]);
    blocks.filter_map(|it| Some(xor(it, streams.get(&it[..BEGINNING.len()])?))).collect()
}

/// Lets an ordinary user's `gcore` attach to the test's own server: ssh-agent's request not to be
/// dumpable succeeds and does nothing.
pub fn allow_debugging(command: &mut Command) {
    let step = |code: u32, k: u32, jf: u8| sock_filter { code: code as u16, jt: 0, jf, k };
    let (load, skip_unless) = (BPF_LD | BPF_W | BPF_ABS, BPF_JMP | BPF_JEQ | BPF_K);
    let (call_number, first_argument) = (0, 16);
    let mut filter = [
        step(load, call_number, 0),
        step(skip_unless, libc::SYS_prctl as u32, 3),
        step(load, first_argument, 0),
        step(skip_unless, libc::PR_SET_DUMPABLE as u32, 1),
        step(BPF_RET, libc::SECCOMP_RET_ERRNO, 0),
        step(BPF_RET, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let prepare = move || {
        let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
        // This fails on a kernel without Yama, which needs no such leave.
        let _ = rustix::process::set_ptracer(rustix::process::PTracer::Any);
        let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: `program` and its filter outlive the calls.
        match unsafe {
            libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1_u64, 0_u64, 0_u64, 0_u64)
                | libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program)
        } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    };
    // SAFETY: `prepare` makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) };
}

#[test]
fn a_fragment_of_any_form_is_found() {
    let secret = crate::site::random_bytes(1, 32);
    let noise = crate::site::random_bytes(2, 4096);
    let within =
        |fragment: &[u8]| traces(&[&noise[..77], fragment, &noise[77..]].concat(), &secret);
    assert_eq!(within(&[]), [""; 0]);
    assert_eq!(within(&secret[5..13]), ["raw or DER"]);
    let reversed: Vec<_> = secret[3..11].iter().rev().copied().collect();
    assert_eq!(within(&reversed), ["little-endian limbs"]);
    for header in 0..3 {
        let pem = base64::encode_block(&[&noise[..header], &secret].concat());
        assert_eq!(within(&pem.as_bytes()[9..21]), ["PEM"]);
    }
}
