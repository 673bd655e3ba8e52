//! The program under analysis can write to the journal, so its reader must bear any contents.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::Command;

use cfx_analyzer::{Error, Observation, Session};
use cfx_journal::FILE_SIZE;
use fastrand::Rng;

use crate::harness::{Run, build_with};

/// A session in which a small program has run, and the words of its journal.
fn recorded(run: &Run) -> (Session, Vec<u64>) {
    let session = run.session();
    assert!(run.command(&session, &["two_states"]).status().unwrap().success());
    let file = File::open(run.path("session/journal")).unwrap();
    let word = |position: u64| {
        let mut bytes = [0; 8];
        file.read_exact_at(&mut bytes, 8 * position).unwrap();
        u64::from_le_bytes(bytes)
    };
    (session, (0..word(1)).map(word).collect())
}

fn small_run() -> Run {
    Run::of_file(build_with("repeats", "musl-gcc -static"))
}

fn read(run: &Run, session: &Session, words: &[u64]) -> Result<Observation, Error> {
    let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
    let file = File::options().write(true).open(run.path("session/journal")).unwrap();
    file.write_all_at(&bytes, 0).unwrap();
    session.clone().finish(Path::new("/"))
}

fn read_mutants(seed: u64, count: usize) {
    let (run, mut rng) = (small_run(), Rng::with_seed(seed));
    let (session, words) = recorded(&run);
    let (original, mut changed, mut refused) = (read(&run, &session, &words).unwrap(), 0, 0);
    for _ in 0..count {
        let mut mutant = words.clone();
        for _ in 0..rng.u8(1..20) {
            let [at, other] = [(); 2].map(|()| rng.usize(..words.len()));
            mutant[at] = match rng.u8(..6) {
                0 => u64::MAX - rng.u64(..4),
                1 => words[other],
                2 => other as u64,
                // A tag: the kind, the number of fields and the length of the tail.
                3 => rng.u64(..16) | rng.u64(..20) << 8 | rng.u64(..) >> rng.u32(16..64) << 16,
                _ => mutant[at] ^ 1 << rng.u32(..64),
            };
        }
        match read(&run, &session, &mutant) {
            Ok(observation) => {
                changed += usize::from(observation != original);
            }
            Err(_) => refused += 1,
        }
    }
    assert!(changed > count / 2 && refused > 0, "{changed} changed, {refused} refused");
}

#[test]
fn a_damaged_journal_is_refused_or_summed_up() {
    read_mutants(1, 2000);
}

#[test]
#[ignore = "takes a minute"]
fn soak_a_damaged_journal_is_refused_or_summed_up() {
    read_mutants(2, 100_000);
}

#[test]
fn a_length_that_the_journal_only_claims_is_not_read() {
    let run = small_run();
    let (session, mut words) = recorded(&run);
    for (length, reason) in [(FILE_SIZE as u64 / 8, "overwrote"), (u64::MAX, "outgrew 2 GiB")] {
        words[1] = length;
        let error = read(&run, &session, &words).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
}

#[test]
fn a_module_that_has_become_a_pipe_or_huge_is_not_read() {
    let mut run = small_run();
    fs::copy(&run.program, run.path("program")).unwrap();
    run.program = run.path("program");
    let (session, words) = recorded(&run);
    let warning = || read(&run, &session, &words).unwrap().warnings.concat();
    File::options().write(true).open(&run.program).unwrap().set_len(1 << 36).unwrap();
    assert!(warning().contains("larger than 4 GiB"));
    fs::remove_file(&run.program).unwrap();
    assert!(Command::new("mkfifo").arg(&run.program).status().unwrap().success());
    assert!(warning().contains("no regular file"));
}
