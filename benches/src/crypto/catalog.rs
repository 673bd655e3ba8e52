//! The crypto targets, and the builds that each is measured in.

use std::fmt;

use clap::ValueEnum;

use crate::Part;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Build {
    Default,
    /// Analysed on another target of the same library
    Elsewhere,
    /// Analysed on a run that does not call the library
    Unprofiled,
    /// The baseline alone
    Unoptimized,
    Aes,
    Xorshift,
    Rdrand,
}

impl Build {
    /// For `cfxctl harden`.
    pub fn options(self) -> &'static str {
        match self {
            Self::Default | Self::Elsewhere | Self::Unprofiled => "",
            Self::Unoptimized => "--optimize none",
            Self::Aes => "--masks aes",
            Self::Xorshift => "--masks xorshift",
            Self::Rdrand => "--masks rdrand",
        }
    }
}

/// The slowdowns of two variants with AES masks, from Table 1 of the Cipherfix paper.
#[derive(Clone, Copy)]
pub struct Paper {
    pub fast: f64,
    pub enhanced: f64,
}

/// The paper's own geometric means, which it took before rounding.
pub const PAPER_MEANS: Paper = Paper { fast: 2.4, enhanced: 5.1 };

pub struct Target {
    /// The name of its source in `targets/`.
    pub program: &'static str,
    pub name: &'static str,
    pub paper: Option<Paper>,
}

impl Target {
    pub fn part(&self) -> Part {
        if self.paper.is_some() { Part::Paper } else { Part::Outside }
    }

    /// The next target of the same program.
    pub fn sibling(&self) -> &'static Self {
        let alike = || TARGETS.iter().filter(|other| other.program == self.program);
        let mut later = alike().chain(alike()).skip_while(|other| other.name != self.name);
        later.nth(1).expect("the target is among them twice")
    }

    pub fn builds(&self) -> &'static [Build] {
        match self.paper {
            Some(_) => Build::value_variants(),
            None => &[Build::Default, Build::Elsewhere, Build::Unprofiled, Build::Unoptimized],
        }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}/{}", self.program, self.name)
    }
}

const fn paper(program: &'static str, name: &'static str, fast: f64, enhanced: f64) -> Target {
    Target { program, name, paper: Some(Paper { fast, enhanced }) }
}

const fn outside(program: &'static str, name: &'static str) -> Target {
    Target { program, name, paper: None }
}

pub static TARGETS: [Target; 27] = [
    paper("sodium", "ed25519", 5.5, 7.4),
    paper("sodium", "sha512", 1.6, 2.4),
    paper("mbedtls", "aes-gcm", 2.9, 11.6),
    paper("mbedtls", "base64", 1.2, 2.8),
    paper("mbedtls", "chacha20-poly1305", 2.3, 12.4),
    paper("mbedtls", "x25519", 2.0, 5.4),
    paper("mbedtls", "ecdsa", 7.1, 9.0),
    paper("mbedtls", "rsa", 3.7, 6.2),
    paper("openssl", "x25519", 3.1, 4.1),
    paper("openssl", "ecdsa", 1.8, 4.0),
    paper("wolfssl", "aes-gcm", 1.8, 2.7),
    paper("wolfssl", "chacha20-poly1305", 2.6, 6.9),
    paper("wolfssl", "x25519", 1.8, 3.7),
    paper("wolfssl", "ecdsa", 1.6, 3.6),
    paper("wolfssl", "ed25519", 2.1, 4.7),
    paper("wolfssl", "rsa", 1.9, 4.5),
    outside("nettle", "aes-gcm"),
    outside("nettle", "chacha20-poly1305"),
    outside("nettle", "ed25519"),
    outside("nettle", "sha512"),
    outside("gcrypt", "aes-gcm"),
    outside("gcrypt", "chacha20-poly1305"),
    outside("gcrypt", "x25519"),
    outside("gcrypt", "sha512"),
    // The originals use AVX-512 where the processor has it, depending on OpenSSL's version.
    outside("openssl", "rsa"),
    outside("openssl", "aes-gcm"),
    outside("openssl", "chacha20-poly1305"),
];

pub fn paper_target_count() -> usize {
    TARGETS.iter().filter(|target| target.paper.is_some()).count()
}
