//! gdb and `cfxctl locate` on a program whose saved frame pointers are masked.

use cfx_abi::layout::SHADOW_BASE;
use serde_json::Value;

use crate::harness::{Sandbox, text};

const GDB: &str = "gdb -q -nx -batch -iex 'set debuginfod enabled off'";
const CALLERS: [&str; 5] = ["compare", "lfind", "search", "main", "__libc_start_main"];

/// Starts the program, and goes on once it sleeps.
const WHILE_WAITING: &str = "rm -f waiting; out/bin/crasher key1 wait >/dev/null 2>&1 & pid=$!
    until [ -e waiting ] && ! grep -qv ') S ' /proc/$pid/task/*/stat; do kill -0 $pid || exit; sleep 0.05; done";

fn gdb(sandbox: &Sandbox, arguments: &str) -> String {
    let output = sandbox.shell(0, &format!("{GDB} {arguments} 2>&1"));
    text(&output.stdout)
}

/// The names of each backtrace's frames.
fn backtraces(transcript: &str) -> Vec<Vec<&str>> {
    let mut all = Vec::new();
    for line in transcript.lines().filter(|line| line.starts_with('#')) {
        if line.starts_with("#0 ") {
            all.push(Vec::new());
        }
        let name = line.split(" (").next().unwrap().rsplit(' ').next().unwrap();
        all.last_mut().unwrap().push(name);
    }
    all
}

fn passes_through(frames: &[&str], names: &[&str]) -> bool {
    let mut frames = frames.iter().map(|frame| frame.split(['[', '.']).next().unwrap());
    names.iter().all(|name| frames.any(|frame| frame == *name))
}

#[track_caller]
fn assert_shows(transcript: &str, innermost: &[&str]) {
    let names = [innermost, &CALLERS].concat();
    let is_shown = backtraces(transcript).iter().any(|frames| passes_through(frames, &names));
    assert!(is_shown, "no {names:?} in\n{transcript}");
}

/// One test, so that the program is hardened once.
#[test]
fn a_crash_can_be_traced() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/crasher");
    sandbox.harden("--secret-file key1 --public-randomness -- ./crasher key1 nothing");
    gdb_runs_it(&sandbox);
    gdb_stops_once_at_each_call(&sandbox);
    gdb_steps_through_it(&sandbox);
    gdb_attaches(&sandbox);
    gdb_reads_cores(&sandbox);
    addresses_lead_to_the_original(&sandbox);
    bad_places_are_explained(&sandbox);

    // The control: the original's way to unwind stops at a masked frame pointer.
    let is_whole = || {
        let transcript = gdb(&sandbox, "-ex run -ex bt --args out/bin/crasher key1 fault");
        let frames = backtraces(&transcript).pop().unwrap();
        assert!(frames.contains(&"fault"), "{transcript}");
        frames.windows(2).any(|pair| pair == ["search", "main"])
    };
    assert!(is_whole());
    sandbox.run(0, "objcopy --remove-section .debug_frame out/lib/crasher");
    assert!(!is_whole());
}

fn gdb_runs_it(sandbox: &Sandbox) {
    let commands = "-ex run -ex bt -ex 'gcore fault.core'";
    assert_shows(
        &gdb(sandbox, &format!("{commands} --args out/bin/crasher key1 fault")),
        &["fault"],
    );
    let commands = "-ex run -ex continue -ex bt -ex 'gcore abort.core'";
    let transcript = gdb(sandbox, &format!("{commands} --args out/bin/crasher key1 handle"));
    assert_shows(&transcript, &["raise", "abort", "on_fault", "fault"]);
}

/// Callers enter different versions of a function, and some skip its guards.
fn gdb_stops_once_at_each_call(sandbox: &Sandbox) {
    for (function, calls) in [("stir", 3), ("getppid", 1), ("lfind", 1)] {
        let commands = format!(
            "-ex 'set breakpoint pending on' -ex 'break {function}' -ex 'ignore 1 9' -ex run -ex 'info breakpoints'"
        );
        let transcript = gdb(sandbox, &format!("{commands} --args out/bin/crasher key1 nothing"));
        assert!(transcript.contains(&format!("already hit {calls} time")), "{transcript}");
    }
}

/// Through pushes, pops, rare paths, a PLT, lazy binding, a shared routine and the runtime's gate.
fn gdb_steps_through_it(sandbox: &Sandbox) {
    let steps = "stepi\nbt\n".repeat(400);
    sandbox.write("steps", format!("set breakpoint pending on\ntbreak stir\nrun\n{steps}"));
    let transcript = gdb(sandbox, "-x steps --args out/bin/crasher key1 stir");
    let all = backtraces(&transcript);
    assert_eq!(all.len(), 400, "{transcript}");
    for part in ["cold", "entry", "cfx_routine"] {
        assert!(all.iter().any(|frames| frames[0].contains(part)), "no {part} in {all:?}");
    }
    let lost: Vec<_> = all.iter().filter(|frames| !passes_through(frames, &CALLERS)).collect();
    assert!(lost.is_empty(), "{lost:?}");

    let commands = "-ex 'set breakpoint pending on' -ex 'tbreak stir' -ex run \
        -ex 'rbreak ^cfx_runtime::gate::serve' -ex continue -ex bt";
    assert_shows(
        &gdb(sandbox, &format!("{commands} --args out/bin/crasher key1 stir")),
        &["getppid"],
    );
}

/// gdb takes the shell's place, since some kernels let only a parent attach.
fn gdb_attaches(sandbox: &Sandbox) {
    let script =
        format!("{WHILE_WAITING}\nexec {GDB} -p $pid -ex 'thread apply all bt' -ex kill 2>&1");
    let transcript = text(&sandbox.shell(0, &script).stdout);
    assert_shows(&transcript, &["sleep"]);
    assert!(backtraces(&transcript).iter().any(|it| passes_through(it, &["pause", "rest"])));
}

fn gdb_reads_cores(sandbox: &Sandbox) {
    assert_shows(&gdb(sandbox, "-ex bt out/bin/crasher fault.core"), &["fault"]);
    assert_shows(
        &gdb(sandbox, "-ex bt out/bin/crasher abort.core"),
        &["abort", "on_fault", "fault"],
    );
}

fn addresses_lead_to_the_original(sandbox: &Sandbox) {
    let listing = text(&sandbox.run(0, "objdump -d --disassemble=fault crasher").stdout);
    let store = listing.lines().find(|line| line.contains("movl   $0x1,(%rdi)")).unwrap();
    let store = store.split(':').next().unwrap().trim();
    let expected = format!(
        "{}+0x{store} in fault+0x",
        sandbox.path("crasher").canonicalize().unwrap().display()
    );
    let locate = |arguments: &str| {
        let said = text(&sandbox.shell(0, &format!("$CFXCTL locate out {arguments}")).stdout);
        assert!(said.starts_with(&expected), "{arguments}: {said}, not {expected}");
        assert_eq!(said.ends_with(", accessing 0x0\n"), arguments.contains("segfault"), "{said}");
    };
    locate("--core fault.core");

    let transcript =
        gdb(sandbox, "-ex 'p/x $pc' -ex 'info proc mappings' out/bin/crasher fault.core");
    let number = |text: &str| u64::from_str_radix(text.trim_start_matches("0x"), 16).unwrap();
    let at = number(transcript.lines().find_map(|line| line.strip_prefix("$1 = ")).unwrap());
    let rows =
        transcript.lines().filter(|line| line.ends_with("lib/crasher") && line.starts_with(' '));
    let rows: Vec<Vec<u64>> =
        rows.map(|row| row.split_whitespace().take(4).map(number).collect()).collect();
    let code = rows.iter().find(|row| (row[0]..row[1]).contains(&at)).unwrap();
    let (start, size, offset) = (code[0], code[2], code[3] + at - code[0]);
    locate(&format!("--core fault.core {at:#x}"));
    locate(&format!("lib/crasher+{:#x}", at - rows[0][0]));
    locate(&format!("crasher+0x{store}"));
    let line = format!(
        "crasher[9]: segfault at {SHADOW_BASE:x} ip {at:016x} sp 00007f00 error 6 in crasher"
    );
    locate(&format!("'{line}[{start:x}+{size:x}]'"));
    locate(&format!("<<< 'other\n[1.5] {line}[{offset:x},{start:x}+{size:x}] likely on CPU 0'"));
    let other_build = format!("cfxctl locate out '{line}[{start:x}+{:x}]'", size + 4096);
    assert!(text(&sandbox.run(2, &other_build).stderr).contains("is not the one in this folder"));

    // The same instruction, in another process.
    let script = format!(
        "{WHILE_WAITING}\nbase=$(grep -m1 lib/crasher /proc/$pid/maps | cut -d- -f1)
        $CFXCTL locate out --json --pid $pid $(printf %x $((0x$base + {}))); kill $pid",
        at - rows[0][0]
    );
    let found: Value = serde_json::from_slice(&sandbox.shell(0, &script).stdout).unwrap();
    assert_eq!(found["locations"][0]["address"], number(store));
    assert_eq!(found["locations"][0]["symbol"], "fault");

    let aborted = text(&sandbox.run(0, "cfxctl locate out --core abort.core").stdout);
    assert!(aborted.contains("/libc.so.6+0x"), "{aborted}");
}

fn bad_places_are_explained(sandbox: &Sandbox) {
    sandbox.write("cut.core", &sandbox.read("fault.core")[..4000]);
    for (arguments, cause) in [
        ("out main", "cannot understand `main`"),
        ("out 0x1234", "add --core FILE or --pid N"),
        ("out libz.so+0x10", "not one of the folder's hardened files"),
        ("out crasher+0x7fffffff", "no code of the program"),
        ("out --core fault.core 0x10", "is in no file"),
        ("out --core crasher", "not the core file"),
        ("out --core cut.core", "cut short"),
        ("out", "no line about a crash"),
        ("nowhere 0x10", "nowhere/report.json"),
    ] {
        let said = text(&sandbox.run(2, &format!("cfxctl locate {arguments}")).stderr);
        assert!(said.contains(cause), "{arguments}: {said}");
    }
}

#[test]
fn a_stripped_program_is_named_by_its_debug_file() {
    let sandbox = Sandbox::new();
    sandbox.compile_with("musl-gcc", "programs/crasher", "-static -o full");
    sandbox.run(0, "objcopy --only-keep-debug full crasher.debug");
    sandbox.run(0, "objcopy --strip-all --add-gnu-debuglink=crasher.debug full crasher");
    sandbox.harden("-- ./crasher key1 nothing");
    gdb(&sandbox, "-ex run -ex 'gcore core' --args out/bin/crasher key1 fault");
    let located = || text(&sandbox.run(0, "cfxctl locate out --core core").stdout);
    assert!(located().contains(" in fault+0x"), "{}", located());
    sandbox.write("crasher.debug", sandbox.read("full"));
    assert!(located().contains(" in sub_"), "a file with another checksum counts: {}", located());
}
