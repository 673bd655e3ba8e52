//! Files that cannot be hardened are refused by name.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use cfx_formats::profile::{ModuleProfile, Site, sha256_hex};
use cfx_formats::settings::Masking;
use cfx_rewriter::{Error, inspect, original_address, rewrite};

fn program() -> Vec<u8> {
    std::fs::read("/usr/bin/true").unwrap()
}

fn patched(offset: usize, bytes: &[u8]) -> Vec<u8> {
    let mut file = program();
    file[offset..][..bytes.len()].copy_from_slice(bytes);
    file
}

#[test]
fn foreign_files_are_named() {
    let refusal = |file: &[u8]| inspect(file).unwrap_err().to_string();
    assert!(refusal(b"#!/bin/sh\n").contains("script"));
    assert!(refusal(b"").contains("not an ELF"));
    assert!(refusal(&patched(4, &[1])).contains("32-bit"));
    assert!(refusal(&patched(18, &[183, 0])).contains("AArch64"));
    assert!(refusal(&patched(16, &[1, 0])).contains("neither a program nor"));
}

#[test]
fn a_file_cut_anywhere_is_truncated() {
    let file = program();
    for length in (4..file.len()).step_by(61) {
        assert!(
            matches!(inspect(&file[..length]), Err(Error::Truncated { .. })),
            "at {length} bytes"
        );
    }
}

#[test]
fn a_hardened_file_is_not_hardened_again() {
    let hardened = rewrite(&program(), None, &Masking::default()).unwrap();
    assert!(matches!(inspect(&hardened.elf), Err(Error::AlreadyHardened)));
}

#[test]
fn a_profile_binds_to_its_bytes() {
    let profile = ModuleProfile { sha256: sha256_hex(b"another file"), ..ModuleProfile::default() };
    let refusal = rewrite(&program(), Some(&profile), &Masking::default()).err();
    assert!(matches!(refusal, Some(Error::ProfileMismatch { .. })));
}

#[test]
fn a_profiled_secret_store_is_counted_and_maps_back() {
    let file = program();
    // `_start` pushes RAX to align the stack, 13 bytes in.
    let entry = u64::from_le_bytes(file[24..32].try_into().unwrap());
    let push = entry + 13;
    assert_eq!(file[push as usize], 0x50);
    let site = Site { executions: 1, secret_stores: 1, ..Site::default() };
    let profile = ModuleProfile {
        sha256: sha256_hex(&file),
        sites: [(push, site)].into(),
        ..ModuleProfile::default()
    };
    let hardened = rewrite(&file, Some(&profile), &Masking::default()).unwrap();
    assert_eq!(hardened.statistics.secret_stores.len(), 1);
    let mut origins =
        (0..hardened.elf.len() as u64).map(|address| original_address(&hardened.elf, address));
    assert!(origins.any(|origin| origin == Some(push)));
}
