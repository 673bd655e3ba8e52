//! What is known of the tags at one point in the code.

use cfx_x86::registers::RegisterSet;

use super::rules::{Flow, Kind};
use super::slots::{Slot, Slots};
use crate::Expect;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Secrecy {
    Public,
    /// Taken to be secret in every byte.
    Secret,
    /// The thread's tags tell.
    Unknown,
}

/// A slot that is neither public nor secret has its tags in the thread's block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Knowledge {
    pub public: Slots,
    pub secret: Slots,
    /// The known slots whose tags in the thread's block are out of date.
    pub unstored: Slots,
    /// Every register counts as secret for good, and the thread's tags are neither read nor written.
    pub is_all_secret: bool,
}

impl Knowledge {
    /// What holds wherever unknown code comes from or goes to.
    pub fn nothing(is_all_secret: bool) -> Self {
        let secret = if is_all_secret { Slots::REGISTERS | Slot::OPERAND } else { Slots::NONE };
        Self { secret, is_all_secret, ..Self::default() }
    }

    pub fn forgotten(self) -> Self {
        Self::nothing(self.is_all_secret)
    }

    /// Of what is computed from all these.
    pub fn secrecy(&self, slots: Slots) -> Secrecy {
        if self.secret.overlaps(slots) {
            Secrecy::Secret
        } else if (slots - self.public).is_empty() {
            Secrecy::Public
        } else {
            Secrecy::Unknown
        }
    }

    pub fn unknown(&self, slots: Slots) -> Slots {
        slots - self.public - self.secret
    }

    pub fn is_public(&self, registers: RegisterSet) -> bool {
        self.secrecy(registers.into()) == Secrecy::Public
    }

    pub fn has_no_high_halves(&self) -> bool {
        self.public.has(Slot::HIGH_HALVES)
    }

    pub fn has_aligned_stack(&self) -> bool {
        self.public.has(Slot::STACK)
    }

    fn changeable(&self, slots: Slots) -> Slots {
        if self.is_all_secret { slots - Slots::REGISTERS - Slot::OPERAND } else { slots }
    }

    /// Notes new contents. If their secrecy is unknown, their tags have been stored.
    pub fn set(&mut self, slots: Slots, secrecy: Secrecy) {
        let slots = self.changeable(slots);
        let [public, secret] = [self.public, self.secret];
        (self.public, self.secret) = (public - slots, secret - slots);
        match secrecy {
            Secrecy::Public => self.public |= slots,
            Secrecy::Secret => self.secret |= slots,
            Secrecy::Unknown => {}
        }
        let changed = (self.public - public) | (self.secret - secret);
        self.unstored = ((self.unstored | changed) & (self.public | self.secret)) - Slot::STACK;
    }

    /// Notes that tests have found the thread's tags of these unknown slots to be zero.
    pub fn find_public(&mut self, slots: Slots) {
        self.public |= self.unknown(slots);
    }

    /// What holds on both of two paths, for the slots that matter.
    pub fn meet(self, other: Self, live: Slots) -> Self {
        let live = live | (Slots::ALL - self.changeable(Slots::ALL));
        let (public, secret) =
            (self.public & other.public & live, self.secret & other.secret & live);
        let unstored = (self.unstored | other.unstored) & (public | secret);
        Self { public, secret, unstored, ..self }
    }

    /// What [`super::conform`] would have to test, and to store, for `wanted` to hold.
    pub fn lacking(&self, wanted: Self, live: Slots) -> (Slots, Slots) {
        let upward = (wanted.secret & live) - self.secret;
        ((wanted.public & live) - self.public, ((self.unstored | upward) & live) - wanted.unstored)
    }

    /// What a load comes to that is compiled for `wanted`. Nothing is tested that cannot change the result.
    pub fn expectation(&self, flow: &Flow, wanted: Expect) -> Expect {
        let is_secret_anyway = self.secrecy(flow.inputs() - Slot::OPERAND) == Secrecy::Secret;
        let has_secret_address = self.secrecy(flow.address) == Secrecy::Secret;
        match wanted {
            Expect::Unmasked if flow.address.is_empty() || !has_secret_address => wanted,
            _ if flow.kind == Kind::Secret => Expect::Secret,
            _ if self.is_all_secret || has_secret_address && !flow.may_load_pointer => {
                Expect::Secret
            }
            Expect::Anything if is_secret_anyway => Expect::Secret,
            Expect::Secret => wanted,
            _ if has_secret_address => Expect::Anything,
            _ => wanted,
        }
    }

    /// Notes the tags of the operand that an instruction loads.
    pub fn load(&mut self, flow: &Flow, expect: Expect) {
        let secrecy = match expect {
            Expect::Anything => Secrecy::Unknown,
            Expect::Secret => Secrecy::Secret,
            Expect::NoMask | Expect::NoTag | Expect::Unmasked => {
                self.find_public(flow.address);
                Secrecy::Public
            }
        };
        self.set(Slot::OPERAND.into(), secrecy);
    }

    /// Of an instruction's results, once [`Self::load`] has been done.
    pub fn result(&self, flow: &Flow) -> Secrecy {
        if flow.kind == Kind::Secret { Secrecy::Secret } else { self.secrecy(flow.inputs()) }
    }

    /// Notes an instruction's results, once [`Self::load`] has been done.
    pub fn compute(&mut self, flow: &Flow) {
        let result = self.result(flow);
        self.set(flow.cleared, Secrecy::Public);
        for output in &flow.outputs {
            let slot = output.lanes.slot.into();
            if output.lanes.bits == 0 && (result == Secrecy::Public || self.secret.overlaps(slot)) {
                continue;
            }
            let keeps_others = !output.lanes.is_whole() && self.secrecy(slot) != Secrecy::Public;
            let is_mixed = result == Secrecy::Public && keeps_others;
            self.set(slot, if is_mixed { Secrecy::Unknown } else { result });
        }
        self.set(flow.spoiled, Secrecy::Secret);
        if flow.may_misalign_stack {
            self.set(Slot::STACK.into(), Secrecy::Unknown);
        }
    }

    /// Follows one instruction, as its translation does.
    pub fn step(&mut self, flow: &Flow, wanted: Expect) {
        self.set(flow.spoiled, Secrecy::Secret);
        if flow.loads {
            self.load(flow, self.expectation(flow, wanted));
        }
        self.compute(flow);
    }
}
