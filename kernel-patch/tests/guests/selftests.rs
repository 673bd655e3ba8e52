//! The kernel's own tests of signals, ptrace and system calls end alike on both kernels.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use cfx_kernel_patch::initramfs::Initramfs;
use cfx_kernel_patch::kernel::Kernel;
use cfx_kernel_patch::machine::{Machine, Options};
use cfx_kernel_patch::{output_of, package_path};

/// These die part of the way through, on the unpatched kernel too. All others must pass.
const FAILING: [&str; 2] = ["fsgsbase", "mov_ss_trap"];
/// It takes longer than all the others together.
const SLOW: &str = "syscall_numbering";

/// How the selftests mark the start and the outcome of a case.
const MARKS: [&str; 7] = ["[RUN]", "[OK]", "[FAIL]", "[SKIP]", "ok ", "not ok ", "Bail out!"];

#[derive(Debug, PartialEq)]
struct Outcome<'a> {
    /// The rest of a case's line has addresses, which vary.
    marks: Vec<&'static str>,
    ending: &'a str,
}

fn outcome<'a>(console: &'a str, program: &str) -> Option<Outcome<'a>> {
    let (_, rest) = console.split_once(&format!("init: starting {program}\n"))?;
    let (output, rest) = rest.split_once(&format!("init: {program} ended: "))?;
    let mark = |line: &str| MARKS.into_iter().find(|mark| line.starts_with(mark));
    Some(Outcome { marks: output.lines().filter_map(mark).collect(), ending: rest.lines().next()? })
}

#[test]
fn selftests_agree() -> Result<()> {
    compare(false)
}

#[test]
#[ignore = "long"]
fn soak_slow_selftests_agree() -> Result<()> {
    compare(true)
}

fn compare(slow: bool) -> Result<()> {
    let folder = output_of(&mut Command::new(package_path("build-selftests.sh")))?;
    let mut programs: Vec<_> =
        fs::read_dir(folder)?.map(|file| Ok(file?.path())).collect::<Result<_>>()?;
    programs.sort();
    programs.retain(|path| path.ends_with(SLOW) == slow);
    ensure!(!programs.is_empty(), "no selftests were built");
    let initramfs =
        programs.iter().try_fold(Initramfs::new()?, |so_far, path| so_far.copy(path))?;

    let options = Options { megabytes: 256, ..Options::default() };
    let unpatched = Machine::run(Kernel::Unpatched, &initramfs, &options)?;
    let patched = Machine::run(Kernel::Patched, &initramfs, &options)?;
    for program in &initramfs.programs {
        let expected = outcome(&unpatched, program).with_context(|| unpatched.clone())?;
        let found = outcome(&patched, program).with_context(|| patched.clone())?;
        println!("{program}: {} marks, {}", found.marks.len(), found.ending);
        ensure!(found == expected, "{program}: {found:?}, not {expected:?}:\n{patched}");
        let should_pass = !FAILING.contains(&program.as_str());
        ensure!(found.ending == "exit 0" || !should_pass, "{program} fails on both:\n{patched}");
    }
    Ok(())
}
