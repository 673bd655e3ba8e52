//! One of the programs in `benches/targets/channels/`, and the checks of its hardened builds.

use std::time::Instant;

use cfx_formats::document::Document;
use cfx_formats::leakage::Fate;
use cfx_formats::report::{Report, Verdict};

use crate::harness::{Sandbox, text};
use crate::trace::{self, Step};
use crate::tracee::Tracee;

const ANALYSIS_SEED: u64 = 1;
const TRACE_SEED: u64 = 2;
const OUTPUT_SEED: u64 = 3;

/// How many secrets each check gets.
#[derive(Clone, Copy)]
pub struct Effort {
    pub analysed: usize,
    /// Besides the secrets of all zeros and all ones.
    pub traced: usize,
    pub compared: usize,
}

pub struct Program {
    sandbox: Sandbox,
    name: &'static str,
    targets: &'static [&'static str],
    effort: Effort,
}

impl Program {
    pub fn new(name: &'static str, targets: &'static [&'static str], effort: Effort) -> Self {
        let sandbox = Sandbox::new();
        let source = format!("../../../benches/targets/channels/{name}");
        sandbox.compile_with("cc", &source, &format!("-o {name}"));
        Self { sandbox, name, targets, effort }
    }

    /// The controls: the original and a build with masking alone show the secret.
    pub fn assert_open_without_channels(&self) {
        self.harden("masked", "");
        for folder in [".", "masked/bin"] {
            for target in self.targets {
                let secret = self.secrets(target, TRACE_SEED, 1);
                let itself = self.difference_among(folder, target, [&secret[..]; 2].into_iter());
                assert_eq!(itself, None, "{folder}: runs differ by more than their secrets");
                assert!(self.difference(folder, target).is_some(), "{folder}: {target}");
            }
        }
    }

    pub fn assert_closed_by(&self, options: &str) {
        let report = self.harden_and_compare(options);
        self.assert_identical_traces(&open_findings(&report));
        assert_all_closed(&report);
    }

    pub fn assert_reported_closed_by(&self, options: &str) {
        assert_all_closed(&self.harden_and_compare(options));
    }

    /// Whatever stays open, results have to be right, and traces may differ only if the report says so.
    pub fn assert_closed_or_reported(&self, options: &str) {
        let open = open_findings(&self.harden_and_compare(options));
        match open.is_empty() {
            true => self.assert_identical_traces(&open),
            false => println!("{}: {open:#?}", self.name),
        }
    }

    fn assert_identical_traces(&self, open: &[String]) {
        for target in self.targets {
            if let Some(difference) = self.difference("closed/bin", target) {
                panic!("{}: {difference}\nopen: {open:#?}", self.name);
            }
        }
    }

    /// One run analyses all targets.
    fn harden(&self, folder: &str, options: &str) -> Report {
        let (mut files, mut arguments) = (String::new(), String::new());
        for (number, target) in self.targets.iter().enumerate() {
            let secrets = self.secrets(target, ANALYSIS_SEED, self.effort.analysed);
            self.sandbox.write(&format!("analysed{number}"), secrets);
            files += &format!(" --secret-file analysed{number}");
            arguments += &format!(" {target} analysed{number}");
        }
        let line = format!(
            "cfxctl harden --json --out {folder} {options}{files} -- ./{} run{arguments}",
            self.name
        );
        let started = Instant::now();
        let report = Report::from_json(&self.sandbox.run(0, &line).stdout).unwrap();
        println!("{}: hardened with [{options}] in {:.1?}", self.name, started.elapsed());
        report
    }

    fn harden_and_compare(&self, options: &str) -> Report {
        let report = self.harden("closed", options);
        for target in self.targets {
            self.sandbox.write("many", self.secrets(target, OUTPUT_SEED, self.effort.compared));
            let [original, hardened] = [".", "closed/bin"].map(|it| format!("{it}/{}", self.name));
            let output =
                |program| self.sandbox.run(0, &format!("{program} run {target} many")).stdout;
            assert_eq!(text(&output(hardened)), text(&output(original)), "{target}");
        }
        report
    }

    fn secrets(&self, target: &str, seed: u64, count: usize) -> Vec<u8> {
        self.sandbox.run(0, &format!("./{} secrets {target} {seed} {count}", self.name)).stdout
    }

    fn difference(&self, folder: &str, target: &str) -> Option<String> {
        let secrets = self.secrets(target, TRACE_SEED, self.effort.traced);
        let length = secrets.len() / self.effort.traced;
        let extremes = [vec![0; length], vec![0xff; length]];
        let secrets = secrets.chunks(length).chain(extremes.iter().map(Vec::as_slice));
        self.difference_among(folder, target, secrets)
    }

    /// Each secret gets a process of its own, so that all start with the same masks.
    fn difference_among<'a>(
        &self,
        folder: &str,
        target: &str,
        mut secrets: impl Iterator<Item = &'a [u8]>,
    ) -> Option<String> {
        let start = |secret: &[u8]| {
            self.sandbox.write("traced", secret);
            Tracee::start(
                self.sandbox.command(&format!("{folder}/{} run {target} traced", self.name)),
            )
        };
        let (first, started) = (secrets.next().unwrap(), Instant::now());
        let expected = trace::record(&start(first));
        println!("{folder}: {target}: {} steps in {:.1?}", expected.len(), started.elapsed());
        secrets.find_map(|secret| {
            let tracee = start(secret);
            let (number, found) = trace::first_departure(&tracee, &expected)?;
            let show = |step| self.describe(folder, &tracee, step);
            Some(format!(
                "{target} differs at step {number} of {}, after {}\n{}: {}\n{}: {}",
                expected.len(),
                show(expected.get(number.wrapping_sub(1))),
                hex::encode(first),
                show(expected.get(number)),
                hex::encode(secret),
                show(found.as_ref()),
            ))
        })
    }

    fn describe(&self, folder: &str, tracee: &Tracee, step: Option<&Step>) -> String {
        let Some(Step { address, lines }) = step else { return "a marker".into() };
        let original = folder.strip_suffix("/bin").map(|build| {
            let line = format!("cfxctl locate {build} --pid {} {address:#x}", tracee.id());
            let output = self.sandbox.command(&line).output().unwrap();
            text(&[output.stdout, output.stderr].concat())
        });
        format!("{address:#x}, lines {lines:x?} {}", original.unwrap_or_default().trim())
    }
}

fn open_findings(report: &Report) -> Vec<String> {
    let describe = |Fate { finding, detail, .. }: &Fate| {
        format!("{:?} at {}: {detail}", finding.kind, finding.at)
    };
    report.leakage.findings.iter().filter(|fate| !fate.is_closed).map(describe).collect()
}

fn assert_all_closed(report: &Report) {
    let open = open_findings(report);
    assert!(open.is_empty(), "{}, {:?}: {open:#?}", report.subject, report.masking);
    assert_eq!(report.verification.verdict, Verdict::Protected);
}
