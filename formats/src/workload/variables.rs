//! `[[secrets.env]]`. A variable reaches a guest as a secret file does, and so is in no image or manifest.

use std::path::Path;

use serde::{Deserialize, Deserializer};

use super::{File, GuestPath, Source, Variable};

/// A file that is sent to this folder is not mounted, and becomes the variable of its name.
const FOLDER: &str = "/.cfx/environment";

/// Linux takes at most 128 KiB for a name and its value.
const LONGEST_VALUE: usize = 127 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    name: Name,
    staging: Source,
    production: Option<Source>,
}

#[derive(Deserialize)]
#[serde(try_from = "Variable")]
struct Name(String);

impl TryFrom<Variable> for Name {
    type Error = &'static str;

    fn try_from(Variable(name): Variable) -> Result<Self, Self::Error> {
        let is_plain = name.bytes().all(|it| it.is_ascii_alphanumeric() || it == b'_');
        if is_plain { Ok(Self(name)) } else { Err("a name has only letters, digits and _") }
    }
}

pub(super) fn as_files<'de, D: Deserializer<'de>>(tables: D) -> Result<Vec<File>, D::Error> {
    let file = |Table { name, staging, production }| File {
        path: GuestPath(Path::new(FOLDER).join(name.0)),
        staging: Some(staging),
        production,
        mode: None,
        rotates: false,
    };
    Ok(Vec::<Table>::deserialize(tables)?.into_iter().map(file).collect())
}

/// The variable that a file with this path stands for.
pub fn name_at(path: &Path) -> Option<&str> {
    path.strip_prefix(FOLDER).ok()?.to_str()
}

/// A value as an editor or `echo` leaves it: a byte-order mark and one final line break are no part of it.
pub fn value_in(contents: &[u8]) -> Result<&str, &'static str> {
    let text = str::from_utf8(contents).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or("is not UTF-8 text")?;
    let text = text.strip_prefix('\u{feff}').unwrap_or(text);
    match text.strip_suffix("\r\n").or(text.strip_suffix('\n')).unwrap_or(text) {
        "" => Err("is empty"),
        value if value.len() > LONGEST_VALUE => Err("is longer than 127 KiB"),
        value => Ok(value),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_the_same_however_it_was_saved() {
        for saved in ["pass word ", "pass word \n", "\u{feff}pass word \r\n"] {
            assert_eq!(value_in(saved.as_bytes()), Ok("pass word "));
        }
        assert_eq!(value_in(b"two\nlines\n\n"), Ok("two\nlines\n"));
        for bad in [&b"\n"[..], b"\xff\xfep\0", b"p\0", &[b'x'; 1 << 17]] {
            assert!(value_in(bad).is_err());
        }
    }
}
