//! The output folder, which is rewritten whenever a figure comes in, and its copy in the manual.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use cfxctl::system::interrupt;
use cfxctl::terminal::progress;

use crate::goal::Goal;
use crate::{Part, markdown};

const CHART: &str = "performance.svg";
const PAGE: &str = "performance.md";

/// Tables that are measured together, and have a file and a place in the manual of their own.
#[derive(Clone, Copy)]
pub enum Sheet {
    Masking,
    Channels,
}

impl Sheet {
    const ALL: [Self; 2] = [Self::Masking, Self::Channels];

    fn file(self) -> &'static str {
        match self {
            Self::Masking => "results.md",
            Self::Channels => "channels.md",
        }
    }

    fn markers(self) -> [String; 2] {
        let marker = |side| {
            format!("<!-- `make bench-docs` replaces what {side} with {}. -->\n", self.file())
        };
        ["follows", "precedes"].map(marker)
    }
}

/// An earlier run's files must not pass for this one's.
pub fn clear(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {}", folder.display()))?;
    for file in Sheet::ALL.map(Sheet::file).into_iter().chain([CHART]) {
        let _ = fs::remove_file(folder.join(file));
    }
    Ok(())
}

#[derive(Default)]
pub struct Section {
    pub text: String,
    pub goals: Vec<Goal>,
    pub failures: Vec<String>,
}

impl Section {
    /// Notes why a row has no figure.
    pub fn keep<T>(&mut self, row: &str, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.failures.push(format!("{row}: {error:#}"))).ok()
    }
}

pub struct Results {
    folder: PathBuf,
    sheet: Sheet,
    started: Instant,
    sections: BTreeMap<Part, Section>,
    has_chart: bool,
}

impl Results {
    pub fn begin(folder: &Path, sheet: Sheet) -> Result<Self> {
        let results = Self {
            folder: folder.into(),
            sheet,
            started: Instant::now(),
            sections: BTreeMap::new(),
            has_chart: false,
        };
        write(&folder.join(sheet.file()), &results.text(false))?;
        Ok(results)
    }

    /// After an interrupt every row fails, which is no result.
    pub fn set(&mut self, part: Part, section: Section) -> Result<()> {
        interrupt::check()?;
        self.sections.insert(part, section);
        write(&self.folder.join(self.sheet.file()), &self.text(false))
    }

    pub fn set_chart(&mut self, svg: &str) -> Result<()> {
        self.has_chart = true;
        write(&self.folder.join(CHART), svg)?;
        write(&self.folder.join(self.sheet.file()), &self.text(false))
    }

    /// Whether any row failed.
    pub fn finish(self) -> Result<bool> {
        let (path, text) = (self.folder.join(self.sheet.file()), self.text(true));
        write(&path, &text)?;
        print!("{text}");
        progress::line(format_args!("Wrote {}", path.display()));
        Ok(self.sections.values().any(|section| !section.failures.is_empty()))
    }

    fn text(&self, is_finished: bool) -> String {
        let sections = || self.sections.values();
        let minutes = self.started.elapsed().as_secs_f64() / 60.0;
        let state = if is_finished { "One run" } else { "An unfinished run" };
        let mut parts = vec![format!("{state} of {minutes:.1} minutes on {}.\n", machine())];
        let goals = Vec::from_iter(sections().flat_map(|it| &it.goals).map(Goal::row));
        if !goals.is_empty() {
            parts.push(markdown::table(&["What", "Goal", "Measured", "Result"], &goals));
        }
        if self.has_chart {
            parts.push(format!("![The slowdown of each of the paper's targets]({CHART})\n"));
        }
        parts.extend(sections().map(|section| section.text.clone()));
        let failures = sections().flat_map(|section| &section.failures);
        let failures: String =
            failures.map(|it| format!("- {}\n", it.replace('\n', " "))).collect();
        if !failures.is_empty() {
            parts.push(format!("### Failures\n\n{failures}"));
        }
        parts.join("\n")
    }
}

fn machine() -> String {
    let field = |file: &str, name: &str| {
        let text = fs::read_to_string(file).unwrap_or_default();
        let value = text.lines().find_map(|line| {
            line.split_once([':', '=']).filter(|(key, _)| key.trim() == name).map(|it| it.1)
        });
        value.unwrap_or("unknown").trim_matches([' ', '"']).to_owned()
    };
    let processor = |name| field("/proc/cpuinfo", name);
    format!(
        "{} cores of an {} (family {}, model {}) with {}, by a {} build of `cfxctl`",
        thread::available_parallelism().map_or(1, usize::from),
        processor("model name"),
        processor("cpu family"),
        processor("model"),
        field("/etc/os-release", "PRETTY_NAME"),
        if cfg!(debug_assertions) { "dev" } else { "release" },
    )
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

fn write(path: &Path, text: &str) -> Result<()> {
    let unfinished = path.with_added_extension("new");
    (fs::write(&unfinished, text).and_then(|()| fs::rename(&unfinished, path)))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// Replaces the sheets that the last run measured, and leaves the others.
pub fn publish(results: &Path, docs: &Path) -> Result<()> {
    let sheets =
        Vec::from_iter(Sheet::ALL.into_iter().filter(|it| results.join(it.file()).exists()));
    ensure!(!sheets.is_empty(), "{} has no results", results.display());
    let mut page = read(&docs.join(PAGE))?;
    for sheet in sheets {
        let (tables, [begin, end]) = (read(&results.join(sheet.file()))?, sheet.markers());
        let unmarked = || format!("{PAGE} lacks the lines {begin}and {end}");
        let (before, rest) = page.split_once(&begin).with_context(unmarked)?;
        let (_, after) = rest.split_once(&end).with_context(unmarked)?;
        if let Sheet::Masking = sheet {
            ensure!(tables.contains(CHART), "the last run left out the paper's targets");
            write(&docs.join(CHART), &read(&results.join(CHART))?)?;
        }
        page = format!("{before}{begin}\n{tables}\n{end}{after}");
    }
    write(&docs.join(PAGE), &page)
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn what_is_measured_so_far_replaces_only_the_marked_part_of_the_page() {
        let docs = tempfile::tempdir().unwrap();
        let (out, page) = (docs.path().join("out"), docs.path().join(PAGE));
        let [begin, end] = Sheet::Masking.markers();
        fs::write(&page, format!("Method\n{begin}stale\n{end}Causes\n")).unwrap();
        clear(&out).unwrap();
        assert!(publish(&out, docs.path()).is_err());
        let mut results = Results::begin(&out, Sheet::Masking).unwrap();
        assert!(publish(&out, docs.path()).is_err());

        let mut section = Section { text: "fresh\n".into(), ..Section::default() };
        assert_eq!(section.keep::<()>("xz", Err(anyhow!("it\ncrashed"))), None);
        results.set(Part::Ordinary, section).unwrap();
        results.set_chart("<svg/>").unwrap();
        publish(&out, docs.path()).unwrap();
        let text = read(&page).unwrap();
        assert!(text.starts_with(&format!("Method\n{begin}\nAn unfinished run")), "{text}");
        assert!(
            text.ends_with(&format!("fresh\n\n### Failures\n\n- xz: it crashed\n\n{end}Causes\n"))
        );
        assert!(!text.contains("stale"));
        assert_eq!(read(&docs.path().join(CHART)).unwrap(), "<svg/>");
    }

    #[test]
    fn a_run_of_the_channels_alone_leaves_the_other_tables() {
        let docs = tempfile::tempdir().unwrap();
        let (out, page) = (docs.path().join("out"), docs.path().join(PAGE));
        let [kept, stale] = Sheet::ALL.map(|sheet| sheet.markers().join("old\n"));
        fs::write(&page, format!("{kept}{stale}")).unwrap();
        clear(&out).unwrap();
        Results::begin(&out, Sheet::Masking).unwrap();

        clear(&out).unwrap();
        let mut results = Results::begin(&out, Sheet::Channels).unwrap();
        results
            .set(Part::Channels, Section { text: "new\n".into(), ..Section::default() })
            .unwrap();
        publish(&out, docs.path()).unwrap();
        let text = read(&page).unwrap();
        let rest = text.strip_prefix(&kept).unwrap();
        assert!(rest.contains("new\n") && !rest.contains("old\n"), "{text}");
    }
}
