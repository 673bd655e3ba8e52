//! `cfxctl attest`. The checks themselves are tested in `attestation/`.

#[path = "../../../attestation/tests/attestation/real_evidence.rs"]
mod real_evidence;
#[path = "../../../attestation/tests/attestation/stand_in.rs"]
mod stand_in;

use std::os::unix::fs::symlink;
use std::process::Output;
use std::time::{Duration, Instant, SystemTime};

use cfx_attestation::product::{KeyKind, Product};
use cfx_attestation::simulated::{Chip, DevelopmentRoot, Guest, Identity};
use cfx_attestation::x509::{Signed, Validity};
use cfx_formats::attestation::Verdict;
use cfx_formats::document::Document;
use cfx_formats::receipts::{Collateral, Measured, Source};

use crate::harness::{Sandbox, text};
use stand_in::{StandIn, response};

const SIMULATED: &str = "--report report.hex --development-root root.pem";

/// With a cache of the sandbox's own.
#[track_caller]
fn attest(sandbox: &Sandbox, status: i32, arguments: &str) -> Output {
    sandbox.shell(status, &format!("CFX_CACHE_DIR=cache \"$CFXCTL\" attest {arguments}"))
}

#[track_caller]
fn verify(sandbox: &Sandbox, failures: &[&str], arguments: &str) -> Verdict {
    let status = i32::from(!failures.is_empty());
    let output = attest(sandbox, status, &format!("verify --json {arguments}"));
    let verdict = Verdict::from_json(&output.stdout).unwrap();
    assert_eq!(verdict.failures(), failures);
    verdict
}

/// A Turin chip's evidence, in files and on a key server.
fn simulated(guest: &Guest) -> (Sandbox, StandIn) {
    let (now, day) = (SystemTime::now(), Duration::from_secs(86_400));
    let validity = Validity { from: now - day, until: now + day };
    let root = DevelopmentRoot::generate(Product::Turin, validity).unwrap();
    let signer = root.appoint(KeyKind::Vcek, validity).unwrap();
    let chip = Chip::new(&signer, Identity { chip_id: [7; 64], tcb: [5; 8] }, validity).unwrap();
    let (sandbox, server) = (Sandbox::new(), StandIn::start());
    let report = hex::encode(chip.report(guest).unwrap().bytes());
    sandbox.write("report.hex", format!("\u{feff}{report}\r\n"));
    sandbox.write("root.pem", root.authority().root().to_pem());
    sandbox.write("ask.pem", signer.certificate().to_pem());
    sandbox.write("vcek.der", chip.certificate().der());
    sandbox.write("revoked.crl", root.crl(&[&signer], validity).unwrap().der());
    sandbox
        .write("old.crl", root.crl(&[], Validity { until: now - day, ..validity }).unwrap().der());
    let vcek = "/vcek/v1/Turin/0707070707070707?fmcSPL=5&blSPL=5&teeSPL=5&snpSPL=5&ucodeSPL=5";
    server.serve(vcek, sandbox.read("vcek.der"));
    server.serve("/vcek/v1/Turin/cert_chain", sandbox.read("ask.pem"));
    server.serve("/vcek/v1/Turin/crl", root.crl(&[], validity).unwrap().der());
    (sandbox, server)
}

#[test]
fn real_evidence_gets_the_published_verdicts_and_measurement() {
    let Some(folder) = real_evidence::folder() else { return };
    let sandbox = Sandbox::new();
    symlink(folder, sandbox.path("amd")).unwrap();
    let run = |status, name: &str, certificate: &str| {
        let files = format!("--report amd/{name}-report.bin --cert amd/{name}{certificate}");
        let at = real_evidence::VALID_AT;
        text(&attest(&sandbox, status, &format!("verify {files} --at {at}")).stdout)
    };
    for name in ["milan", "genoa", "turin"] {
        let said = run(0, name, "-vcek.pem");
        assert!(said.starts_with("Accepted\n") && said.contains("no revocation list"), "{said}");
    }
    assert!(run(1, "debug", "-vcek.der").contains("debugging is allowed"));
    let said = run(1, "vlek", ".der");
    assert!(said.contains("expired 2025-12-10") && said.contains("VMPL 1"), "{said}");

    let launch = "--ovmf amd/ovmf-amdsev-suffix.bin --kernel /dev/null --vcpus 1 \
                  --vcpu-type EPYC-v4 --append 'console=ttyS0 loglevel=7'";
    let measured = text(&attest(&sandbox, 0, &format!("measure {launch}")).stdout);
    assert!(measured.starts_with("6d287813eb5222d7") && measured.ends_with("363b4b08fa\n"));
    let json = attest(&sandbox, 0, &format!("measure {launch} --json")).stdout;
    assert_eq!(Measured::from_json(&json).unwrap().measurement, measured.trim_end());
}

#[test]
fn each_option_reaches_its_check() {
    let guest = Guest { policy: 0xf_0000, vmpl: 1, measurement: [0xab; 48], ..Guest::default() };
    let (sandbox, _) = simulated(&guest);
    let files = "--cert vcek.der --cert ask.pem";
    let weak = ["origin", "chain", "vmpl", "debug", "migration-agent"];
    assert!(verify(&sandbox, &weak, &format!("--report report.hex {files}")).simulated);

    let lax = format!("{SIMULATED} {files} --vmpl 1 --allow-debug --allow-migration-agent");
    let hex = |byte: &str, count| byte.repeat(count);
    let cases: [(&[&str], String); 14] = [
        (&[], format!("--measurement {} --chip-id {}", hex("AB", 48), hex("07", 8))),
        (&["measurement"], format!("--measurement {}", hex("00", 48))),
        (&["host-data"], format!("--host-data {}", hex("01", 32))),
        (&["report-data"], format!("--report-data {}", hex("01", 64))),
        (&["chip-id"], format!("--chip-id {}", hex("07", 64))),
        (&["tcb-floor", "launch-tcb-floor", "committed-tcb-floor"], "--min-tcb fmc=6".into()),
        (
            &[],
            format!("--products genoa,Turin --chip-id {} --chip-id {}", hex("01", 8), hex("07", 8)),
        ),
        (&["allowed-product"], "--products Milan,Genoa".into()),
        (&["alias-check", "mitigations"], "--require-alias-check --min-mitigations 0x3f".into()),
        (&["revocation", "ciphertext-hiding"], "--require-crl --require-ciphertext-hiding".into()),
        (&["page-moves"], "--require-no-page-moves".into()),
        (&["revocation"], "--crl revoked.crl".into()),
        (&["revocation"], "--crl old.crl".into()),
        (&["dates"], "--at 2001-01-01".into()),
    ];
    for (failures, options) in cases {
        verify(&sandbox, failures, &format!("{lax} {options}"));
    }
}

#[test]
fn fetching_waits_for_the_rate_limit_and_is_needed_once() {
    let (sandbox, server) = simulated(&Guest::default());
    let fetch = format!("fetch {SIMULATED} --key-server {}", server.url);
    let busy = response("429 Too Many Requests\r\nRetry-After: 1", b"");
    server.script(&busy);
    assert!(text(&attest(&sandbox, 2, &format!("{fetch} --max-wait 0")).stderr).contains("busy"));
    server.script(&busy);
    let start = Instant::now();
    assert!(text(&attest(&sandbox, 0, &fetch).stdout).contains("simulated Turin VCEK: fetched"));
    assert!(start.elapsed() >= Duration::from_secs(1));
    assert_eq!(server.take_requests().len(), 5);

    let json = attest(&sandbox, 0, &format!("{fetch} --json")).stdout;
    let sources = Collateral::from_json(&json).unwrap().entries.into_iter().map(|it| it.source);
    assert_eq!(Vec::from_iter(sources), [Source::Cached; 3]);
    verify(&sandbox, &[], &format!("{SIMULATED} --require-crl"));
    assert_eq!(server.take_requests(), [""; 0]);
    server.serve("/vcek/v1/Turin/crl", sandbox.read("revoked.crl"));
    attest(&sandbox, 0, &format!("{fetch} --refresh-crl"));
    verify(&sandbox, &["revocation"], SIMULATED);
}

#[test]
fn unreadable_input_and_bad_usage_exit_with_2() {
    let (sandbox, _) = simulated(&Guest::default());
    for (arguments, reason) in [
        ("verify --report absent --cert vcek.der", "cannot read absent"),
        ("verify --report vcek.der --cert vcek.der", "vcek.der: not an attestation report"),
        ("verify --report /dev/zero --cert vcek.der", "larger than 1 MiB"),
        ("verify --report report.hex --cert report.hex", "report.hex: not a certificate"),
        ("verify --report report.hex", "fetch it first"),
        ("verify --report report.hex --measurement abcd", "should have 96"),
        ("verify --report report.hex --min-tcb ucode=1", "microcode"),
        ("verify --report report.hex --development-root ask.pem", "not a development root"),
        ("measure --ovmf key1 --kernel key2 --vcpus 1 --vcpu-type EPYC", "key1 is not OVMF"),
    ] {
        let output = attest(&sandbox, 2, arguments);
        assert!(text(&output.stderr).contains(reason) && output.stdout.is_empty(), "{output:?}");
    }
}
