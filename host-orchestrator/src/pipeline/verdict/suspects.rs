//! Tells what plainly is a secret by its looks, so that randomness alone does not vouch for a run.

use std::io::Read;
use std::path::Path;

use crate::system::root::Root;

const WORDS: [&str; 8] =
    ["key", "pass", "password", "passphrase", "passwd", "pin", "secret", "token"];

/// 128 bits in hexadecimal.
const SHORTEST_CODE: usize = 32;

/// No key file is longer, and its heading comes sooner in a bundle.
const LONGEST_KEY: u64 = 64 << 10;

/// The names of the variables that are called like a secret, or whose values are spelled like one.
pub fn variables(environment: impl IntoIterator<Item = (String, String)>) -> Vec<String> {
    let is_suspect = |(name, value): &(String, String)| {
        let is_coded = value.len() >= SHORTEST_CODE
            && value.bytes().all(|it| it.is_ascii_alphanumeric() || b"+/=".contains(&it))
            && value.bytes().any(|it| it.is_ascii_digit());
        !value.is_empty() && !value.starts_with('/') && (is_coded || is_named_so(name))
    };
    environment.into_iter().filter(is_suspect).map(|(name, _)| name).collect()
}

pub fn is_key_file(root: &Root, path: &Path) -> bool {
    let mut start = Vec::new();
    if root.open(path).and_then(|it| it.take(LONGEST_KEY).read_to_end(&mut start)).is_err() {
        return false;
    }
    let is_heading = |line: &[u8]| {
        line.starts_with(b"-----BEGIN ") && line.trim_ascii_end().ends_with(b"PRIVATE KEY-----")
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let name = [".txt", ".bin", ".der"].iter().fold(&*name, |name, it| name.trim_end_matches(it));
    start.split(|&byte| byte == b'\n').any(is_heading)
        || (start.len() as u64) < LONGEST_KEY && is_named_so(name) && path != "/etc/passwd"
}

fn is_named_so(name: &str) -> bool {
    let name = name.trim_end_matches(|it: char| it.is_ascii_digit()).to_ascii_lowercase();
    let last_word = name.rsplit(|it: char| !it.is_ascii_alphabetic()).next().unwrap_or_default();
    WORDS.contains(&last_word) || last_word.ends_with("password")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_are_suspect_by_name_or_by_value() {
        let environment = [
            ("PGPASSWORD", "hunter2"),
            ("API_KEY2", "x"),
            ("K", "00112233445566778899aabbccddeeff"),
            ("TLS_KEY", "/run/key.pem"),
            ("EMPTY_TOKEN", ""),
            ("MONKEY", "1"),
            ("LANG", "en_US.UTF-8"),
        ];
        let suspects = variables(environment.map(|(name, value)| (name.into(), value.into())));
        assert_eq!(suspects, ["PGPASSWORD", "API_KEY2", "K"]);
    }

    #[test]
    fn files_are_suspect_by_name_or_by_heading() {
        let folder = tempfile::tempdir().unwrap();
        let root = Root::new(folder.path(), Path::new("/"));
        for (name, contents, is_suspect) in [
            ("/bundle.pem", "text\r\n-----BEGIN EC PRIVATE KEY-----\r\n", true),
            ("/server.key", "x", true),
            ("/password.txt", "x", true),
            ("/public.pem", "-----BEGIN PUBLIC KEY-----\n", false),
            ("/token.py", "HEADING = '-----BEGIN PRIVATE KEY-----'\n", false),
        ] {
            std::fs::write(folder.path().join(&name[1..]), contents).unwrap();
            assert_eq!(is_key_file(&root, Path::new(name)), is_suspect, "{name}");
        }
    }
}
