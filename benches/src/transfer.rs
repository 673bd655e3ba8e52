//! One system call that moves 1 GiB.

use std::fs::File;

use anyhow::Result;
use cfx_formats::cost::Figures;
use cfxctl::terminal::progress::Step;

use crate::commands::{harden_without_secrets, time};
use crate::goal::{Goal, Unit, median_ratio};
use crate::markdown;
use crate::results::Section;
use crate::workshop::Workshop;

const BYTES: u64 = 1 << 30;

pub fn measure(workshop: &Workshop) -> Section {
    let step = Step::start("Hardening and timing dd");
    let mut section = Section::default();
    let figures = section.keep("dd", harden_and_time(workshop));
    step.finish();
    let (seconds, memory) =
        (figures.map(|it| it.wall_seconds), figures.map(|it| it.peak_memory_bytes));
    let what = "One system call that moves 1 GiB";
    section.goals.push(Goal::at_most(what, 1.3, Unit::Times, median_ratio(seconds)));
    let rows = [
        markdown::paired("Wall-clock time", seconds.as_ref(), markdown::time),
        markdown::paired("Peak resident memory", memory.as_ref(), markdown::bytes),
    ];
    let table = markdown::table(&["`dd`", "Original", "Hardened", "Ratio"], &rows);
    section.text = format!("### {what}\n\n{table}");
    section
}

fn harden_and_time(workshop: &Workshop) -> Result<Figures> {
    File::create(workshop.path("sparse"))?.set_len(BYTES)?;
    // The counts of whole and partial blocks are compared, so a short read gets no figure.
    let arguments = |bytes| format!("if=sparse of=/dev/null count=1 status=noxfer bs={bytes}");
    harden_without_secrets(workshop, "dd", &arguments(64 << 10))?;
    time(workshop, "dd", 5, &arguments(BYTES))
}
