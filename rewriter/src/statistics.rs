//! What one rewrite protected, and what it could not.

use std::fmt;

use cfx_formats::closing::Closing;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statistics {
    pub instructions: u64,
    /// The instructions that the profile saw store a secret or split a secret granule, now masked.
    pub secret_stores: Vec<u64>,
    pub open: Vec<OpenSite>,
    /// What became of each dependence in the profile whose channel was asked for.
    pub closings: Vec<Closing>,
}

/// An instruction that the profile saw handle a secret, and that has no translation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OpenSite {
    pub address: u64,
    pub reason: OpenReason,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum OpenReason {
    Untranslated,
}

impl fmt::Display for OpenReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Untranslated => {
                "an instruction that cfx does not translate; the program stops there"
            }
        })
    }
}
