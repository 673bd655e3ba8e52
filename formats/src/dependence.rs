//! How one instruction let a secret steer what the host can see: a branch, an address or a latency.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// By the address of the instruction.
pub type Dependences = BTreeMap<u64, Dependence>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dependence {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub branch: Option<SecretBranch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub access: Option<SecretAccess>,
    /// Executions whose time depended on a secret operand, as a division's does.
    pub slow_operands: u64,
}

/// The executions of a branch that a secret decided.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretBranch {
    pub executions: u64,
    pub taken: u64,
    /// The most executions in a row that were taken; of an indirect branch, to the same target. Once a secret
    /// has decided the branch, public executions count too, in streaks that a secret has a say in.
    pub longest_taken: u64,
    pub longest_not_taken: u64,
}

/// The executions of a load or store whose address depended on a secret.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SecretAccess {
    pub executions: u64,
    /// Which registers of the address were secret: bit `n` for the processor's general register `n`.
    pub secret_registers: u16,
    pub extent: Extent,
}

/// Where secret addresses fell. All bounds are inclusive, and those of addresses are of first bytes.
/// An access to masks has the extent of their data.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Extent {
    /// The values of the one secret register, which was an index or an offset and not a pointer.
    Index { least: i64, most: i64 },
    /// Virtual addresses in the instruction's own ELF file.
    Module { least: i64, most: i64 },
    /// Distances from the stack pointer.
    Stack { least: i64, most: i64 },
    #[default]
    Unknown,
}

impl Dependence {
    pub fn merge(&mut self, other: &Self) {
        self.branch = either_or_both(self.branch, other.branch, |one, other| SecretBranch {
            executions: one.executions.saturating_add(other.executions),
            taken: one.taken.saturating_add(other.taken),
            longest_taken: one.longest_taken.max(other.longest_taken),
            longest_not_taken: one.longest_not_taken.max(other.longest_not_taken),
        });
        self.access = either_or_both(self.access, other.access, |one, other| SecretAccess {
            executions: one.executions.saturating_add(other.executions),
            secret_registers: one.secret_registers | other.secret_registers,
            extent: match one.secret_registers == other.secret_registers {
                true => one.extent.hull(other.extent),
                false => Extent::Unknown,
            },
        });
        self.slow_operands = self.slow_operands.saturating_add(other.slow_operands);
    }
}

impl Extent {
    pub fn hull(self, other: Self) -> Self {
        use Extent::{Index, Module, Stack};
        match (self, other) {
            (Index { least, most }, Index { least: low, most: high }) => {
                Index { least: least.min(low), most: most.max(high) }
            }
            (Module { least, most }, Module { least: low, most: high }) => {
                Module { least: least.min(low), most: most.max(high) }
            }
            (Stack { least, most }, Stack { least: low, most: high }) => {
                Stack { least: least.min(low), most: most.max(high) }
            }
            _ => Self::Unknown,
        }
    }
}

fn either_or_both<T>(one: Option<T>, other: Option<T>, both: impl FnOnce(T, T) -> T) -> Option<T> {
    match (one, other) {
        (Some(one), Some(other)) => Some(both(one, other)),
        (one, other) => one.or(other),
    }
}
