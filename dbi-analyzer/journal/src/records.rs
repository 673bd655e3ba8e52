//! What a journal holds: addresses, counts and names, never the program's data but for
//! the bounds of secret indices.

use cfx_abi::cpuid::WORD_COUNT;

use crate::{Bounds, Word};

/// The fixed part of an entry.
///
/// # Safety
/// The type is `repr(C)` and consists of [`Word`]s alone.
pub unsafe trait Record: 'static {
    const KIND: u8;
}

macro_rules! records {
    ($($(#[$doc:meta])* $name:ident = $kind:literal {
        $($(#[$field_doc:meta])* $field:ident $([$count:expr])? $(: $type:ty)?,)*
    })*) => {$(
        $(#[$doc])*
        #[repr(C)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: records!(@type $([$count])? $(: $type)?),)*
        }

        // SAFETY: the definition above gives every field the type `Word`, an array of it, or
        // `Bounds`, which is two of them.
        unsafe impl Record for $name {
            const KIND: u8 = $kind;
        }
    )*};
    (@type) => { Word };
    (@type [$count:expr]) => { [Word; $count] };
    (@type : $type:ty) => { $type };
}

records! {
    /// The start of the file. The launcher sets the options before any process runs.
    Header = 1 {
        magic,
        used_words,
        hardened,
        /// The granule of the masking level, in bytes.
        granule,
        secret_randomness,
        /// The bits of `cfx_abi::cpuid::Features` that some process was not shown.
        absent_features[WORD_COUNT],
        /// How many [`Source`]s there are. They are the first entries.
        sources,
        /// The newest [`Exec`].
        last_exec,
        /// Turns off all that stands in for the interpreter of rules.
        reference,
        /// How many came from sources.
        secret_bytes,
        /// How many writes to blocks have been judged.
        writes,
        /// How many of those were ordinary, and repeated.
        repeats,
    }

    /// A named source of secrets. The tail is its path, if it has one.
    Source = 2 {
        /// A [`SourceKind`].
        kind,
        /// The descriptor or the port.
        number,
        /// With `inode`, the file behind a descriptor when the command was launched.
        device,
        inode,
        bytes_read,
    }

    /// A file that was mapped executable. The tail is its path.
    File = 3 {}

    /// A program image, with the processes forked from it.
    Process = 4 {
        /// A [`File`].
        program,
        held_secrets,
        ran_code_outside_files,
        /// Set if some shared memory or pipe could not be followed for lack of room.
        shared_too_much,
    }

    /// Instructions that run together. The tail is the file offset of each that touches memory.
    Run = 5 {
        file,
        executions,
    }

    /// An instruction that met a secret in memory, or that runs often and might.
    Site = 6 {
        /// A [`File`], or 0 for code outside files.
        file,
        offset,
        secret_loads,
        secret_stores,
        secret_overwrites,
        splits32,
        splits64,
        /// Indexed by [`StoreClass`].
        judged[3],
        repeating[3],
        /// The ordinary repeats to expect by chance, in units of [`CHANCE_UNIT`].
        chances,
        /// Set on a masked store, and on another thread's access, that raced.
        raced,
    }

    /// A 16-byte block that an ordinary store made repeat.
    Block = 7 {
        /// 0 for shared memory, whose blocks are numbered alike in all processes.
        pid,
        address,
        repeating,
        chances,
    }

    /// A call of `execve`. The tail is the path.
    Exec = 8 {
        previous,
        /// The caller, until the call fails or the new program is under analysis; then 0.
        awaited_pid,
        /// A [`SecretArguments`], or 0.
        secret_arguments,
    }

    /// The secret parts of the strings passed to `execve`. The tail is three words for each part: which
    /// string, an offset in it, and the taint of the 64 bytes from there.
    SecretArguments = 9 {}

    /// The client gave up. The tail says why.
    Failure = 10 {}

    /// An instruction that a secret steered. Its executions are counted in [`Tally`]s.
    Dependence = 11 {
        file,
        offset,
        /// Where it was in the [`Process`].
        address,
        process,
        taken,
        /// Not taken, and taken.
        longest_streaks[2],
        is_indirect,
        untaken_guards,
        most_repetitions,
        /// The fields from here on describe its secret addresses, as `cfx_taint::Access` does one.
        secret_registers,
        indices: Bounds,
        /// Set if some address had no index.
        has_pointers,
        addresses: Bounds,
        /// Set if it accesses the masks of a hardened program.
        is_in_shadow,
        stack_distances: Bounds,
        element_len,
        choices,
        reach,
    }

    /// An address to which a secret branch can go.
    Target = 12 {
        /// A [`Dependence`].
        dependence,
        address,
    }

    /// A call under which something was found.
    Frame = 13 {
        /// An earlier [`Frame`], or 0.
        caller,
        /// With `offset`, the return address.
        file,
        offset,
    }

    /// What one instruction showed under the same calls.
    Tally = 14 {
        file,
        offset,
        /// The innermost [`Frame`], or 0.
        frame,
        /// Indexed by [`Finding`].
        counts[4],
    }

    /// An ordinary write to a block, which [`crate::sampling`] has picked.
    Sample = 15 {
        /// How many writes came before it.
        moment,
        /// As in a [`Block`].
        pid,
        address,
        repeated,
    }
}

/// The probability that a fresh 32-bit mask reproduces one given state.
pub const CHANCE_UNIT: f64 = 1.0 / (1u64 << 32) as f64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    File,
    UnixSocket,
    TcpPort,
    Descriptor,
}

impl Source {
    pub fn is(&self, kind: SourceKind) -> bool {
        self.kind.get() == kind as u64
    }
}

#[derive(Clone, Copy)]
pub enum Finding {
    Branch,
    Access,
    SlowOperands,
    RepeatingStore,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum StoreClass {
    Ordinary,
    Atomic,
    RuntimeCopy,
}
