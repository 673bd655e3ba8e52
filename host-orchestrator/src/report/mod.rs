//! A report, for people: a few lines for the terminal, and a page for the browser.

mod changes;
pub mod drift;
pub mod page;
pub mod summary;

use std::fs::File;
use std::path::Path;

use cfx_formats::document::Document;
use cfx_formats::report::Report;

pub use self::changes::changes;
use crate::system::output_folder::{self, OutputFolder};

/// The report to compare a new one with. A damaged one must not keep its folder from being replaced.
pub fn of_folder(folder: &Path) -> Option<Report> {
    Report::from_reader(File::open(folder.join(Report::FILE_NAME)).ok()?).ok()
}

pub fn write(folder: &OutputFolder, report: &Report) -> Result<(), output_folder::Error> {
    folder.write_document(Report::FILE_NAME, report)?;
    write_page(folder, report)
}

pub fn write_page(folder: &OutputFolder, report: &Report) -> Result<(), output_folder::Error> {
    folder.write(Report::PAGE_NAME, page::render(report).as_bytes())
}
