//! Simulated hierarchies of keys, and a fixed clock.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use cfx_attestation::product::{KeyKind, Product};
use cfx_attestation::simulated::{Chip, DevelopmentRoot, Guest, Identity, Signer};
use cfx_attestation::verify::{Evidence, Policy, describe, verify};
use cfx_attestation::x509::Validity;
use cfx_formats::attestation::Verdict;

use crate::real_evidence::VALID_AT;

pub const IDENTITY: Identity = Identity { chip_id: [0xc1; 64], tcb: [1, 2, 3, 4, 0, 0, 24, 219] };

pub static MILAN: LazyLock<World> = LazyLock::new(|| World::new(Product::Milan, KeyKind::Vcek));
pub static TURIN: LazyLock<World> = LazyLock::new(|| World::new(Product::Turin, KeyKind::Vcek));
/// The same product and names as `MILAN` under another root, and a VLEK.
pub static CLOUD: LazyLock<World> = LazyLock::new(|| World::new(Product::Milan, KeyKind::Vlek));

/// Day 0 is the tests' present.
pub fn day(number: i64) -> SystemTime {
    let today = humantime::parse_rfc3339(VALID_AT).unwrap();
    let distance = Duration::from_secs(number.unsigned_abs() * 86_400);
    if number < 0 { today - distance } else { today + distance }
}

pub fn days(from: i64, until: i64) -> Validity {
    Validity { from: day(from), until: day(until) }
}

pub struct World {
    pub root: DevelopmentRoot,
    pub signer: Signer,
    pub chip: Chip,
}

impl World {
    pub fn new(product: Product, kind: KeyKind) -> Self {
        let root = DevelopmentRoot::generate(product, days(-300, 300)).unwrap();
        let signer = root.appoint(kind, days(-200, 200)).unwrap();
        Self { chip: Chip::new(&signer, IDENTITY, days(-100, 100)).unwrap(), signer, root }
    }

    pub fn evidence(&self) -> Evidence {
        self.evidence_of(&self.chip, &Guest::default())
    }

    pub fn evidence_of(&self, chip: &Chip, guest: &Guest) -> Evidence {
        let (report, key) = (chip.report(guest).unwrap(), chip.certificate().clone());
        Evidence { report, key, chain: vec![self.signer.certificate().clone()], crl: None }
    }

    /// With a report that is changed and then properly signed. Callers take offsets from AMD's
    /// specification and not from the crate, so that a wrong one there shows.
    pub fn edited(&self, edits: &[(usize, &[u8])]) -> Evidence {
        let evidence = self.evidence();
        let mut bytes = *evidence.report.bytes();
        edits.iter().for_each(|(at, value)| bytes[*at..][..value.len()].copy_from_slice(value));
        Evidence { report: self.chip.sign(bytes).unwrap(), ..evidence }
    }

    pub fn policy(&self) -> Policy {
        Policy { development_root: Some(self.root.authority().clone()), ..Policy::default() }
    }
}

/// Verifies on day 0, and demands that exactly these checks fail.
#[track_caller]
pub fn expect(failures: &[&str], evidence: &Evidence, policy: &Policy) -> Verdict {
    let verdict = verify(evidence, policy, day(0));
    assert_eq!(verdict.failures(), failures, "{}", describe(&verdict));
    assert_eq!(verdict.accepted, failures.is_empty());
    verdict
}

#[track_caller]
pub fn assert_found(verdict: &Verdict, check: &str, part: &str) {
    assert!(verdict.check(check).unwrap().found.contains(part), "{}", describe(verdict));
}
