//! Progress on standard error: a spinner on a terminal, plain lines in a log.

use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::harmless;

/// One stage of a command. Dropping it without [`Step::finish`] clears the spinner and claims nothing.
pub struct Step {
    title: String,
    spinner: ProgressBar,
}

impl Step {
    pub fn start(title: impl Display) -> Self {
        let title = harmless(title);
        let spinner = ProgressBar::new_spinner().with_prefix(title.clone());
        if spinner.is_hidden() {
            line(format_args!("{title} ..."));
        } else {
            let style = ProgressStyle::with_template("{spinner} {prefix} ({elapsed}) {wide_msg}");
            spinner.set_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
            spinner.enable_steady_tick(Duration::from_millis(120));
        }
        Self { title, spinner }
    }

    /// Says how far the stage has come. Any thread may call it.
    pub fn update(&self, detail: impl Display) {
        if self.spinner.is_hidden() {
            line(format_args!("  {detail}"));
        } else {
            self.spinner.set_message(harmless(detail));
        }
    }

    pub fn finish(self) {
        self.spinner.finish_and_clear();
        line(format_args!("{}: {:.1} s", self.title, self.spinner.elapsed().as_secs_f64()));
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.spinner.finish_and_clear();
    }
}

/// Writes one line. A closed log is no reason to stop the work.
pub fn line(text: impl Display) {
    let _ = writeln!(io::stderr(), "{}", harmless(text));
}
