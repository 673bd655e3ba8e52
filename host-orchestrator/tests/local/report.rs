//! The HTML page, `cfxctl report`, and what a report says has changed.

use cfx_formats::document::Document;
use cfx_formats::report::{Changes, Images, Report};
use cfx_formats::timeline::Timeline;

use crate::harness::{Sandbox, text};

const MIXER: &str = "--secret-file key1 -- ./mixer key1";

#[test]
fn the_page_shows_the_run_and_what_changed() {
    let sandbox = Sandbox::with_mixer();
    let first = sandbox.harden(MIXER);
    assert_eq!(first.changes, None);
    let has_repeat = |timeline: &Timeline| timeline.rows.concat().contains(Timeline::REPEATED);
    let (before, after) = (&first.verification.before, first.verification.after.as_ref().unwrap());
    assert!(has_repeat(&before.timeline));
    assert_eq!(has_repeat(&after.timeline), after.repeating_stores > 0);
    for module in &first.modules {
        assert_eq!(
            module.functions.iter().map(|it| it.secret_stores).sum::<u64>(),
            module.secret_stores
        );
    }
    assert!(first.verification.cost.iter().any(|it| it.original > 0.0 && it.hardened > 0.0));

    let page = text(&sandbox.read("out/report.html"));
    assert_eq!(text(&sandbox.run(0, "cfxctl report out --html").stdout), page);
    assert_eq!(sandbox.run(0, "cfxctl report out --json").stdout, sandbox.read("out/report.json"));
    assert!(text(&sandbox.run(0, "cfxctl report out").stdout).contains("mixer: protected\n"));
    let mut rest = page.as_str();
    for part in [
        "<h1>protected</h1>",
        "unmasked through system-call buffers",
        "<svg",
        "<svg",
        "<code>absorb",
        "Left open",
        "Cost",
        "no earlier one",
    ] {
        rest = rest.split_once(part).unwrap_or_else(|| panic!("{part} in {page}")).1;
    }
    for loader in ["<script", "<link", "src=", "href=", "url(", "@import", "Simulated"] {
        assert!(!page.contains(loader), "{loader}");
    }

    let Changes { since, differences } =
        sandbox.harden(&format!("--level max {MIXER}")).changes.unwrap();
    assert_eq!(since, first.created_at);
    assert_eq!(
        differences[0],
        "the masking is now level max, weyl masks (before: level enhanced, weyl masks)"
    );
    assert!(text(&sandbox.read("out/report.html")).contains(&differences[0]));
}

#[test]
fn names_stay_text_in_the_page_and_on_the_terminal() {
    let sandbox = Sandbox::with_mixer();
    let name = || "\"><script>\x1b[2J".to_owned();
    let images = Some(Images { name: name(), original_id: name(), hardened_id: name() });
    let changes = Some(Changes { since: u64::MAX, differences: vec![name()] });
    let mut report =
        Report { subject: name(), simulated: true, images, changes, ..sandbox.harden(MIXER) };
    report.open.iter_mut().for_each(|item| item.detail = name());
    report.verification.before.timeline.rows.push(name());
    for module in &mut report.modules {
        module.path = name().into();
        module.functions.iter_mut().for_each(|function| function.name = Some(name()));
    }
    sandbox.write("out/report.json", report.to_json().unwrap());

    let page = text(&sandbox.run(0, "cfxctl report out --html").stdout);
    assert!(page.contains("&quot;&gt;&lt;script&gt;") && !page.contains("<script"));
    assert!(page.find("Simulated").unwrap() < page.find("<main>").unwrap());
    let summary = text(&sandbox.run(0, "cfxctl report out").stdout);
    assert!(summary.contains(r"<script>\u{1b}[2J") && !summary.contains('\x1b'), "{summary}");
}

#[test]
fn a_folder_without_a_report_is_refused() {
    let message = text(&Sandbox::new().run(2, "cfxctl report .").stderr);
    assert!(message.contains("has no report; name a folder"), "{message}");
}
