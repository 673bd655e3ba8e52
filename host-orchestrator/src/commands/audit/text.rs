//! An audit for a person: by function, the worst first.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use cfx_formats::audit::Audit;
use cfx_formats::finding::{Bounds, Finding, FindingKind, Frame};

use crate::leaks::bounds::Tally;
use crate::leaks::{self, number_of};
use crate::report::summary::row;
use crate::terminal::counted;

/// With more findings, a function gets one line for each kind.
const MOST_LISTED: usize = 40;
const MOST_FUNCTIONS: usize = 15;
const MOST_CALLERS: usize = 8;

pub fn report(audit: &Audit, is_complete: bool) -> String {
    let listed = audit.findings.iter().filter(|it| is_complete || !it.in_baseline);
    let listed = Vec::from_iter(listed.map(|it| &it.finding));
    let is_itemized = is_complete || listed.len() <= MOST_LISTED;
    let hint = common_caller(&listed);
    let mut functions = BTreeMap::<_, Vec<&Finding>>::new();
    for finding in listed {
        functions.entry((&finding.at.module, finding.at.function)).or_default().push(finding);
    }
    let mut functions = Vec::from_iter(functions.into_values());
    // Masking closes repeats at little cost, so the functions that have nothing else come last.
    let weight = |findings: &[&Finding]| {
        let steering = findings.iter().copied().filter(|it| it.kind != FindingKind::Repeat);
        let has_any = steering.clone().next().is_some();
        let bits = [Tally::of(steering), Tally::of(findings.iter().copied())];
        (has_any, bits.map(|tally| tally.bounds(None).all as u64))
    };
    functions.sort_by_cached_key(|findings| Reverse(weight(findings)));

    let shown = if is_itemized { functions.len() } else { MOST_FUNCTIONS.min(functions.len()) };
    let mut text = String::new();
    for findings in &functions[..shown] {
        text += &function(findings, is_itemized, is_complete);
    }
    if let rest @ [_, ..] = &functions[shown..] {
        let functions = counted(rest.len() as u64, "more function");
        text += &format!("{functions}, with {}\n", kinds(rest.iter().flatten().copied()));
    }
    if !is_itemized {
        text += "For every instruction and stack, give --all.\n";
        text += &(hint.unwrap_or_default() + "\n");
    }
    text + &totals(audit)
}

fn function(findings: &[&Finding], is_itemized: bool, is_complete: bool) -> String {
    let at = &findings[0].at;
    let name = at.function_name().unwrap_or_else(|| "code outside known functions".into());
    let mut text = format!("{name} in {}\n", at.module.display());
    let groups: Vec<Vec<&Finding>> = match is_itemized {
        true => findings.iter().map(|finding| vec![*finding]).collect(),
        false => (FindingKind::ALL.iter())
            .map(|kind| findings.iter().copied().filter(|it| it.kind == *kind).collect())
            .collect(),
    };
    for alike in &groups {
        let Some(busiest) = alike.iter().rev().max_by_key(|it| it.count) else { continue };
        let count = alike.iter().map(|it| it.count).fold(0, u64::saturating_add);
        let what = match alike.len() {
            1 => format!("{}, {}, at", leaks::noun(busiest.kind), counted(count, "time")),
            many => format!("{}, {count} times, most at", number_of(many, busiest.kind)),
        };
        let inlined = busiest.at.inlined.first().map(|name| format!(", in inlined {name}"));
        let (place, inlined) = (&busiest.at, inlined.unwrap_or_default());
        text += &format!("  {what} {place}{}{inlined}\n", source(place, true));
    }
    let mut stacks = Vec::<(&[Frame], u64)>::new();
    for stack in findings.iter().flat_map(|finding| &finding.stacks) {
        match stacks.iter_mut().find(|(callers, _)| *callers == stack.callers) {
            Some((_, count)) => *count = count.saturating_add(stack.count),
            None => stacks.push((&stack.callers, stack.count)),
        }
    }
    stacks.retain(|(callers, _)| !callers.is_empty());
    stacks.sort_by_key(|(_, count)| Reverse(*count));
    let others = if is_complete { 0 } else { stacks.len().saturating_sub(1) };
    for (callers, count) in &stacks[..stacks.len() - others] {
        let times = if is_complete { format!(" ({})", counted(*count, "time")) } else { "".into() };
        text += &format!("  called from {}{times}\n", chain(callers, is_complete));
    }
    if others > 0 {
        text += &format!("  and through {}\n", counted(others as u64, "other stack"));
    }
    text + "\n"
}

/// In short, it is the first caller and then those that have names, which a reader can mark public.
fn chain(callers: &[Frame], is_complete: bool) -> String {
    let name = |frame: &Frame| match &frame.symbol {
        Some(symbol) => format!("{symbol}{}", source(frame, false)),
        None => frame.to_string(),
    };
    if is_complete {
        return Vec::from_iter(callers.iter().map(name)).join(" < ");
    }
    let own = callers.iter().take_while(|it| !it.symbol.as_ref().is_some_and(|it| is_start_up(it)));
    let own = Vec::from_iter(own);
    let own = if own.is_empty() { vec![&callers[0]] } else { own };
    let mut names = Vec::from_iter(own.iter().enumerate().map(|(depth, frame)| {
        if depth == 0 || frame.symbol.is_some() { name(frame) } else { "...".into() }
    }));
    names.dedup();
    if names.len() > MOST_CALLERS {
        names.splice(MOST_CALLERS - 2..names.len() - 2, ["...".into()]);
        names.dedup();
    }
    names.join(" < ")
}

fn is_start_up(symbol: &str) -> bool {
    symbol.starts_with("__libc_start_")
}

/// Names the innermost of the functions that have the most under them. Many findings often have one
/// cause, such as the parsing of a key file.
fn common_caller(findings: &[&Finding]) -> Option<String> {
    let steering = Vec::from_iter(findings.iter().filter(|it| it.kind != FindingKind::Repeat));
    // How many findings each function has under it, and the sum of its distances from them.
    let mut callers = BTreeMap::<&str, (usize, Reverse<usize>)>::new();
    for stack in steering.iter().filter_map(|finding| finding.stacks.first()) {
        let names = stack.callers.iter().filter_map(|frame| frame.symbol.as_deref());
        let names = names.take_while(|name| *name != "main" && !is_start_up(name));
        for (name, distance) in BTreeMap::from_iter(names.zip(0..)) {
            let (count, Reverse(distances)) = callers.entry(name).or_default();
            (*count, *distances) = (*count + 1, *distances + distance);
        }
    }
    let (name, (count, _)) = callers.into_iter().max_by_key(|(_, rank)| *rank)?;
    let all = steering.len();
    (count * 2 > all && count > MOST_LISTED / 2).then(|| {
        format!(
            "Of {all} secret branches, addresses and latencies, {count} run mostly under {name}.\n\
             If what that shows is public by design, give --public {}.\n",
            crate::terminal::quoted(name)
        )
    })
}

fn source(frame: &Frame, with_folder: bool) -> String {
    let Some((file, line)) = frame.file.as_deref().zip(frame.line) else { return String::new() };
    let name = if with_folder { file } else { file.rsplit('/').next().unwrap_or(file) };
    format!(" ({name}:{line})")
}

fn kinds<'a>(findings: impl Iterator<Item = &'a Finding> + Clone) -> String {
    let counts =
        FindingKind::ALL.map(|kind| (findings.clone().filter(|it| it.kind == kind).count(), kind));
    let present = counts.into_iter().filter(|(count, _)| *count > 0);
    Vec::from_iter(present.map(|(count, kind)| number_of(count, kind))).join(", ")
}

fn totals(audit: &Audit) -> String {
    let mut text = format!("{}: {}\n", audit.subject, outcome(audit));
    if !audit.findings.is_empty() {
        text += &row("found", &kinds(audit.findings.iter().map(|it| &it.finding)));
    }
    if audit.public_findings > 0 {
        text += &row("marked public", &format!("{}, not listed", audit.public_findings));
    }
    if let Some(baseline) = &audit.baseline {
        let known = audit.findings.iter().filter(|it| it.in_baseline).count();
        let gone = baseline.absent.len();
        text += &row("in the baseline", &format!("{known} of these, and {gone} that are gone"));
    }
    if let Some(bits) = audit.secret_bits {
        text += &row("secret bits that entered", &bits.to_string());
    }
    let Bounds { access, trace, time, page, ciphertext, all } = audit.bits;
    let observers = format!(
        "access {access}, trace {trace}, time {time}, page {page}, ciphertext {ciphertext}; \
         together {all}"
    );
    text += &row("bits leaked, at most", &observers);
    text += &format!("{}\n", audit.scope);
    text.extend(audit.warnings.iter().map(|warning| format!("Warning: {warning}\n")));
    text
}

pub fn outcome(audit: &Audit) -> String {
    let (noun, bits) = match &audit.baseline {
        Some(baseline) => ("new finding", baseline.new_bits.all),
        None => ("finding", audit.bits.all),
    };
    let threshold = audit.tolerance.threshold;
    match audit.findings.iter().filter(|it| !it.in_baseline).count() as u64 {
        0 => format!("no {noun}s"),
        count if threshold.is_zero() => counted(count, noun),
        count => {
            let side = if threshold.admits(bits) { "within" } else { "above" };
            let findings = counted(count, noun);
            format!("{findings}, whose bound of {bits} is {side} the threshold of {threshold}")
        }
    }
}
