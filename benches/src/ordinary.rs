//! Debian's programs that are no crypto, each analysed on a small input and timed on another.

use anyhow::Result;
use cfxctl::terminal::progress::Step;

use crate::commands::{HEADINGS, harden_without_secrets, time};
use crate::goal::{Goal, median_ratio};
use crate::markdown;
use crate::results::Section;
use crate::workshop::{Workshop, in_parallel};

pub struct Program {
    /// In `/usr/bin`.
    pub name: &'static str,
    /// With `INPUT` for the input's path.
    arguments: &'static str,
    input: fn(usize) -> String,
    /// The rows of the analysed input, and of the timed one.
    rows: [usize; 2],
}

const fn on_records(name: &'static str, arguments: &'static str, rows: [usize; 2]) -> Program {
    Program { name, arguments, input: records, rows }
}

/// The slowest to harden come first, so that the processors finish together.
pub static PROGRAMS: [Program; 8] = [
    on_records("python3", "-I -m json.tool --json-lines --sort-keys INPUT", [100, 18_000]),
    on_records("perl", "tally.pl INPUT", [500, 60_000]),
    Program {
        name: "sqlite3",
        arguments: "-bail -init INPUT :memory: .quit",
        input: queries,
        rows: [1000, 50_000],
    },
    on_records("mawk", "-f tally.awk INPUT", [500, 100_000]),
    on_records("sed", r"-E s/([a-z]+)a([st])/\2\U\1/g;/7,/d INPUT", [200, 40_000]),
    on_records("sort", "--parallel=1 -k4,5 -k2n INPUT", [1000, 200_000]),
    on_records("xz", "-c -T1 INPUT", [500, 8000]),
    on_records("zstd", "-c -12 --single-thread --no-asyncio INPUT", [3000, 50_000]),
];

const SCRIPTS: [(&str, &str); 2] = [
    ("tally.awk", include_str!("../inputs/tally.awk")),
    ("tally.pl", include_str!("../inputs/tally.pl")),
];

impl Program {
    /// Writes the input, and returns the arguments that name it.
    fn prepare(&self, workshop: &Workshop, rows: usize) -> Result<String> {
        let file = format!("{}-{rows}.input", self.name);
        workshop.write(&file, (self.input)(rows))?;
        Ok(self.arguments.replace("INPUT", &file))
    }
}

pub fn measure(workshop: &Workshop, programs: &[&Program]) -> Section {
    let step = Step::start("Hardening and timing ordinary code");
    let (mut section, mut rows, mut ratios) = (Section::default(), Vec::new(), Vec::new());
    for (name, text) in SCRIPTS {
        section.keep(name, workshop.write(name, text));
    }
    let builds = in_parallel(programs, |program| {
        harden_without_secrets(workshop, program.name, &program.prepare(workshop, program.rows[0])?)
    });
    for (program, build) in programs.iter().zip(builds) {
        let [analysed, timed] = program.rows;
        let arguments = build.and_then(|()| program.prepare(workshop, timed));
        let figures = arguments.and_then(|arguments| time(workshop, program.name, 7, &arguments));
        let seconds = section.keep(program.name, figures).map(|it| it.wall_seconds);
        ratios.extend(median_ratio(seconds).map(|ratio| (program.name.to_owned(), ratio)));
        let label = format!("`{}` on {timed} rows, analysed on {analysed}", program.name);
        rows.push(markdown::paired(&label, seconds.as_ref(), markdown::time));
    }
    step.finish();
    section.goals = vec![
        Goal::mean("Ordinary code", 1.35, &ratios, PROGRAMS.len()),
        Goal::slowest(1.6, &ratios, PROGRAMS.len()),
    ];
    section.text = format!(
        "### Ordinary code\n\nWall-clock time. Only randomness is secret.\n\n{}",
        markdown::table(&HEADINGS, &rows)
    );
    section
}

fn queries(rows: usize) -> String {
    include_str!("../inputs/queries.sql").replace(":rows", &rows.to_string())
}

/// Lines of JSON. The count is also the seed, so a small input is no part of a large one.
fn records(rows: usize) -> String {
    const SYLLABLES: [&str; 12] =
        ["ta", "re", "in", "on", "as", "st", "ou", "le", "mi", "cha", "por", "ven"];
    let mut state = rows as u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    let record = |_| {
        let word = |_| String::from_iter((0..=below(4)).map(|_| SYLLABLES[below(SYLLABLES.len())]));
        let note = Vec::from_iter((0..6).map(word)).join(" ");
        let (id, amount) = (below(1_000_000), below(100_000) as f64 / 100.0);
        format!("{{\"id\": {id}, \"note\": \"{note}\", \"amount\": {amount}}}\n")
    };
    (0..rows).map(record).collect()
}
