//! What `cfxctl` says: results on standard output, and progress and failures on standard error.

pub mod failure;
pub mod progress;

use std::ffi::OsStr;
use std::fmt::Display;
use std::io::{self, Write};

use cfx_formats::document::Document;

/// Prints `document` if `json` is set, else `summary`.
pub fn print(document: &impl Document, summary: &str, json: bool) -> io::Result<()> {
    match json {
        true => write(&document.to_json().map_err(io::Error::other)?),
        false => write(harmless(summary).as_bytes()),
    }
}

/// Names from images and guests may hold control characters, which would steer the terminal.
pub fn harmless(text: impl Display) -> String {
    let mut shown = String::new();
    for character in text.to_string().chars() {
        match character.is_control() && !matches!(character, '\n' | '\t') {
            true => shown.extend(character.escape_default()),
            false => shown.push(character),
        }
    }
    shown
}

/// A name as one word of a command that the user may paste into a shell.
pub fn quoted(name: impl AsRef<OsStr>) -> String {
    let name = name.as_ref().to_string_lossy().replace('\0', "");
    shlex::try_quote(&name).map(String::from).unwrap_or_default()
}

pub fn write(text: &[u8]) -> io::Result<()> {
    match io::stdout().write_all(text) {
        // The reader has seen all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

/// Ends every line that reports on a simulated guest.
pub fn simulation_label(simulated: bool) -> &'static str {
    if simulated { " [simulated: no SEV-SNP hardware]" } else { "" }
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_quoted_name_is_one_word() {
        assert_eq!(super::quoted("web/workload.toml"), "web/workload.toml");
        for name in ["My Projects/é", "it's", "Key::parse(char const*)", "$(date)", ""] {
            let script = format!("printf '<%s>' {}", super::quoted(name));
            let output = std::process::Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, format!("<{name}>").as_bytes());
        }
    }

    #[test]
    fn control_characters_are_spelt_out() {
        assert_eq!(super::harmless("é\x1b[2J\r\u{9b}\t\n"), "é\\u{1b}[2J\\r\\u{9b}\t\n");
    }
}
