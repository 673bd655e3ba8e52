//! Why a file is refused.

/// Messages leave out the file's path, which the caller knows.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("it is a script, not an ELF program; harden the program that it runs")]
    Script,
    #[error("it is not an ELF file")]
    NotElf,
    #[error("it is an ELF file for {0}; cfx hardens x86-64 only")]
    Architecture(String),
    #[error("it is a 32-bit ELF file; cfx hardens x86-64 only")]
    ThirtyTwoBit,
    #[error("it is an ELF file, but neither a program nor a shared library")]
    NotLoadable,
    #[error("the ELF file is truncated: it has {length} bytes and needs {needed}")]
    Truncated { length: u64, needed: u64 },
    #[error("the ELF file is damaged: {0}")]
    Malformed(String),
    #[error(
        "it is part of {0}, which needs a JIT compiler, and code made at run time cannot be hardened; \
         move the work on secrets into a separate native program, and harden that"
    )]
    NeedsJit(&'static str),
    #[error(
        "it holds {0}, which checks its own code, and the translated code is not the code \
         that it checks or that was validated; use a build or configuration without FIPS"
    )]
    FipsModule(&'static str),
    #[error("it changes its own code when loaded (text relocations); rebuild it with -fPIC")]
    TextRelocations,
    #[error("it is hardened already; give cfx the original")]
    AlreadyHardened,
    #[error("it is too large: {0}")]
    TooLarge(&'static str),
    #[error(
        "the profile was made for other bytes (SHA-256 {profiled}, but the file's is {actual})"
    )]
    ProfileMismatch { profiled: String, actual: String },
}
