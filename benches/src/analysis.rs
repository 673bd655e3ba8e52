//! The steady state of the taint analysis: crypto operations whose code it has met before.

use std::fs;
use std::time::Duration;

use anyhow::{Result, ensure};
use cfx_analyzer::{Session, Subject};
use cfx_formats::cost::Paired;
use cfx_formats::settings::Secrets;
use cfxctl::terminal::progress::Step;

use crate::crypto::OPERATIONS;
use crate::crypto::catalog::{Target, paper_target_count};
use crate::goal::{Goal, Unit, geometric_mean};
use crate::markdown;
use crate::results::Section;
use crate::targets::{Key, Prepared};
use crate::workshop::Workshop;

/// Of the original, in one run. With less, compiling rules and first page faults are much of the time.
const WORK: Duration = Duration::from_millis(30);

pub fn measure(workshop: &Workshop, targets: &[&'static Target]) -> Section {
    let step = Step::start("Timing the analysis");
    let (mut section, mut rows, mut ratios) = (Section::default(), Vec::new(), Vec::new());
    for target in targets {
        let seconds = section.keep(&format!("{target}, analysed"), time(workshop, target));
        ratios.extend(seconds.and_then(|it| it.ratio).map(|ratio| ratio.median));
        rows.push(markdown::paired(&target.to_string(), seconds.as_ref(), markdown::time));
    }
    step.finish();
    let (what, mean) = ("Taint analysis, geometric mean", geometric_mean(ratios.iter().copied()));
    let goal = Goal::at_most(what, 50.0, Unit::Times, mean);
    section.goals.push(goal.over(ratios.len(), paper_target_count()));
    section.text = format!(
        "### Taint analysis\n\n\
         One operation of the original program, from runs of as many as take it {} ms, and at \
         least one.\n\n{}",
        WORK.as_millis(),
        markdown::table(&["Target", "Original", "Analysed", "Ratio"], &rows)
    );
    section
}

fn time(workshop: &Workshop, target: &'static Target) -> Result<Paired> {
    let prepared = Prepared::new(workshop, target)?;
    let files = vec![workshop.path(&target.key_file(Key::Production))];
    let (secrets, folder) = (Secrets { files, ..Secrets::default() }, workshop.path("session"));
    let _ = fs::remove_dir_all(&folder);
    let session = Session::create(&folder, &folder, &secrets, &[], Subject::Original)?;
    let (program, operations) =
        (workshop.path(target.program), prepared.operations_in(WORK, 1, OPERATIONS));
    let seconds = prepared.race(operations, Duration::ZERO, || session.command(&program))?;
    let repeats = session.finish("/".as_ref())?.repeats;
    ensure!(repeats.secret_stores > 0, "the analysis followed no secret");
    Ok(seconds)
}
