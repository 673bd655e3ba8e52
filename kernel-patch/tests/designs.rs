//! The observer and the audit condemn each flawed way of saving a register, and pass the sound one.
//!
//! The unpatched kernel shows that they see the plainest leak. These models show that they also
//! see the subtler ones which a mistake in the series would leave.

use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};

use cfx_kernel_patch::audit::audit;
use cfx_kernel_patch::observer::observe;
use cfx_kernel_patch::secret;
use cfx_kernel_patch::trace::{Sighting, Site, Trace};

const POISON: u64 = 0xdead_beef_dead_beef;

#[derive(Clone, Copy)]
enum Store {
    Nonce,
    Register,
    Constant(u64),
    MaskedRegister,
}
use Store::{Constant, MaskedRegister, Nonce, Register};

fn random(seed: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    seed.hash(&mut hasher);
    hasher.finish()
}

/// Whether the observer and the audit find fault with a save into one of so many zeroed blocks.
fn faults(positions: u64, stores: &[Store]) -> (bool, bool) {
    let (mut trace, mut memory) = (Trace::default(), HashMap::new());
    for (round, bit) in secret::balanced_bits(32).into_iter().enumerate() {
        trace.begin(bit);
        let address = random(("position", round)) % positions * 16;
        let (nonce, register) = (random(round), if bit { secret::general(0, bit) } else { 0 });
        for (rip, store) in (0..).zip(stores) {
            let block: &mut [u64; 2] = memory.entry(address).or_default();
            let before = *block;
            match *store {
                Nonce => block[0] = nonce,
                Register => block[1] = register,
                Constant(value) => block[1] = value,
                MaskedRegister => block[1] = register ^ nonce,
            }
            let content = u128::from(block[1]) << 64 | u128::from(block[0]);
            let site = Some(Site { rip, nth: 0 });
            trace.record(Sighting { address, content, changed: *block != before, site });
        }
    }
    (!observe(&trace).leaks.is_empty(), !audit(&trace).repeats.is_empty())
}

#[test]
fn poison_then_nonce_then_register_is_sound() {
    for positions in [1, 64] {
        assert_eq!(
            faults(positions, &[Constant(POISON), Nonce, Register, Constant(POISON)]),
            (false, false)
        );
    }
}

#[test]
fn moving_the_frame_is_not_enough() {
    assert_eq!(faults(1 << 20, &[Register]), (true, true));
}

#[test]
fn masking_after_the_store_is_too_late() {
    assert_eq!(faults(64, &[Register, MaskedRegister]), (true, true));
}

#[test]
fn zero_is_no_poison() {
    assert_eq!(faults(64, &[Constant(0), Nonce, Register]), (true, true));
}

#[test]
fn a_nonce_without_poison_leaves_silent_stores() {
    assert!(faults(1, &[Nonce, Register]).1);
    assert!(faults(64, &[Nonce, Register]).1);
}
