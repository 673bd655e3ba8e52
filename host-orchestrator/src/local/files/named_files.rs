//! Which files a command line may name. cfx knows no program's options, so this goes by spelling.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use cfx_formats::manifest::{Argument, Invocation};

/// Every path that an argument may stand for, made absolute.
pub fn named_paths(invocation: &Invocation) -> Vec<PathBuf> {
    let readings = invocation.arguments.iter().flat_map(readings);
    readings.map(|(_, path)| invocation.working_folder.join(path).components().collect()).collect()
}

/// The files in `new` that stand where one of `secret_files` stood in `recorded`: in the same
/// option, or failing that at the same position of a command line of the same shape.
pub fn successors(
    recorded: &Invocation,
    secret_files: &[PathBuf],
    new: &Invocation,
) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for (position, argument) in recorded.arguments.iter().enumerate() {
        for (prefix, path) in readings(argument) {
            let path = fs::canonicalize(recorded.working_folder.join(path))
                .unwrap_or_else(|_| recorded.working_folder.join(path));
            if !secret_files.contains(&path) {
                continue;
            }
            let option = position.checked_sub(1).map(|before| &recorded.arguments[before]);
            let option = option.filter(|option| option.0.as_bytes().starts_with(b"-"));
            let after_option = new.arguments.windows(2).filter(|pair| Some(&pair[0]) == option);
            let with_prefix = new.arguments.iter().filter(|_| !prefix.is_empty());
            let is_alike = new.arguments.len() == recorded.arguments.len()
                || new.arguments.starts_with(&recorded.arguments[..position]);
            let candidates = after_option
                .map(|pair| &pair[1])
                .chain(with_prefix)
                .chain(new.arguments.get(position).filter(|_| is_alike));
            let mut files = candidates.filter_map(|candidate| {
                let path = OsStr::from_bytes(candidate.0.as_bytes().strip_prefix(prefix)?);
                fs::canonicalize(new.working_folder.join(path)).ok().filter(|path| path.is_file())
            });
            found.extend(files.next());
        }
    }
    found
}

/// The ways to split an argument into a prefix and a path: `FILE`, `-oFILE`, `--out=FILE`,
/// `file:FILE` and `@FILE`.
fn readings(argument: &Argument) -> Vec<(&[u8], &Path)> {
    let bytes = argument.0.as_bytes();
    let after = |separator| bytes.iter().position(|byte| *byte == separator).map(|at| at + 1);
    let short_option = (bytes.starts_with(b"-") && !bytes.starts_with(b"--")).then_some(2);
    let starts = [Some(0), short_option, after(b'='), after(b':'), after(b'@')];
    let starts = starts.into_iter().flatten().filter(|start| *start < bytes.len());
    starts.map(|at| (&bytes[..at], Path::new(OsStr::from_bytes(&bytes[at..])))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_key_is_found_where_the_old_one_stood() {
        let temporary = tempfile::tempdir().unwrap();
        let folder = temporary.path().canonicalize().unwrap();
        for name in ["old", "new", "message"] {
            fs::write(folder.join(name), name).unwrap();
        }
        let invocation = |line: &str| Invocation {
            program: "/bin/sign".into(),
            name: Argument("sign".into()),
            arguments: line.split(' ').map(|word| Argument(word.into())).collect(),
            working_folder: folder.clone(),
            library_path: None,
        };
        for (recorded, new, expected) in [
            ("old message", "new message", Some("new")),
            ("-key ./old -in message", "-in message -key new", Some("new")),
            ("--key=old message", "-v message --key=new", Some("new")),
            ("-pass file:old", "-v -pass file:new", Some("new")),
            ("-kold", "-knew", Some("new")),
            ("hash old", "hash new -v", Some("new")),
            ("hash old", "swap message new", None),
            ("message old", "new", None),
            ("message", "new", None),
        ] {
            let found = successors(&invocation(recorded), &[folder.join("old")], &invocation(new));
            assert_eq!(found, Vec::from_iter(expected.map(|name| folder.join(name))), "{new}");
        }
    }
}
