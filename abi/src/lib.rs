//! What translated code, the runtime and the verifier agree on.
//!
//! The runtime and the DynamoRIO client link no C library, so this crate does without `std`.

#![no_std]

pub mod cpuid;
pub mod drift;
pub mod layout;
pub mod linear;
pub mod manifest;
pub mod marker;
pub mod module;
pub mod syscalls;
pub mod tags;
pub mod thread;
pub mod tick;
pub mod xsave;
