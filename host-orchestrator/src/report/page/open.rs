//! What is left open, and what became of each secret branch, address and latency.

use cfx_formats::finding::FindingKind;
use cfx_formats::leakage::Fate;
use cfx_formats::report::{OpenKind, Report};
use maud::{Markup, html};

use super::list;
use crate::leaks;

pub fn findings(report: &Report) -> Markup {
    let dependences =
        report.leakage.findings.iter().filter(|it| it.finding.kind != FindingKind::Repeat);
    let (closed, open): (Vec<_>, Vec<_>) = dependences.partition(|fate| fate.is_closed);
    html! {
        @for alike in report.open.chunk_by(|one, next| one.kind == next.kind) {
            @if let Some(first) = alike.first() { h3 { (heading(first.kind)) } }
            (list(Vec::from_iter(alike.iter().map(|item| item.detail.as_str()))))
        }
        h3 { "Secret branches, addresses and latencies" }
        (fates("open", &open))
        (fates("closed", &closed))
        @if open.is_empty() && closed.is_empty() { p { "None was seen." } }
        p.note { (report.leakage.scope) }
    }
}

fn fates(state: &str, fates: &[&Fate]) -> Markup {
    html! {
        @if !fates.is_empty() {
            details {
                summary { (fates.len()) " " (state) }
                table {
                    tr { th { "Kind" } th { "Place" } th { "Outcome" } }
                    @for Fate { finding, detail, .. } in fates {
                        tr {
                            td { (leaks::noun(finding.kind)) }
                            td { code { (finding.at) } @if let Some(name) = finding.at.function_name() { br; code { (name) } } }
                            td { (detail) }
                        }
                    }
                }
            }
        }
    }
}

fn heading(kind: OpenKind) -> &'static str {
    match kind {
        OpenKind::Repeat => "Blocks that still repeat",
        OpenKind::ExposedSecret => "Secrets that the host can read",
        OpenKind::UnmaskedStore => "Secret stores without a fresh mask",
        OpenKind::Dependence => "Cache and timing channels",
        OpenKind::UnhardenedProgram => "Programs that are not hardened",
        OpenKind::UnhardenedModule => "Modules that are not hardened",
        OpenKind::AnalyzerWarning => "Warnings of the analysis",
        OpenKind::UncomparedOutput => "Output that could not be compared",
        OpenKind::Boundary => "Beyond masking",
        OpenKind::UnprofiledPaths => "Paths that were not seen",
        OpenKind::Level => "The level of masking",
    }
}
