//! The picture of memory blocks over time.

use cfx_formats::repeats::Repeats;
use cfx_formats::report::Verification;
use cfx_formats::timeline::Timeline;
use maud::{Markup, html};

use super::grouped;

pub fn before_and_after(verification: &Verification) -> Markup {
    html! {
        div.pictures {
            (figure("Before", Some(&verification.before)))
            (figure("After", verification.after.as_ref()))
        }
        p.note {
            span.legend { span.key.repeated {} "a block returned to an earlier state, which the host can see" }
            span.legend { span.key.fresh {} "only new states" }
        }
        p.note {
            "Time runs to the right, counted in writes of secrets. Each row is a group of neighbouring "
            "16-byte blocks, the lowest addresses on top. Each picture is drawn from a sample of its own run."
        }
    }
}

fn figure(title: &str, repeats: Option<&Repeats>) -> Markup {
    let Some(repeats) = repeats else {
        return html! { figure { h3 { (title) } p { "The hardened program was not observed." } } };
    };
    let (repeating, stores) = (grouped(repeats.repeating_stores), grouped(repeats.secret_stores));
    let caption = format!("{repeating} of {stores} secret stores repeated a block");
    let rows = &repeats.timeline.rows;
    let columns = rows.iter().map(String::len).max().unwrap_or(1);
    html! {
        figure {
            h3 { (title) }
            svg role="img" aria-label=(caption) preserveAspectRatio="none"
                viewBox=(format!("0 0 {columns} {}", rows.len().max(1))) {
                path.fresh d=(outline(rows, Timeline::FRESH)) {}
                path.repeated d=(outline(rows, Timeline::REPEATED)) {}
            }
            figcaption {
                (caption)
                @if repeats.unmasked_stores > 0 {
                    ", and " (grouped(repeats.unmasked_stores)) " had no fresh mask"
                }
            }
        }
    }
}

/// SVG path data for the cells that hold `state`, one rectangle for each run of them.
fn outline(rows: &[String], state: char) -> String {
    let mut path = String::new();
    for (y, row) in rows.iter().enumerate() {
        let mut x = 0;
        for run in row.as_bytes().chunk_by(u8::eq) {
            if run.first().is_some_and(|cell| char::from(*cell) == state) {
                path += &format!("M{x} {y}h{0}v.8h-{0}z", run.len());
            }
            x += run.len();
        }
    }
    path
}

#[cfg(test)]
mod tests {
    #[test]
    fn neighbouring_cells_share_a_rectangle() {
        let rows = [".xxo".into(), "x..x".into()];
        assert_eq!(super::outline(&rows, 'x'), "M1 0h2v.8h-2zM0 1h1v.8h-1zM3 1h1v.8h-1z");
    }
}
