//! The versioned file and wire formats that cfx's parts share.

pub mod document;
pub mod output_folder;
pub mod profile;
pub mod repeats;
pub mod settings;
