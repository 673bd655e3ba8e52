//! Boots the patched and the unpatched kernel under QEMU, and watches their memory from outside.
//!
//! [`machine`] runs a guest. [`ram`] and [`stepper`] record what it stores in a [`trace::Trace`],
//! from which [`observer`] tries to read a secret by block equality, and which [`audit`] checks
//! with knowledge of the plaintext.

pub mod audit;
pub mod gdb;
pub mod initramfs;
pub mod kernel;
pub mod machine;
pub mod observer;
pub mod ram;
pub mod registers;
pub mod secret;
pub mod stepper;
pub mod symbols;
mod tool;
pub mod trace;

pub use tool::{output_of, package_path};
