//! Finds public evidence from real processors, which is not part of the repository.

use std::env;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

/// A time at which the certificates are valid, the VLEK's apart.
pub const VALID_AT: &str = "2026-06-01T00:00:00Z";

/// Nothing, after saying so, where the folder is absent.
pub fn folder() -> Option<PathBuf> {
    if let Some(named) = env::var_os("CFX_ATTESTATION_EVIDENCE") {
        return Some(Path::new(&named).canonicalize().expect("$CFX_ATTESTATION_EVIDENCE exists"));
    }
    let beside = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/attestation");
    let found = beside.canonicalize().ok();
    if found.is_none() {
        // The test harness would hide what `eprintln!` writes.
        let (test, hint) = (std::thread::current(), "set CFX_ATTESTATION_EVIDENCE");
        let test = test.name().unwrap_or_default();
        writeln!(io::stderr(), "{test}: skipping the real evidence, which is absent; {hint}")
            .unwrap();
    }
    found
}
