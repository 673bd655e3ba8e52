//! The steady state of the taint analysis: crypto operations whose code it has met before.

use std::fs;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};
use cfx_analyzer::{Session, Subject};
use cfx_formats::cost::Paired;
use cfx_formats::settings::Secrets;
use cfxctl::terminal::progress::Step;

use crate::crypto::OPERATIONS;
use crate::crypto::catalog::{Target, paper_target_count};
use crate::goal::{Goal, median_ratio};
use crate::results::Section;
use crate::targets::{self, Key, Prepared};
use crate::workshop::Workshop;
use crate::{markdown, threads};

/// Of the original, in one run. With less, compiling rules and first page faults are much of the time.
const WORK: Duration = Duration::from_millis(30);

pub struct Threaded {
    pub name: &'static str,
    /// For `targets/threads.c`.
    arguments: &'static str,
}

pub static THREADED: [Threaded; 2] = [
    Threaded { name: "threads/apart", arguments: "apart 2 1500000" },
    Threaded { name: "threads/handed", arguments: "handed 16384 3000000" },
];

pub fn measure(
    workshop: &Workshop,
    targets: &[&'static Target],
    threaded: &[&Threaded],
) -> Section {
    let step = Step::start("Timing the analysis");
    let (mut section, mut rows) = (Section::default(), Vec::new());
    let mut record = |name: String, seconds| {
        let seconds = section.keep(&format!("{name}, analysed"), seconds);
        rows.push(markdown::paired(&name, seconds.as_ref(), markdown::time));
        Some((name, median_ratio(seconds)?))
    };
    let alone = targets.iter().filter_map(|it| record(it.to_string(), time(workshop, it)));
    let alone = Vec::from_iter(alone);
    let together = threaded
        .iter()
        .filter_map(|it| record(it.name.into(), time_threads(workshop, it.arguments)));
    let together = Vec::from_iter(together);
    step.finish();
    section.goals = vec![
        Goal::mean("Taint analysis", 25.0, &alone, paper_target_count()),
        Goal::mean("Taint analysis with threads", 50.0, &together, THREADED.len()),
    ];
    section.text = format!(
        "### Taint analysis\n\n\
         One operation of the original program, from runs of as many as take it {} ms, and at \
         least one. With threads, all of the work.\n\n{}",
        WORK.as_millis(),
        markdown::table(&["Target", "Original", "Analysed", "Ratio"], &rows)
    );
    section
}

fn time(workshop: &Workshop, target: &'static Target) -> Result<Paired> {
    let prepared = Prepared::new(workshop, target)?;
    let (program, operations) =
        (workshop.path(target.program), prepared.operations_in(WORK, 1, OPERATIONS));
    in_session(workshop, &target.key_file(Key::Production), |session| {
        prepared.race(operations, Duration::ZERO, || session.command(&program))
    })
}

fn time_threads(workshop: &Workshop, arguments: &str) -> Result<Paired> {
    threads::prepare(workshop)?;
    let (program, arguments) = (workshop.path("threads"), format!("threads.key {arguments}"));
    in_session(workshop, "threads.key", |session| {
        targets::race(Duration::ZERO, |is_analysed| {
            let command =
                if is_analysed { session.command(&program) } else { Command::new(&program) };
            targets::time(workshop, command, &arguments)
        })
    })
}

fn in_session(
    workshop: &Workshop,
    key_file: &str,
    race: impl Fn(&Session) -> Result<Paired>,
) -> Result<Paired> {
    let files = vec![workshop.path(key_file)];
    let (secrets, folder) = (Secrets { files, ..Secrets::default() }, workshop.path("session"));
    let _ = fs::remove_dir_all(&folder);
    let session = Session::create(&folder, &folder, &secrets, &[], Subject::Original)?;
    let seconds = race(&session)?;
    let repeats = session.finish("/".as_ref())?.repeats;
    ensure!(repeats.secret_stores > 0, "the analysis followed no secret");
    Ok(seconds)
}
