//! The terms in which the tables describe a system call.

use linux_raw_sys::errno::EINVAL;

use super::Caller;
use crate::layout::PAGE;

/// Every argument that the call takes. No other register is read.
pub type Signature = &'static [Argument];

#[derive(Clone, Copy)]
pub enum Argument {
    Value,
    /// A C string.
    Text,
    In(Size),
    /// Written if the call succeeds.
    Out(Size),
    /// Written if the call returns more than zero.
    OutIfAny(Size),
    /// Written if a signal interrupts the call.
    OutIfInterrupted(Size),
    InOut(Size),
    /// An array of elements of this size. The argument at this position is its capacity, and the call
    /// returns how many it filled.
    Filled(u16, u8),
    /// Bytes to send to the descriptor in the first argument, their count in the next argument.
    Sent,
    /// Bytes that may be secret, their capacity in the next argument.
    Received,
    /// The same, after a header of this size that neither the capacity nor the result counts.
    ReceivedAfter(u8),
    /// `Sent` and `Received`, as arrays of `iovec`.
    Gathered,
    Scattered,
    /// An array of elements of this size, whose capacity and filled length are in an `int` that the
    /// next argument points to.
    Measured(u8),
    /// A 32-bit word that the kernel uses in place, perhaps later.
    Shared,
    /// The signals to block while the call waits.
    WaitMask,
    /// The pointer and size of a `WaitMask`, as `pselect6` takes them.
    WaitMaskPair,
    /// A structure that holds a pointer. The kernel may change both it and what it points to.
    Pointing(&'static Pointer),
}

pub struct Pointer {
    pub holder_size: u8,
    /// Where in the structure the pointer is.
    pub offset: u8,
    /// Of what it points to. A `Counted` size finds its count in the structure.
    pub size: Size,
}

#[derive(Clone, Copy)]
pub enum Size {
    Bytes(u16),
    /// Elements of this size, as many as the argument at this position says.
    Elements(u16, u8),
    /// A header of this size, and as many bytes as the argument at this position says.
    Headed(u8, u8),
    /// A header, and as many elements as a field of `width` bytes at offset `at` says.
    Counted {
        header: u8,
        at: u8,
        width: u8,
        element: u8,
    },
    /// Whole words, with a bit for each number below the argument at this position.
    Bits(u8),
    /// The same for `maxnode`, which is one more than the kernel uses.
    Nodes(u8),
    /// A byte for each page of the second argument.
    Pages,
    /// A value for each semaphore of the set in the first argument.
    Semaphores,
}

impl Size {
    /// `structure` is where the program has what is being measured. An error is an `errno`.
    pub fn of(
        self,
        structure: u64,
        arguments: &[u64; 6],
        caller: &impl Caller,
    ) -> Result<u64, u32> {
        let count = |position: u8| match arguments[usize::from(position)] as u32 {
            count if i32::try_from(count).is_ok() => Ok(u64::from(count)),
            _ => Err(EINVAL),
        };
        Ok(match self {
            Self::Bytes(size) => size.into(),
            Self::Elements(size, position) => u64::from(size) * count(position)?,
            Self::Headed(header, position) => u64::from(header) + count(position)?,
            Self::Counted { header, at, width, element } => {
                let count = caller.read(structure.wrapping_add(at.into()), width)?;
                u64::from(header) + u64::from(count) * u64::from(element)
            }
            Self::Bits(position) => count(position)?.div_ceil(64) * 8,
            Self::Nodes(position) => count(position)?.saturating_sub(1).div_ceil(64) * 8,
            Self::Pages => arguments[1].div_ceil(PAGE),
            Self::Semaphores => 2 * caller.semaphore_count(arguments[0])?,
        })
    }
}
