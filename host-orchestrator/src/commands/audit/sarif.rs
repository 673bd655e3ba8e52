//! An audit as a SARIF 2.1.0 log.

use std::env;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cfx_formats::audit::{Audit, Audited};
use cfx_formats::finding::{FindingKind, Frame, Stack};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};
use serde_json::{Value, json};

use crate::leaks;
use crate::terminal::counted;

const SCHEMA: &str =
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json";
/// A stack takes kilobytes, and the services that read logs limit their size.
const MOST_STACKS: usize = 3;
const SOURCE_ROOT: &str = "SRCROOT";

pub fn log(audit: &Audit, has_all_stacks: bool) -> Value {
    let places = Places { folder: env::current_dir().ok() };
    let most_stacks = if has_all_stacks { usize::MAX } else { MOST_STACKS };
    let notes =
        audit.warnings.iter().map(|it| json!({"level": "warning", "message": {"text": it}}));
    let mut run = json!({
        "tool": {"driver": {
            "name": "cfxctl",
            "version": env!("CARGO_PKG_VERSION"),
            "rules": FindingKind::ALL.map(rule),
        }},
        "invocations": [{
            "executionSuccessful": true,
            "toolExecutionNotifications": Vec::from_iter(notes),
        }],
        "results": Vec::from_iter(audit.findings.iter().map(|it| result(audit, it, &places, most_stacks))),
        "properties": {
            "subject": audit.subject,
            "passed": audit.passed,
            "bits": audit.bits,
            "secretBits": audit.secret_bits,
            "scope": audit.scope,
            "publicFindings": audit.public_findings,
        },
    });
    if let Some(folder) = &places.folder {
        let uri = format!("file://{}", escaped(&folder.join("")));
        run["originalUriBaseIds"] = json!({SOURCE_ROOT: {"uri": uri}});
    }
    json!({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]})
}

fn rule_id(kind: FindingKind) -> String {
    leaks::noun(kind).replace(' ', "-")
}

fn rule(kind: FindingKind) -> Value {
    let (fault, remedy) = match kind {
        FindingKind::Branch => {
            ("A secret decides a branch", "Compute both sides and select without a branch")
        }
        FindingKind::Address => {
            ("A secret decides the address of an access", "Touch the same memory for every secret")
        }
        FindingKind::Latency => (
            "A secret decides how long an instruction takes",
            "Use instructions whose time does not depend on their operands",
        ),
        FindingKind::Repeat => (
            "A store of a secret returns a memory block to an earlier ciphertext",
            "Give each such store a fresh mask",
        ),
    };
    let help = format!(
        "{remedy}, or run `cfxctl harden --channels {}`. If the value is public by design, mark it \
         with cfx_declassify or --public.",
        kind.channel()
    );
    json!({
        "id": rule_id(kind),
        "shortDescription": {"text": fault},
        "fullDescription": {"text": format!("{fault}, which the host can observe.")},
        "help": {"text": help},
        "defaultConfiguration": {"level": "error"},
        "properties": {"tags": ["security", "side-channel"]},
    })
}

fn result(
    audit: &Audit,
    Audited { finding, in_baseline }: &Audited,
    places: &Places,
    most_stacks: usize,
) -> Value {
    let at = &finding.at;
    let function = at.function_name().map(|name| format!(" in {name}")).unwrap_or_default();
    let message = format!(
        "A {} at {at}{function}, {}. On the observed paths it leaks at most {} bits.",
        leaks::noun(finding.kind),
        counted(finding.count, "time"),
        finding.bits.all
    );
    let stack = |Stack { count, callers }: &Stack| {
        let frames = [at].into_iter().chain(callers).map(
            |frame| json!({"location": places.location(frame), "module": frame.module_name()}),
        );
        json!({"message": {"text": counted(*count, "time")}, "frames": Vec::from_iter(frames)})
    };
    let mut result = json!({
        "ruleId": rule_id(finding.kind),
        "ruleIndex": FindingKind::ALL.iter().position(|kind| *kind == finding.kind),
        "level": if audit.passed || *in_baseline { "warning" } else { "error" },
        "message": {"text": plain(&message)},
        "locations": [places.location(at)],
        "stacks": Vec::from_iter(finding.stacks.iter().take(most_stacks).map(stack)),
        "fingerprints": {"cfx/v1": finding.fingerprint},
        "partialFingerprints": {"cfx/v1": finding.fingerprint},
        "occurrenceCount": finding.count.max(1),
        "properties": {"module": at.module, "bits": finding.bits},
    });
    if audit.baseline.is_some() {
        result["baselineState"] = json!(if *in_baseline { "unchanged" } else { "new" });
    }
    result
}

struct Places {
    /// Files under it get relative names, which a code host can find in its repository.
    folder: Option<PathBuf>,
}

impl Places {
    /// The source line if it is known, else the module.
    fn location(&self, frame: &Frame) -> Value {
        let address = json!({"absoluteAddress": frame.address, "name": frame.to_string()});
        let physical = match frame.file.as_ref().zip(frame.line.filter(|line| *line > 0)) {
            Some((file, line)) => json!({
                "artifactLocation": self.artifact(Path::new(file)),
                "region": {"startLine": line},
                "address": address,
            }),
            None => json!({"artifactLocation": self.artifact(&frame.module), "address": address}),
        };
        let mut location = json!({"physicalLocation": physical});
        if let Some(name) = frame.function_name() {
            location["logicalLocations"] = json!([{"name": name, "kind": "function"}]);
        }
        location
    }

    fn artifact(&self, path: &Path) -> Value {
        let path: PathBuf = path.components().collect();
        match self.folder.as_ref().and_then(|folder| path.strip_prefix(folder).ok()) {
            Some(within) => json!({"uri": escaped(within), "uriBaseId": SOURCE_ROOT}),
            None if path.is_absolute() => json!({"uri": format!("file://{}", escaped(&path))}),
            None => json!({"uri": escaped(&path)}),
        }
    }
}

/// As the path of a URI.
fn escaped(path: &Path) -> String {
    const ESCAPED: &AsciiSet =
        &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_').remove(b'~');
    percent_encode(path.as_os_str().as_bytes(), ESCAPED).to_string()
}

/// In a message, braces are placeholders and brackets are links.
fn plain(text: &str) -> String {
    text.replace('{', "{{").replace('}', "}}").replace('[', "\\[").replace(']', "\\]")
}
