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
        secret_randomness,
        hides_avx512,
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
        /// How many of those were random.
        random_bytes,
        /// How many writes to blocks have been judged.
        writes,
        /// How many of those repeated, outside the copies for the kernel.
        repeats,
        /// How many times the kernel put secrets into a buffer of a hardened program, and into a signal frame.
        secret_buffers,
        secret_frames,
    }

    /// A named source of secrets. The tail is its path, or its name as a variable.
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
        /// The judged stores of a hardened program that had no fresh mask.
        unmasked,
    }

    /// A 16-byte block that a store made repeat.
    Block = 7 {
        /// 0 for shared memory, whose blocks are numbered alike in all processes.
        pid,
        address,
        repeating,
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

    /// A write to a block, which [`crate::sampling`] has picked.
    Sample = 15 {
        /// How many writes came before it.
        moment,
        /// As in a [`Block`].
        pid,
        address,
        repeated,
    }

    /// A file from which an original program read public bytes. The tail is its path.
    PublicFile = 16 {}
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SourceKind {
    File,
    UnixSocket,
    TcpPort,
    Descriptor,
    Variable,
    /// A variable that stays public, and is only watched for whether it is read.
    Suspect,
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
    /// To a buffer or a signal frame that the kernel reads.
    KernelCopy,
}
