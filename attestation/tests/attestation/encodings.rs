//! Reports and certificates in the forms in which people have them.

use cfx_attestation::encoding::hex_array;
use cfx_attestation::report::Report;
use cfx_attestation::simulated::Guest;
use cfx_attestation::x509::{Certificate, Crl, Signed};

use crate::fixtures::{MILAN, days};

pub fn forms(label: &str, bytes: &[u8]) -> Vec<Vec<u8>> {
    let pem = pem::encode(&pem::Pem::new(label, bytes)).replace('\r', "");
    let pairs: Vec<_> = bytes.iter().map(|byte| format!("{byte:02X}")).collect();
    let lines: Vec<_> = bytes.chunks(30).map(hex::encode).collect();
    let texts = [
        format!("0x{}", hex::encode(bytes)),
        pairs.join(":"),
        pairs.join(" "),
        lines.join("\n"),
        format!("Subject: Zoë's host\n{pem}\nand a remark"),
        pem.trim().into(),
    ];
    let mut all: Vec<_> = ["", "\n", "\r\n"].map(|end| [bytes, end.as_bytes()].concat()).into();
    for text in texts {
        let windows = format!("\u{feff}{text}\n").replace('\n', "\r\n");
        all.push(windows.encode_utf16().flat_map(u16::to_le_bytes).collect());
        all.push(windows.encode_utf16().flat_map(u16::to_be_bytes).collect());
        all.extend([format!("{text}\n"), windows, text].map(String::into_bytes));
    }
    all
}

#[test]
fn every_form_reads_as_the_clean_file_does() {
    // A guest chooses its report's data, and may make it look like PEM.
    let mut report_data = [b'\n'; 64];
    report_data[..41].copy_from_slice(b"-----BEGIN A-----\nAAAA\n-----END A-----\n\n\n");
    let report = MILAN.chip.report(&Guest { report_data, ..Guest::default() }).unwrap();
    for form in forms("ATTESTATION REPORT", report.bytes()) {
        assert_eq!(Report::parse(&form).unwrap(), report);
    }
    let (key, crl) = (MILAN.chip.certificate(), MILAN.root.crl(&[], days(0, 1)).unwrap());
    for form in forms("CERTIFICATE", key.der()) {
        assert_eq!(Certificate::parse(&form).unwrap().der(), key.der());
    }
    for form in forms("X509 CRL", crl.der()) {
        assert_eq!(Crl::parse(&form).unwrap().der(), crl.der());
    }
}

#[test]
fn a_chain_is_several_blocks_or_concatenated_der() {
    let (key, signer) = (MILAN.chip.certificate(), MILAN.signer.certificate());
    for chain in [(key.to_pem() + &signer.to_pem()).into(), [key.der(), signer.der()].concat()] {
        let all = Certificate::parse_all(&chain).unwrap();
        assert!(all.iter().map(Certificate::der).eq([key.der(), signer.der()]));
        assert!(Certificate::parse(&chain).unwrap_err().to_string().contains("2 certificates"));
        assert!(Certificate::parse_all(&chain[..chain.len() - 40]).is_err());
    }
}

#[test]
fn unreadable_input_says_what_is_wrong() {
    let report = MILAN.evidence().report;
    let cases: [(&[u8], &str); 7] = [
        (b"\r\n", "it is empty"),
        (b"<html>", "not hex"),
        (b"-----BEGIN REPORT-----\nAAAA", "no END line"),
        (b"-----BEGIN A-----\n!\n-----END A-----\n", "PEM is damaged"),
        (&report.bytes()[..1000], "it has 1000 bytes"),
        (&[&report.bytes()[..], b"x"].concat(), "it has 1185 bytes"),
        (&vec![0; 2 << 20], "larger than 1 MiB"),
    ];
    for (input, reason) in cases {
        let message = Report::parse(input).unwrap_err().to_string();
        assert!(message.contains(reason), "{message}");
        assert!(Certificate::parse_all(input).is_err() && Crl::parse(input).is_err());
    }
    assert_eq!(hex_array(" 0xAB:cd\n").ok(), Some([0xab, 0xcd]));
    assert!(hex_array::<2>("abc").unwrap_err().to_string().contains("3 hex digits"));
}
