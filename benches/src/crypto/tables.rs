//! The figures of the crypto targets, as tables and against their goals.

use std::collections::{BTreeMap, BTreeSet};

use cfx_formats::cost::Spread;

use super::catalog::{Build, PAPER_MEANS, Paper, TARGETS, Target, paper_target_count};
use crate::Part;
use crate::crypto::{ANALYSED_OPERATIONS, OPERATIONS, SHORT_RUN, VERIFIED_WORK};
use crate::goal::{Goal, geometric_mean};
use crate::markdown::{self, FAILED, LEAK_MARK, NOT_RUN};
use crate::results::Section;

#[derive(Clone, Copy)]
pub struct Cell {
    /// For one operation.
    pub original_seconds: f64,
    pub ratio: Spread,
    pub leaks: bool,
}

impl Cell {
    pub fn describe<E>(cell: &Result<Self, E>) -> String {
        let Ok(Self { ratio, leaks, .. }) = cell else { return FAILED.into() };
        markdown::ratio(ratio) + if *leaks { LEAK_MARK } else { "" }
    }
}

#[derive(Default)]
pub struct Table(BTreeMap<(String, Build), Result<Cell, String>>);

impl Table {
    pub fn insert(&mut self, target: &Target, build: Build, cell: Result<Cell, String>) {
        self.0.insert((target.to_string(), build), cell);
    }

    fn entry(&self, target: &Target, build: Build) -> Option<&Result<Cell, String>> {
        self.0.get(&(target.to_string(), build))
    }

    pub fn cell(&self, target: &Target, build: Build) -> Option<Cell> {
        self.entry(target, build)?.as_ref().ok().copied()
    }

    /// Those that any build was tried for.
    pub fn targets(&self, part: Part) -> Vec<&'static Target> {
        let tried =
            |target: &Target| target.builds().iter().any(|it| self.entry(target, *it).is_some());
        TARGETS.iter().filter(|target| target.part() == part && tried(target)).collect()
    }

    /// The geometric mean as if it were one more target. A mean over fewer would not compare.
    pub fn mean(&self, targets: &[&Target], build: Build) -> Option<Cell> {
        let cells: Vec<_> = targets.iter().map(|it| self.cell(it, build)).collect::<Option<_>>()?;
        let mean = |figure: fn(&Cell) -> f64| geometric_mean(cells.iter().map(figure));
        Some(Cell {
            original_seconds: mean(|it| it.original_seconds)?,
            ratio: Spread {
                median: mean(|it| it.ratio.median)?,
                least: mean(|it| it.ratio.least)?,
                most: mean(|it| it.ratio.most)?,
            },
            leaks: cells.iter().any(|cell| cell.leaks),
        })
    }

    pub fn section(&self, part: Part) -> Section {
        let targets = self.targets(part);
        let tried = |build: &Build| targets.iter().any(|it| self.entry(it, *build).is_some());
        let builds = targets.iter().flat_map(|target| target.builds()).copied().filter(tried);
        let (main, others): (Vec<_>, Vec<_>) =
            BTreeSet::from_iter(builds).into_iter().partition(|it| *it <= Build::Unoptimized);
        let mut section = Section { failures: self.failures(&targets), ..Section::default() };
        section.goals = main.iter().flat_map(|build| self.goals(part, *build)).collect();
        if part == Part::Outside {
            section.text = format!("### Other libraries\n\n{}", self.table(&targets, &main, false));
            return section;
        }
        section.text = format!(
            "### The paper's targets\n\n\
             The default build runs {OPERATIONS} operations at a time. The others run as many as \
             take the original {} ms, from 5 to {OPERATIONS}.\n\
             All share an analysis of {ANALYSED_OPERATIONS} operations. `verify` runs as many as \
             take the original {} ms, from 1 to {ANALYSED_OPERATIONS}.\n\
             A figure with{LEAK_MARK} is that of a build that leaks, and does not count.\n\n{}",
            SHORT_RUN.as_millis(),
            VERIFIED_WORK.as_millis(),
            self.table(&targets, &main, true),
        );
        if !others.is_empty() {
            section.text += "\n### Levels and mask generators\n\n";
            section.text += &self.table(&targets, &others, false);
        }
        section
    }

    fn table(&self, targets: &[&Target], builds: &[Build], with_paper: bool) -> String {
        let paper = |figures: Option<Paper>| {
            let figures = figures.map(|it| [it.fast, it.enhanced].map(|it| format!("{it:.1}")));
            figures.unwrap_or([NOT_RUN; 2].map(String::from)).into_iter().filter(|_| with_paper)
        };
        let mut headings = vec!["Target".to_owned(), "Original".into()];
        headings.extend(builds.iter().map(|build| match build.options() {
            "" if *build == Build::Elsewhere => "Analysed on another target".into(),
            "" if *build == Build::Unprofiled => "Empty profile".into(),
            "" => "Default".into(),
            options => format!("`{options}`"),
        }));
        if with_paper {
            headings.extend([format!("Paper's FAST{LEAK_MARK}"), "Paper's ENHANCED".into()]);
        }
        let mut rows = Vec::new();
        for target in targets {
            let first = builds.iter().find_map(|build| self.cell(target, *build));
            let time = first.map_or(NOT_RUN.into(), |it| markdown::time(it.original_seconds));
            let cells = builds.iter().map(|build| self.entry(target, *build));
            let cells = cells.map(|cell| cell.map_or(NOT_RUN.into(), Cell::describe));
            let row = [target.to_string(), time].into_iter().chain(cells);
            rows.push(row.chain(paper(target.paper)).collect());
        }
        let means = builds.iter().map(|build| self.mean(targets, *build));
        let means = means.map(|it| it.map_or(NOT_RUN.into(), |it| Cell::describe::<()>(&Ok(it))));
        let row = ["**Geometric mean**".into(), String::new()].into_iter().chain(means);
        let papers_means = (targets.len() == paper_target_count()).then_some(PAPER_MEANS);
        rows.push(row.chain(paper(papers_means)).collect());
        markdown::table(&headings, &rows)
    }

    fn goals(&self, part: Part, build: Build) -> Vec<Goal> {
        let targets = Vec::from_iter(TARGETS.iter().filter(|target| target.part() == part));
        let counted = |target: &&Target| {
            let cell = self.cell(target, build).filter(|cell| !cell.leaks)?;
            Some((target.to_string(), cell.ratio.median))
        };
        let ratios = Vec::from_iter(targets.iter().filter_map(counted));
        let group = if part == Part::Paper { "The paper's targets" } else { "Other libraries" };
        let mean = |how, limit| Goal::mean(&format!("{group}{how}"), limit, &ratios, targets.len());
        match build {
            Build::Default => vec![mean("", 1.4), Goal::slowest(2.0, &ratios, targets.len())],
            Build::Elsewhere => vec![mean(" analysed on another target", 3.0)],
            Build::Unprofiled => vec![mean(" with an empty profile", 3.0)],
            _ => Vec::new(),
        }
    }

    fn failures(&self, targets: &[&Target]) -> Vec<String> {
        let all = targets.iter().flat_map(|it| it.builds().iter().map(move |build| (it, *build)));
        let failure = |(target, build): (&&Target, Build)| match self.entry(target, build)? {
            Err(cause) => Some(format!("{target}, {build:?}: {cause}")),
            Ok(cell) => cell.leaks.then(|| format!("{target}, {build:?}: the build leaks")),
        };
        all.filter_map(failure).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cell(ratio: f64, leaks: bool) -> Result<Cell, String> {
        Ok(Cell { original_seconds: 1e-5, ratio: Spread::of([ratio]).unwrap(), leaks })
    }

    fn verdicts(table: &Table) -> Vec<String> {
        table.section(Part::Paper).goals.iter().map(Goal::verdict).collect()
    }

    #[test]
    fn a_goal_is_judged_only_if_every_target_counts() {
        let mut table = Table::default();
        for (target, ratio) in TARGETS[..16].iter().zip([0.5, 4.5].repeat(8)) {
            table.insert(target, Build::Default, cell(ratio, false));
            table.insert(target, Build::Aes, cell(1.0, false));
        }
        assert_eq!(verdicts(&table), ["**missed by 0.10×**", "**missed by 2.50×**"]);
        let section = table.section(Part::Paper);
        assert!(section.text.contains("| **Geometric mean** |  | 1.50 (1.50–1.50) | 2.4 | 5.1 |"));
        assert!(section.text.contains("| **Geometric mean** |  | 1.00 (1.00–1.00) |"));
        assert!(section.failures.is_empty());

        for spoilt in [cell(1.0, true), Err("it crashed".into())] {
            table.insert(&TARGETS[1], Build::Default, spoilt);
            assert_eq!(verdicts(&table), ["not judged: 15 of 16 figures count"; 2]);
            assert_eq!(table.section(Part::Paper).failures.len(), 1);
        }
    }
}
