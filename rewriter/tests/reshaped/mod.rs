//! Files that a tool changes before or after they are hardened.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::build;
use crate::harness::{EVERYTHING, assert_alike, harden, harden_into, run, scratch};

fn built(command: &str, file: &str, folder: &Path) -> PathBuf {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(file);
    build(command, &source, folder.join("program"))
}

#[test]
fn stripped_files_still_run() {
    let programs = [
        ("c++ -O2 -g", "exceptions.cc"),
        ("cc -O2 -static", "linking.c"),
        ("cc -O2 -fuse-ld=gold -no-pie", "linking.c"),
        ("cc -O2 -fuse-ld=lld", "linking.c"),
        ("cc -O2 -fuse-ld=mold", "linking.c"),
        ("musl-gcc -O2", "jump_tables.c"),
    ];
    for (variant, (command, file)) in programs.into_iter().enumerate() {
        let folder = scratch(&format!("stripped-{variant}"));
        let program = built(command, file, &folder);
        let original = run(&mut Command::new(&program));
        assert!(original.status.success() && !original.stdout.is_empty(), "{original:?}");
        for tool in ["strip", "llvm-strip"] {
            let folder = scratch(&format!("stripped-{variant}/{tool}"));
            let launcher = harden_into(&folder, &program, &[], &EVERYTHING, &folder);
            for file in fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path()) {
                let before = fs::metadata(&file).unwrap().len();
                let stripped = run(Command::new(tool).arg(&file));
                assert!(stripped.status.success() && stripped.stderr.is_empty(), "{stripped:?}");
                assert!(fs::metadata(&file).unwrap().len() < before, "{tool} left {file:?} alone");
            }
            assert_alike(
                &original,
                &run(&mut Command::new(launcher)),
                &format!("{command}, {tool}"),
            );
        }
    }
}

#[test]
fn files_need_no_section_headers() {
    let programs = [
        ("c++ -O2", "exceptions.cc"),
        ("c++ -O2 -static", "exceptions.cc"),
        ("cc -O2 -no-pie -fno-pie -Wl,-z,noseparate-code", "data_in_text.c"),
    ];
    for (variant, (command, file)) in programs.into_iter().enumerate() {
        let folder = scratch(&format!("sectionless-{variant}"));
        let program = built(command, file, &folder);
        // With `dd`, since a file that this process has open for writing cannot be run by its other threads.
        for (field, size) in [("seek=40", "count=8"), ("seek=60", "count=4")] {
            let (zeros, output) = (["if=/dev/zero", "bs=1", "conv=notrunc"], program.display());
            let mut command = Command::new("dd");
            command.args(zeros).args([field, size]).arg(format!("of={output}"));
            assert!(run(&mut command).status.success());
        }
        let original = run(&mut Command::new(&program));
        assert!(original.status.success() && !original.stdout.is_empty(), "{original:?}");
        let folder = scratch(&format!("sectionless-{variant}/hardened"));
        let launcher = harden(&program, &[], &EVERYTHING, &folder);
        assert_alike(&original, &run(&mut Command::new(launcher)), command);
    }
}
