//! What a rule needs from the process that it is applied to.

use crate::sightings::Sighting;

/// One write of at most 64 bytes.
#[derive(Clone, Copy, Debug)]
pub struct Store {
    pub address: u64,
    pub len: u32,
    /// Has no bits beyond `len`.
    pub taint: u64,
}

pub trait Memory {
    /// The taint of at most 64 bytes. `secret_address` makes them secret, as in a table look-up.
    fn load(&mut self, address: u64, len: u32, secret_address: bool) -> u64;

    fn store(&mut self, store: Store);

    /// The bytes themselves. Returns false if they are not readable.
    fn read(&self, address: u64, bytes: &mut [u8]) -> bool;
}

/// The state just before the instruction executes.
pub trait Machine: Memory {
    fn instruction_address(&self) -> u64;

    /// Asked only for the registers in [`crate::Rule::needed_registers`].
    fn general(&self, number: usize) -> u64;

    fn fs_base(&self) -> u64;

    fn gs_base(&self) -> u64;

    /// Asked only if [`crate::Rule::is_urgent`].
    fn vector(&self, number: usize) -> [u8; 32];

    /// Asked only if [`crate::Rule::is_urgent`].
    fn direction_flag(&self) -> bool;

    /// RFLAGS, of which only the six arithmetic flags count. Asked only for a conditional branch.
    fn flags(&self) -> u64;

    /// Whether a value is the address of writable memory, or of its end.
    fn is_writable(&self, address: u64) -> bool;

    /// A secret steers the instruction. An execution has at most one [`Sighting::Access`], and one other.
    fn sight(&mut self, sighting: Sighting);

    /// `rdrand` or `rdseed` runs: is its result a secret?
    fn draw_randomness(&mut self) -> bool;

    /// A `cfx_classify` or `cfx_declassify` marker runs.
    fn classify(&mut self, address: u64, len: u64, secret: bool);
}
