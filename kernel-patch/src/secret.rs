//! The values that stand for a one-bit secret in registers. `guest/secret.h` is the other half.

/// A general register holds this, plus its number, plus 256 if the bit is set.
const GENERAL: u64 = 0x5ec2_e7b1_7a9d_0000;
/// What a vector register's lanes are derived from if the bit is set. Zero stands for a clear bit.
pub const VECTOR: u64 = 0x71c3_94d8_2b6f_a5e1;
/// The XOR of a tagged vector block's halves. It survives a mask that both halves share.
const TAG: u64 = 0x3d84_f1a6_c95b_7e27;
/// Eight registers of two blocks each are tagged. The others can be wholly zero.
pub const TAGGED_BLOCKS: usize = 16;

const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;

pub fn general(register: usize, bit: bool) -> u64 {
    GENERAL | u64::from(bit) << 8 | register as u64
}

/// The numbers of the general registers whose secrets a block holds.
pub fn registers_in(block: u128) -> impl Iterator<Item = usize> {
    let halves = [block as u64, (block >> 64) as u64];
    halves.into_iter().filter(|half| half & !0x10f == GENERAL).map(|half| half as usize & 15)
}

pub fn is_vector(block: u128) -> bool {
    block as u64 ^ (block >> 64) as u64 == TAG
}

/// The bit that a guest derives for a round.
pub fn bit(round: u64) -> bool {
    scatter(round) >> 63 != 0
}

/// Equally many set and clear bits, in an order that nothing in a guest follows.
pub fn balanced_bits(rounds: usize) -> Vec<bool> {
    let mut order: Vec<_> = (1..=rounds as u64).collect();
    order.sort_by_key(|&round| scatter(round));
    order.into_iter().map(|round| round > rounds as u64 / 2).collect()
}

fn scatter(round: u64) -> u64 {
    let product = round.wrapping_mul(SCATTER);
    (product ^ product >> 32).wrapping_mul(SCATTER)
}

/// The constants, as options for the compiler of the guest programs.
pub(crate) fn definitions() -> [String; 4] {
    [("GENERAL", GENERAL), ("VECTOR", VECTOR), ("TAG", TAG), ("SCATTER", SCATTER)]
        .map(|(name, value)| format!("-DSECRET_{name}={value:#x}"))
}
