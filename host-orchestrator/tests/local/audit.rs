//! `cfxctl audit`: what it finds, how it names it, and when it lets a run pass.

use cfx_formats::audit::{Audit, Audited};
use cfx_formats::document::Document;
use cfx_formats::finding::FindingKind::{self, Address, Branch, Latency, Repeat};
use cfx_formats::finding::{Finding, Frame};
use serde_json::Value;

use crate::harness::{Sandbox, text};

const SOURCE: &str = include_str!("programs/steered.c");
const STEERING: &str = "--channels cache,timing";

impl Sandbox {
    pub fn with_steered() -> Self {
        let sandbox = Self::new();
        sandbox.compile("programs/steered");
        sandbox
    }

    #[track_caller]
    pub fn audit(&self, status: i32, arguments: &str) -> Audit {
        let line = format!("cfxctl audit --format json --secret-file key1 {arguments}");
        Audit::from_json(&self.run(status, &line).stdout).unwrap()
    }
}

fn line_of(comment: &str) -> Option<u32> {
    SOURCE.lines().zip(1..).find(|(line, _)| line.ends_with(comment)).map(|(_, number)| number)
}

#[track_caller]
fn only<'a>(audit: &'a Audit, kind: FindingKind, function: &str) -> &'a Finding {
    let all = audit.findings.iter().map(|it| &it.finding);
    let found = all.filter(|it| it.kind == kind && it.at.symbol.as_deref() == Some(function));
    let [finding] = Vec::from_iter(found)[..] else { panic!("{function}: {audit:#?}") };
    finding
}

fn names(frames: &[Frame]) -> Vec<&str> {
    frames.iter().filter_map(|frame| frame.symbol.as_deref()).collect()
}

#[test]
fn each_kind_is_found_with_its_line_stack_and_count() {
    let sandbox = Sandbox::with_steered();
    let audit = sandbox.audit(1, "-- ./steered key1 cipher encode decide divide flip");
    for (kind, function, comment, count) in [
        (Address, "substitute", "the look-up", 6),
        (Branch, "decide", "the branch", 2),
        (Latency, "divide", "the division", 1),
        (Repeat, "flip", "the store", 6),
    ] {
        let finding = only(&audit, kind, function);
        assert_eq!((finding.at.line, finding.count), (line_of(comment), count), "{finding:#?}");
        assert!(finding.at.file.as_ref().unwrap().ends_with("/steered.c"));
        assert!(finding.at.module.ends_with("steered"));
        assert!(names(&finding.stacks[0].callers).contains(&"main"), "{finding:#?}");
    }
    let look_up = only(&audit, Address, "substitute");
    assert_eq!(look_up.at.inlined, ["entry"]);
    let stacks = look_up.stacks.iter().map(|stack| (names(&stack.callers)[0], stack.count));
    assert_eq!(Vec::from_iter(stacks), [("cipher", 4), ("encode", 2)]);
    // Six bytes pick among 16 lines, or 17 if the table is not aligned.
    assert!((24.0..24.6).contains(&look_up.bits.trace), "{look_up:#?}");
    assert!(look_up.bits.time < look_up.bits.access && look_up.bits.page <= 6.0);
    assert_eq!(only(&audit, Branch, "decide").bits.page, 2.0);
    assert_eq!(audit.secret_bits, Some(128));
    assert!(audit.bits.all <= 128.0 && audit.scope.contains("observed paths only"));

    let clean = sandbox.audit(0, "-- ./steered key1 release cipher decide divide flip");
    assert!(clean.passed && clean.findings.is_empty() && clean.bits.all == 0.0, "{clean:#?}");
}

#[test]
fn a_stripped_program_is_named_by_its_debug_file_or_else_its_unwind_entries() {
    let sandbox = Sandbox::with_steered();
    let command = format!("{STEERING} -- ./steered key1 cipher");
    let whole = sandbox.audit(1, &command).findings.remove(0).finding.at;
    sandbox.shell(
        0,
        "objcopy --only-keep-debug --compress-debug-sections steered steered.debug &&
         strip steered && objcopy --add-gnu-debuglink=steered.debug steered",
    );
    assert_eq!(sandbox.audit(1, &command).findings[0].finding.at, whole);

    sandbox.write("steered.debug", "damaged");
    let bare = Frame { symbol: None, inlined: Vec::new(), file: None, line: None, ..whole };
    assert_eq!(sandbox.audit(1, &command).findings[0].finding.at, bare);
    let function = bare.function_name().unwrap();
    assert_eq!(sandbox.audit(0, &format!("--public {function} {command}")).public_findings, 1);

    sandbox.compile_with("cc", "programs/steered", "-static -s -o steered");
    let Frame { address, function, .. } = sandbox.audit(1, &command).findings[0].finding.at;
    assert_eq!(address - function.unwrap(), bare.address - bare.function.unwrap());
}

#[test]
fn a_public_caller_hides_only_what_it_calls() {
    let sandbox = Sandbox::with_steered();
    let audit = |status, options: &str, words: &str| {
        sandbox.audit(status, &format!("{STEERING} {options} -- ./steered key1 {words}"))
    };
    let partly = audit(1, "--public encode --public absent", "cipher encode");
    let finding = only(&partly, Address, "substitute");
    assert_eq!((finding.count, finding.stacks.len(), partly.public_findings), (4, 1, 0));
    assert!(matches!(&partly.warnings[..], [only] if only.contains("`absent` matches no")));

    for pattern in ["encode".into(), "./steered".into(), finding.at.to_string()] {
        let wholly = audit(0, &format!("--public {pattern}"), "encode");
        assert_eq!((wholly.findings.len(), wholly.public_findings), (0, 1), "{pattern}");
    }
}

#[test]
fn a_baseline_survives_a_rebuild_and_a_threshold_holds_for_all_new_findings_together() {
    let sandbox = Sandbox::with_steered();
    let audit = |status, options: &str, words: &str| {
        sandbox.audit(status, &format!("{STEERING} {options} -- ./steered key1 {words}"))
    };
    let first = audit(0, "--write-baseline known.json", "cipher");
    let as_edited = format!("\u{feff}{}", text(&sandbox.read("known.json")).replace('\n', "\r\n"));
    sandbox.write("known.json", as_edited);
    sandbox.compile_with("cc", "programs/steered", "-DREBUILT -fno-toplevel-reorder -o steered");
    let second = audit(0, "--baseline known.json", "cipher");
    assert_ne!(first.findings[0].finding.at.address, second.findings[0].finding.at.address);
    assert!(second.findings[0].in_baseline);

    // The branch gives 2 bits, and the division 10.
    let more = audit(1, "--baseline known.json --threshold 11", "cipher decide divide");
    assert_eq!(more.findings.iter().filter(|it| !it.in_baseline).count(), 2);
    let fewer = audit(0, "--baseline known.json --threshold 12", "decide divide");
    assert_eq!(fewer.baseline.unwrap().absent, [first.findings[0].finding.fingerprint.clone()]);
}

#[test]
fn a_baseline_accepts_any_repeating_store_of_a_function_that_had_one() {
    let sandbox = Sandbox::with_steered();
    let mut known = sandbox.audit(1, "-- ./steered key1 flip");
    for (symbol, status) in [("flip", 0), ("other", 1)] {
        for Audited { finding, .. } in &mut known.findings {
            (finding.fingerprint, finding.at.symbol) = ("another".into(), Some(symbol.into()));
        }
        sandbox.write("known.json", known.to_json().unwrap());
        sandbox.audit(status, "--baseline known.json -- ./steered key1 flip");
    }
}

#[test]
fn text_and_sarif_say_the_same() {
    let sandbox = Sandbox::with_steered();
    let audit = "cfxctl audit --secret-file key1";
    let printed = sandbox.run(1, &format!("{audit} -- ./steered key1 cipher")).stdout;
    let line = line_of("the look-up").unwrap();
    for part in ["substitute in /", "secret address, 4 times", &format!("steered.c:{line})")] {
        assert!(text(&printed).contains(part), "{}", text(&printed));
    }
    assert!(text(&printed).contains("from cipher (steered.c:"), "{}", text(&printed));

    sandbox.run(1, &format!("{audit} --json --output known.json -- ./steered key1 cipher"));
    let options = format!("{STEERING} --format sarif --baseline known.json");
    let printed = sandbox.run(1, &format!("{audit} {options} -- ./steered key1 cipher decide"));
    let log: Value = serde_json::from_slice(&printed.stdout).unwrap();
    let (run, results) = (&log["runs"][0], log["runs"][0]["results"].as_array().unwrap());
    assert_eq!((log["version"].as_str(), results.len()), (Some("2.1.0"), 2));
    for (rule, state, comment) in
        [("secret-address", "unchanged", "the look-up"), ("secret-branch", "new", "the branch")]
    {
        let result = results.iter().find(|result| result["ruleId"] == rule).unwrap();
        let index = result["ruleIndex"].as_u64().unwrap() as usize;
        assert_eq!(run["tool"]["driver"]["rules"][index]["id"], rule);
        assert_eq!(result["baselineState"], state);
        let region = &result["locations"][0]["physicalLocation"]["region"];
        assert_eq!(region["startLine"], line_of(comment).unwrap());
        assert!(result["stacks"][0]["frames"].as_array().unwrap().len() > 1);
    }
}

#[test]
fn a_run_that_shows_nothing_or_bad_input_is_refused() {
    let sandbox = Sandbox::with_steered();
    sandbox.write("kept", "mine");
    sandbox.shell(0, "printf '#!/bin/sh\\n' > script; chmod +x script");
    for (arguments, message) in [
        ("--output kept -- ./steered key1 cipher", "handled no secret"),
        ("--secret-file key2 -- ./steered key1 cipher", "never read the secret"),
        ("--secret-file key1 -- ./steered key1 fail", "exited with status 3"),
        ("--baseline absent -- true", "--write-baseline makes one"),
        ("--baseline key1 -- true", "not a cfx report of an audit"),
        ("--output absent/report -- true", "cannot write absent/report"),
        ("--threshold -1 -- true", "0 or more"),
        ("--threshold inf -- true", "0 or more"),
        ("--format xml -- true", "text, json, sarif"),
        ("--public '' -- true", "expected a function"),
        ("-- ./script", "put its interpreter before it"),
        ("-- ./key1", "not an ELF file"),
        ("", "<PROGRAM>"),
    ] {
        let output = sandbox.run(2, &format!("cfxctl audit {arguments}"));
        assert!(text(&output.stderr).contains(message), "{arguments}: {}", text(&output.stderr));
        assert!(output.stdout.is_empty());
    }
    assert_eq!(sandbox.read("kept"), b"mine");
}
