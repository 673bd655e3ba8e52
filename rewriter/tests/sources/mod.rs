//! Just the secret input is masked, wherever it has been.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_abi::layout::SHADOW_BASE;
use cfx_rewriter::{PublicInput, Sources};

use crate::build;
use crate::harness::{SECRETS_ONLY, harden_for, run, scratch};

struct Subject {
    folder: PathBuf,
    launcher: PathBuf,
}

impl Subject {
    /// `sources` is given the folder, which holds a few files.
    fn new(name: &str, sources: impl FnOnce(&Path) -> Sources) -> Self {
        let folder = scratch(&format!("sources-{name}")).canonicalize().unwrap();
        fs::create_dir_all(folder.join("keys/old")).unwrap();
        fs::create_dir(folder.join("bin")).unwrap();
        for file in [
            "key",
            "other-key",
            "linked-key",
            "keys/old/key",
            "data",
            "other-data",
            "settings",
            "libplugin.so.1",
        ] {
            fs::write(folder.join(file), format!("{file:64}")).unwrap();
        }
        symlink("../linked-key", folder.join("keys/link")).unwrap();
        symlink("keys/old/key", folder.join("shortcut")).unwrap();
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sources/flows.c");
        let program =
            build(&format!("cc -O2 -DSHADOW_BASE={SHADOW_BASE}"), &source, folder.join("flows"));
        let launcher = harden_for(sources(&folder), &program, &SECRETS_ONLY, &folder.join("bin"));
        Self { folder, launcher }
    }

    /// Runs a line of shell in which `$0` is the hardened program. Lines of output are joined by commas.
    #[track_caller]
    fn check(&self, script: &str, expected: &str) {
        let output = run(Command::new("sh")
            .args(["-c", script])
            .arg(&self.launcher)
            .current_dir(&self.folder));
        let lines = String::from_utf8_lossy(&output.stdout).lines().collect::<Vec<_>>().join(", ");
        assert_eq!(lines, expected, "{script}: {output:?}");
    }
}

fn files(folder: &Path, names: &[&str]) -> Vec<PathBuf> {
    names.iter().map(|name| folder.join(name)).collect()
}

#[test]
fn named_sources_are_secret_and_nothing_else() {
    let subject = Subject::new("named", |folder| Sources {
        files: files(folder, &["key", "keys"]),
        sockets: vec![folder.join("private").display().to_string()],
        descriptors: vec![7],
        randomness: true,
        ..Sources::default()
    });
    subject.check(
        "$0 files key data keys/old/key keys/link shortcut other-key",
        "key secret, data public, keys/old/key secret, keys/link secret, shortcut secret, other-key public",
    );
    subject.check(
        "$0 ways_to_read",
        "pread secret, readv secret, beside public, mmap secret, dropped secret, same, mmap secret, \
         dropped secret, same, before secret, over public, mask 0",
    );
    subject.check(
        "$0 randomness",
        "getrandom secret, /dev/urandom secret, /dev/zero public, freed public",
    );
    subject.check("$0 sockets private open", "private secret, open public");
    subject.check(
        "$0 standard_input <data; $0 standard_input <data 7<&0",
        "input public, input secret",
    );
    subject.check("$0 standard_input <keys/old/key", "input secret");
    subject.check("$0 constants", "copy secret, beside public, a key in read-only memory");
}

#[test]
fn the_operator_names_more_sources() {
    let subject = Subject::new("operator", |_| Sources::default());
    subject.check(
        "CFX_SECRET_FILES='other-key, keys/' $0 files key other-key shortcut /dev/urandom",
        "key public, other-key secret, shortcut secret, /dev/urandom public",
    );
    subject
        .check("CFX_SECRET_SOCKETS=second $0 sockets first second", "first public, second secret");
    subject.check("echo password | CFX_SECRET_DESCRIPTORS=0 $0 standard_input", "input secret");
    subject.check(
        "env -i CFX_SECRET_ENV=WORD WORD=1234 WORDS=5678 $0 strings",
        "CFX_SECRET_ENV public, WORD secret, WORDS public",
    );
    subject.check(
        "CFX_SECRET_DESCRIPTORS=stdin $0 files 2>&1; echo $?",
        "cfx: CFX_SECRET_DESCRIPTORS=stdin: not a descriptor's number, 126",
    );
}

#[test]
fn a_key_is_found_under_any_name() {
    let subject = Subject::new("anywhere", |folder| Sources {
        files: files(folder, &["key"]),
        only_public: Some(PublicInput {
            files: files(folder, &["data", "settings"]),
            descriptors: Vec::new(),
            command: ["flows", "files", "-key", "key", "data"].map(String::from).into(),
            arguments: vec![4],
        }),
        ..Sources::default()
    });
    subject.check(
        "$0 files -key other-key other-data settings /etc/passwd libplugin.so.1",
        "other-key secret, other-data public, settings public, /etc/passwd public, libplugin.so.1 public",
    );
    // The key has moved into the place that the data had.
    subject.check("$0 files -v -key other-key data", "other-key secret, data public");
    subject.check("cat other-key | $0 standard_input", "input secret");
    subject.check("CFX_PUBLIC_FILES=$PWD $0 files other-key key", "other-key public, key secret");
}

#[test]
fn secrets_keep_their_tags_outside_the_process() {
    let subject = Subject::new("outside", |_| Sources {
        variables: vec!["PASSWORD".into()],
        ..Sources::default()
    });
    subject.check(
        "$0 own_objects",
        "cache public, cache secret, pipe public, sendfile secret, child secret, child secret",
    );
    subject.check("$0 title", "user ????");
    subject.check("$0 send_key | $0 standard_input", "input secret");
    subject.check("$0 send_key >saved; $0 files saved", "saved secret");
    subject.check(
        "$0 starting_another",
        "OTHER public, COPY secret, PASSWORD secret, argument public, argument secret, input secret",
    );
}

#[test]
fn registers_keep_their_tags_across_a_handler() {
    Subject::new("signals", |_| Sources::default()).check(
        "$0 signals",
        "frame secret, place public, shown, kept secret, other public, vector secret, sesame!, \
         frame secret, place public, shown, kept secret, other secret, vector secret, me!, 77",
    );
}

#[test]
fn a_scan_that_finds_nothing_leaves_its_destination_secret() {
    Subject::new("scans", |_| Sources::default()).check("$0 scans", "kept secret, length public");
}

#[test]
fn fields_that_are_packed_into_a_vector_keep_their_own_tags() {
    Subject::new("packing", |_| Sources::default())
        .check("$0 packing", "key secret, pointer public, pointer public, key secret");
}

#[test]
fn only_the_size_that_a_named_allocator_gets_is_public() {
    Subject::new("allocators", |_| Sources::default())
        .check("$0 allocators", "size public, flags secret, other secret");
}
