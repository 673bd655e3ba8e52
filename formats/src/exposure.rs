//! What a report needs beyond the profile: who called each leaking instruction, and how much it can show.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub const LINE_BYTES: u64 = 64;
pub const PAGE_BYTES: u64 = 4096;

/// The instructions of one analysis that showed something of a secret, or guarded against it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exposures {
    /// Sorted by module and address.
    pub sites: Vec<Exposure>,
    /// The calls of all stacks. A caller comes before its callees.
    pub frames: Vec<Frame>,
    /// How many bytes came from sources of secrets, each as often as it was read. No more can leak.
    pub secret_bytes: u64,
}

impl Exposures {
    /// The return addresses of a stack, innermost first.
    pub fn return_addresses(&self, stack: &Stack) -> impl Iterator<Item = (&Path, u64)> {
        let frame = |position: Option<usize>| self.frames.get(position?);
        std::iter::successors(frame(stack.innermost), move |callee| frame(callee.caller))
            .take(self.frames.len())
            .map(|frame| (frame.module.as_path(), frame.return_address))
    }
}

/// A call that had not returned. The `call` itself covers `return_address - 1`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Frame {
    pub module: PathBuf,
    pub return_address: u64,
    /// A position in [`Exposures::frames`].
    pub caller: Option<usize>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Exposure {
    /// The file that ran, as the program sees it.
    pub module: PathBuf,
    /// The instruction's virtual address in that file.
    pub address: u64,
    /// Most frequent first. Every counted execution is in exactly one.
    pub stacks: Vec<Stack>,
    /// Present if a secret decided the branch.
    pub targets: Option<Targets>,
    /// Present if a secret decided the address.
    pub footprint: Option<Footprint>,
    /// For a string instruction with slow operands, its greatest count. Otherwise 0.
    pub most_repetitions: u64,
    /// In a hardened run, how often a guard tested a secret and was not taken. These are in no stack.
    pub untaken_guards: u64,
}

impl Exposure {
    pub fn counts(&self) -> Counts {
        self.stacks.iter().fold(Counts::default(), |sum, stack| sum.plus(stack.counts))
    }
}

/// The executions of an instruction under the same calls. A stack can lack calls: recursion is folded, and
/// a jump to a function leaves none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stack {
    /// A position in [`Exposures::frames`]. `None` where no call is known, as for the executions beyond
    /// the limit on an instruction's stacks.
    pub innermost: Option<usize>,
    pub counts: Counts,
}

/// Executions, by what they showed. One can be in several counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    pub branches: u64,
    pub accesses: u64,
    pub slow_operands: u64,
    /// As in [`crate::repeats::RepeatSite`], which says whether chance explains them.
    pub repeating_stores: u64,
}

impl Counts {
    pub fn plus(self, other: Self) -> Self {
        Self {
            branches: self.branches.saturating_add(other.branches),
            accesses: self.accesses.saturating_add(other.accesses),
            slow_operands: self.slow_operands.saturating_add(other.slow_operands),
            repeating_stores: self.repeating_stores.saturating_add(other.repeating_stores),
        }
    }

    pub fn total(self) -> u64 {
        let others = [self.accesses, self.slow_operands, self.repeating_stores];
        others.into_iter().fold(self.branches, u64::saturating_add)
    }
}

/// Where a branch can go: both ways of a conditional one, or the targets that an indirect one was seen to
/// take. Paths that start on one line or page may still part later.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Targets {
    pub is_indirect: bool,
    pub addresses: u64,
    pub lines: u64,
    pub pages: u64,
}

/// The memory that an instruction reached through secret addresses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Footprint {
    /// What it was seen to touch, in the process where that was widest. Another secret may lead outside,
    /// all the more after few executions.
    pub span: Span,
    /// The most bytes from the first that an execution can touch to the last, whatever the secret bytes of
    /// its registers hold: 1,024 for a secret byte that picks a 32-bit word. It saturates.
    pub reach: u64,
    /// How many addresses the secret picks in one execution: 1, or more for a gather or a `movs`.
    pub choices: u64,
}

/// The bytes from `first` to `last`. Spans of one process can be compared, to count a table once that
/// several instructions read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Span {
    /// Stands for a program image, with the processes forked from it, within one [`Exposures`].
    pub process: u64,
    pub first: u64,
    pub last: u64,
}

impl Span {
    pub fn lines(self) -> u64 {
        self.units(LINE_BYTES)
    }

    pub fn pages(self) -> u64 {
        self.units(PAGE_BYTES)
    }

    fn units(self, size: u64) -> u64 {
        (self.last / size).saturating_sub(self.first / size) + 1
    }
}
