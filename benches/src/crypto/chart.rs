//! The paper's targets as an SVG: one row of dots for each, on a logarithmic axis.

use super::catalog::{Build, PAPER_MEANS, Paper, paper_target_count};
use super::tables::{Cell, Table};
use crate::Part;

const WIDTH: f64 = 760.0;
const PLOT_LEFT: f64 = 200.0;
const PLOT_WIDTH: f64 = 530.0;
const PLOT_TOP: f64 = 44.0;
const ROW_HEIGHT: f64 = 22.0;

/// Names and colours, in the order of [`Row::dots`]. The last is drawn on top.
const SERIES: [(&str, &str); 4] = [
    ("Paper's ENHANCED", "#d55e00"),
    ("Paper's FAST", "#e6b800"),
    ("cfx, not optimized", "#8c8c8c"),
    ("cfx", "#0072b2"),
];

struct Row {
    label: String,
    /// A slowdown, and whether its build leaks.
    dots: [Option<(f64, bool)>; 4],
}

impl Row {
    fn new(label: String, paper: Option<Paper>, ours: impl Fn(Build) -> Option<Cell>) -> Self {
        let ours = |build| ours(build).map(|cell| (cell.ratio.median, cell.leaks));
        let papers = (paper.map(|it| (it.enhanced, false)), paper.map(|it| (it.fast, true)));
        Self { label, dots: [papers.0, papers.1, ours(Build::Unoptimized), ours(Build::Default)] }
    }
}

pub fn draw(table: &Table) -> String {
    let targets = table.targets(Part::Paper);
    let mut rows = Vec::from_iter(
        targets.iter().map(|it| Row::new(it.to_string(), it.paper, |build| table.cell(it, build))),
    );
    let means = (targets.len() == paper_target_count()).then_some(PAPER_MEANS);
    rows.push(Row::new("Geometric mean".into(), means, |build| table.mean(&targets, build)));

    let ratios = rows.iter().flat_map(|row| row.dots).flatten().map(|(ratio, _)| ratio);
    let doublings = ratios.fold(2.0, f64::max).log2().ceil();
    let x_of = |ratio: f64| PLOT_LEFT + PLOT_WIDTH * ratio.max(1.0).log2() / doublings;
    let bottom = PLOT_TOP + ROW_HEIGHT * rows.len() as f64;
    let height = bottom + 48.0;
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="12">"#
        ),
        r#"<rect width="100%" height="100%" fill="white"/>"#.into(),
    ];
    for (index, (name, colour)) in SERIES.iter().rev().enumerate() {
        let x = 130.0 + 150.0 * index as f64;
        svg.extend([dot(x, 20.0, colour, false), text(x + 10.0, 20.0, "start", name)]);
    }
    for ratio in (0..=doublings as i32).map(|power| 2f64.powi(power)) {
        svg.push(line([x_of(ratio), PLOT_TOP, x_of(ratio), bottom], "#bbb"));
        svg.push(text(x_of(ratio), bottom + 12.0, "middle", &format!("{ratio}×")));
    }
    for (index, row) in rows.iter().enumerate() {
        let y = PLOT_TOP + ROW_HEIGHT * (index as f64 + 0.5);
        svg.push(line([PLOT_LEFT, y, PLOT_LEFT + PLOT_WIDTH, y], "#eee"));
        svg.push(text(PLOT_LEFT - 12.0, y, "end", &row.label));
        let dots =
            row.dots.iter().zip(SERIES).filter_map(|(it, (_, colour))| Some(((*it)?, colour)));
        svg.extend(dots.map(|((ratio, leaks), colour)| dot(x_of(ratio), y, colour, leaks)));
    }
    let caption = "Time over the original's. A hollow dot is a build that leaks.";
    svg.push(text(PLOT_LEFT + PLOT_WIDTH / 2.0, bottom + 34.0, "middle", caption));
    svg.join("\n") + "\n</svg>\n"
}

fn dot(x: f64, y: f64, colour: &str, is_hollow: bool) -> String {
    let fill = if is_hollow { "none" } else { colour };
    format!(
        r#"<circle cx="{x:.1}" cy="{y}" r="4" fill="{fill}" stroke="{colour}" stroke-width="2"/>"#
    )
}

fn line([x1, y1, x2, y2]: [f64; 4], colour: &str) -> String {
    format!(r#"<line x1="{x1:.1}" y1="{y1}" x2="{x2:.1}" y2="{y2}" stroke="{colour}"/>"#)
}

/// `y` is the middle of the letters.
fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    format!(r#"<text x="{x:.1}" y="{}" text-anchor="{anchor}">{words}</text>"#, y + 4.0)
}
