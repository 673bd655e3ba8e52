//! The programs in `targets/channels/`, how each is hardened, and the goals for its targets.

/// What a cost is a multiple of.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Baseline {
    Original,
    MaskingAlone,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Aim {
    pub what: &'static str,
    pub limit: f64,
    pub baseline: Baseline,
    pub papers: &'static str,
}

const TABLE_CIPHERS: Aim = Aim {
    what: "The slowest table cipher",
    limit: 25.0,
    baseline: Baseline::Original,
    papers: "100 to 1,000",
};
const COMPARISON: Aim = Aim {
    what: "An HMAC check of 1 KiB, over masking alone",
    limit: 1.05,
    baseline: Baseline::MaskingAlone,
    papers: "1.06",
};
const IDEA: Aim = Aim {
    what: "IDEA on 1 KiB, over masking alone",
    limit: 1.15,
    baseline: Baseline::MaskingAlone,
    papers: "1.16",
};
const POWER: Aim = Aim {
    what: "Square-and-multiply, 1,024 bits",
    limit: 8.0,
    baseline: Baseline::Original,
    papers: "8.4 to 16.5",
};
const CURVE: Aim = Aim {
    what: "Double-and-add on P-256",
    limit: 8.0,
    baseline: Baseline::Original,
    papers: "12.7",
};

pub const AIMS: [Aim; 5] = [TABLE_CIPHERS, COMPARISON, IDEA, POWER, CURVE];

/// One target, hardened from an analysis of its own.
pub struct Case {
    pub program: &'static str,
    /// The size that is analysed, and on which results and times are compared.
    pub short: &'static str,
    /// The sizes whose cost is measured.
    pub timed: &'static [(&'static str, Option<Aim>)],
    /// How many secrets the analysis gets.
    pub analysed: usize,
    pub channels: &'static str,
    /// The number of the program's own secret that the timing test holds fixed. Else it takes zeros.
    pub fixed: Option<usize>,
}

impl Case {
    pub fn name(&self, target: &str) -> String {
        format!("{}/{target}", self.program)
    }

    /// Whether it has to be closed. The others show how far cfx gets.
    pub fn has_aim(&self) -> bool {
        self.timed.iter().any(|(_, aim)| aim.is_some())
    }
}

const fn cipher(program: &'static str, timed: &'static [(&'static str, Option<Aim>)]) -> Case {
    Case { program, short: timed[0].0, timed, analysed: 128, channels: "cache", fixed: None }
}

const fn branching(
    program: &'static str,
    short: &'static str,
    timed: &'static [(&'static str, Option<Aim>)],
) -> Case {
    Case { program, short, timed, analysed: 128, channels: "cache,timing", fixed: None }
}

pub static CASES: [Case; 14] = [
    cipher("openssl", &[("aes", Some(TABLE_CIPHERS))]),
    cipher("mbedtls", &[("aes", Some(TABLE_CIPHERS))]),
    cipher("nettle", &[("aes", Some(TABLE_CIPHERS))]),
    cipher("tomcrypt", &[("aes", Some(TABLE_CIPHERS))]),
    cipher("mbedtls", &[("des", Some(TABLE_CIPHERS))]),
    cipher("mbedtls", &[("3des", Some(TABLE_CIPHERS))]),
    cipher("mbedtls", &[("camellia", Some(TABLE_CIPHERS))]),
    Case {
        fixed: Some(0),
        ..branching("hmac", "verify:64", &[("verify:64", None), ("verify:1024", Some(COMPARISON))])
    },
    branching("idea", "encrypt:64", &[("encrypt:8", None), ("encrypt:1024", Some(IDEA))]),
    branching(
        "power",
        "modulo-1024:16",
        &[("modulo-256:256", None), ("modulo-1024:1024", Some(POWER))],
    ),
    branching("curve", "p256:16", &[("p256:256", Some(CURVE))]),
    Case { fixed: Some(4), ..branching("tommath", "cmp", &[("cmp", None)]) },
    // Each secret takes seconds in each round's analysis.
    Case { analysed: 1, ..branching("tommath", "mulmod", &[("mulmod", None)]) },
    Case { analysed: 1, ..branching("tommath", "exptmod:4", &[("exptmod:4", None)]) },
];
