//! What the operator accepts to be shown: results that are public by design, and a few bits.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tolerance {
    pub threshold: Threshold,
    pub public: Vec<Pattern>,
}

/// The bits that the findings which are left may leak together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct Threshold(f64);

impl Threshold {
    const EXPECTED: &str = "a threshold is a number of bits, 0 or more";

    pub fn is_zero(self) -> bool {
        self.0 == 0.0
    }

    /// Zero admits nothing, since a bound of 0 bits holds for the observed paths only.
    pub fn admits(self, bits: f64) -> bool {
        !self.is_zero() && bits <= self.0
    }
}

impl TryFrom<f64> for Threshold {
    type Error = &'static str;

    fn try_from(bits: f64) -> Result<Self, Self::Error> {
        if bits.is_finite() && bits >= 0.0 { Ok(Self(bits.abs())) } else { Err(Self::EXPECTED) }
    }
}

impl FromStr for Threshold {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse::<f64>().map_err(|_| Self::EXPECTED)?.try_into()
    }
}

impl fmt::Display for Threshold {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{} bit{}", self.0, if self.0 == 1.0 { "" } else { "s" })
    }
}

/// Names a function, a module, or an instruction as `MODULE+0xADDRESS`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Pattern(String);

impl Pattern {
    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl TryFrom<String> for Pattern {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl FromStr for Pattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim() {
            "" => Err("expected a function, a module, or MODULE+0xADDRESS"),
            text => Ok(Self(text.into())),
        }
    }
}
