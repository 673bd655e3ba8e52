//! What hardening costs one workload, as `cfxctl bench` measures it, and as verification sees it in passing.

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::report::{Comparison, Verdict};
use crate::settings::Masking;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cost {
    pub subject: String,
    pub masking: Masking,
    /// What `harden` found for the command that it analysed.
    pub verdict: Verdict,
    /// If so, wall-clock time is that of the exercises, and the other figures are the server's.
    pub is_server: bool,
    /// The measured runs of each program.
    pub runs: u32,
    pub output: Comparison,
    /// Absent if the hardened program failed or gave other output.
    pub figures: Option<Figures>,
}

impl Document for Cost {
    const KIND: &'static str = "cost report";
    const VERSION: u32 = 1;
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Figures {
    pub wall_seconds: Paired,
    /// In the program and in the kernel, over all processes.
    pub processor_seconds: Paired,
    /// The most that one process had resident.
    pub peak_memory_bytes: Paired,
}

/// One quantity, measured in pairs of neighbouring runs so that a change of load hits both alike.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Paired {
    pub original: Spread,
    pub hardened: Spread,
    /// Of hardened over original within each pair. Absent if the original measured 0 throughout.
    pub ratio: Option<Spread>,
}

impl Paired {
    /// Each pair is the original's value, then the hardened program's. `None` if there are none.
    pub fn of(pairs: &[[f64; 2]]) -> Option<Self> {
        let ratios = pairs.iter().map(|[original, hardened]| hardened / original);
        Some(Self {
            original: Spread::of(pairs.iter().map(|pair| pair[0]))?,
            hardened: Spread::of(pairs.iter().map(|pair| pair[1]))?,
            ratio: Spread::of(ratios.filter(|ratio| ratio.is_finite())),
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub median: f64,
    pub least: f64,
    pub most: f64,
}

impl Spread {
    pub fn of(values: impl IntoIterator<Item = f64>) -> Option<Self> {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        let (least, most, count) = (*values.first()?, *values.last()?, values.len());
        Some(Self { median: values[(count - 1) / 2].midpoint(values[count / 2]), least, most })
    }
}

/// One quantity, from a single run of each program.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Reading {
    pub what: String,
    pub unit: Unit,
    pub original: f64,
    pub hardened: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Seconds,
    Bytes,
}

impl Unit {
    pub fn show(self, value: f64) -> String {
        match self {
            Self::Seconds if value < 1.0 => format!("{:.1} ms", value * 1e3),
            Self::Seconds => format!("{value:.2} s"),
            Self::Bytes => format!("{:.1} MiB", value / f64::from(1 << 20)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_are_taken_within_pairs() {
        let paired = Paired::of(&[[1.0, 2.0], [10.0, 30.0], [2.0, 16.0], [4.0, 8.0]]).unwrap();
        assert_eq!(paired.original, Spread { median: 3.0, least: 1.0, most: 10.0 });
        assert_eq!(paired.ratio, Some(Spread { median: 2.5, least: 2.0, most: 8.0 }));
    }

    #[test]
    fn nothing_measured_gives_no_figure() {
        assert_eq!(Paired::of(&[]), None);
        assert_eq!(Paired::of(&[[0.0, 1.0], [0.0, 0.0]]).unwrap().ratio, None);
    }
}
