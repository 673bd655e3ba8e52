//! Debian's programs, hardened with `--mask-everything` from one trivial command, do all else as the
//! originals do.
//!
//! Each line of a file in `broad/` is a shell command. It runs twice in a fresh copy of one folder, with
//! the originals first in `PATH` and with the launchers. Output, status and the files that it leaves
//! must agree. Lines that start with `+` are the quick part.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use crate::harness::{Sandbox, text};

const FIXTURE: &str = r#"
    set -e; mkdir -p fixture/tree/inner fixture/empty; cp key1 message1 fixture; cd fixture
    cp /usr/share/common-licenses/GPL-3 text; seq 1 2000 | shuf --random-source=text >numbers
    printf 'b 2 x\na 10 y\nc 1 z\na 10 y\n' >table; printf 'a\tuno\nb\tdos\nd\tcuatro\n' >pairs
    echo leaf >tree/inner/leaf; ln -s text link; find . -exec touch -h -d 2020-02-03 {} +"#;

/// Runs the command in `$1`, and then describes the folder.
const RUNNER: &str = r#"
    rm -rf work; cp -a fixture work; cd work; export LC_ALL=C.UTF-8 TZ=UTC HOME=$PWD
    PATH=$FIRST:/usr/bin /usr/bin/timeout 3000 /usr/bin/bash -o pipefail -c "$1"; status=$?
    find . -printf '%p %M %l\n' | sort; find . -type f -exec cksum {} + | sort; exit $status"#;

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Quick,
    Whole,
}

fn commands(name: &str, part: Part) -> Vec<String> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/local/broad");
    let list = fs::read_to_string(folder.join(name)).unwrap();
    let lines = list.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    let wanted = lines.filter(|line| part == Part::Whole || line.starts_with('+'));
    wanted.map(|line| line.trim_start_matches('+').to_owned()).collect()
}

fn compare(sandbox: &Sandbox, commands: &[String]) {
    sandbox.shell(0, FIXTURE);
    let run = |command: &str, first: &Path| {
        let mut shell = sandbox.command("bash -c");
        shell.args([RUNNER, "runner", command]).env("FIRST", first);
        shell.output().unwrap()
    };
    let mut differing = Vec::new();
    for command in commands {
        let original = run(command, Path::new("/usr/bin"));
        assert!(original.status.success(), "{command}: {}", text(&original.stderr));
        let hardened = run(command, &sandbox.path("out/bin"));
        if hardened != original {
            let (expected, got) = (text(&original.stdout), text(&hardened.stdout));
            let first = expected.lines().zip(got.lines()).find(|(expected, got)| expected != got);
            let (status, errors) = (hardened.status, text(&hardened.stderr));
            differing.push(format!("{command}\n  {status}, {first:?}\n  {errors:.2000}"));
        }
    }
    println!("{} of {} commands agree", commands.len() - differing.len(), commands.len());
    assert!(!commands.is_empty() && differing.is_empty(), "{}", differing.join("\n"));
}

fn check(trivial_command: &str, list: &str, part: Part) {
    let sandbox = Sandbox::new();
    sandbox.harden(&format!("--mask-everything -- /usr/bin/{trivial_command}"));
    compare(&sandbox, &commands(list, part));
}

/// One run hardens them all: once a child of the shell has read a secret, every child is hardened.
fn check_coreutils(part: Part) {
    let (sandbox, commands) = (Sandbox::new(), commands("coreutils.txt", part));
    let package = text(&sandbox.run(0, "dpkg-query -L coreutils").stdout);
    let all = package.lines().filter_map(|path| path.rsplit_once("/bin/")).map(|(_, name)| name);
    let words = commands.iter().flat_map(|command| command.split([' ', '(', ')', ';']));
    let words: BTreeSet<_> = words.collect();
    let programs: Vec<_> = all.filter(|name| words.contains(name)).collect();
    let versions = programs.iter().map(|name| format!("/usr/bin/{name} --version"));
    let script = Vec::from_iter(versions).join("; ");
    sandbox.harden(&format!(
        "--mask-everything --secret-file key1 -- /bin/sh -c '{script}; /usr/bin/cksum key1'"
    ));
    for name in &programs {
        assert!(fs::exists(sandbox.path("out/bin").join(name)).unwrap(), "{name}");
    }
    println!("{} programs", programs.len());
    compare(&sandbox, &commands);
}

#[test]
fn coreutils() {
    check_coreutils(Part::Quick);
}

#[test]
#[ignore = "long"]
fn soak_coreutils() {
    check_coreutils(Part::Whole);
}

macro_rules! programs {
    ($($quick:ident, $whole:ident: $trivial_command:literal, $list:literal;)*) => {$(
        #[test]
        fn $quick() {
            check($trivial_command, $list, Part::Quick);
        }

        #[test]
        #[ignore = "long"]
        fn $whole() {
            check($trivial_command, $list, Part::Whole);
        }
    )*};
}

programs! {
    sqlite, soak_sqlite: "sqlite3 -version", "sqlite.txt";
    perl, soak_perl: "perl -e 1", "perl.txt";
    python, soak_python: "python3 -V", "python.txt";
    openssl, soak_openssl: "openssl version", "openssl.txt";
}
