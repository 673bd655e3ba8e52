//! Hardened programs behave as their originals do, on paths that no profile saw.
//!
//! A case is one source file in `programs/` whose first lines hold its directives:
//!
//! - `// build: COMMAND`, once for each way to build it. `every kind` stands for each compiler in `KINDS`;
//! - `// plugin: COMMAND` builds the same source as `plugin.so`, whose path is the program's argument;
//! - `// stops: TEXT` if the hardened program must stop with that message instead.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod harness;
mod racing;
mod reshaped;
mod sources;
mod surroundings;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_abi::layout::SHADOW_BASE;
use cfx_formats::settings::{Level, MaskGenerator, Masking};
use harness::{BASELINE, EVERYTHING, SECRETS_ONLY, assert_alike, harden, run, scratch};

/// glibc opens it to unwind a thread.
const UNWINDER: &str = "/usr/lib/x86_64-linux-gnu/libgcc_s.so.1";

const KINDS: [&str; 6] = [
    "cc -O2",
    "cc -O2 -no-pie -fno-pie",
    "cc -O2 -static",
    "cc -O2 -static-pie",
    "musl-gcc -O2",
    "musl-gcc -O2 -static",
];

fn commands(directive: &str) -> Vec<String> {
    match directive.strip_prefix("every kind") {
        Some(flags) => KINDS.map(|kind| format!("{kind}{flags}")).into(),
        None => vec![directive.into()],
    }
}

fn build(command: &str, source: &Path, output: PathBuf) -> PathBuf {
    let words: Vec<&str> = command.split(' ').collect();
    let built = run(Command::new(words[0]).arg(source).args(&words[1..]).arg("-o").arg(&output));
    assert!(built.status.success(), "{command}: {}", String::from_utf8_lossy(&built.stderr));
    output
}

fn check(file: &str) {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(file);
    let text = fs::read_to_string(&source).unwrap();
    let directives = |name: &'static str| {
        text.lines().filter_map(move |line| line.strip_prefix("// ")?.strip_prefix(name))
    };
    assert!(directives("build: ").next().is_some(), "{file} has no build directive");

    for (variant, command) in directives("build: ").flat_map(commands).enumerate() {
        let folder = scratch(&format!("{file}-{variant}"));
        let program = build(&command, &source, folder.join("program"));
        let plugin = directives("plugin: ")
            .next()
            .map(|command| build(command, &source, folder.join("plugin.so")));
        let plugins: Vec<PathBuf> = plugin.iter().cloned().chain([UNWINDER.into()]).collect();
        let outcome = |program: &Path| {
            run(Command::new(program)
                .args(&plugin)
                .env("SHADOW_BASE", SHADOW_BASE.to_string())
                .current_dir(&folder))
        };
        let original = outcome(&program);
        assert!(!original.stdout.is_empty(), "{file} printed nothing: {original:?}");
        // The strongest masking for every build, and the others for the first.
        for masking in
            [EVERYTHING, SECRETS_ONLY, BASELINE].iter().take(if variant == 0 { 3 } else { 1 })
        {
            let hardened = outcome(&harden(
                &program,
                &plugins,
                masking,
                &scratch(&format!("{file}-{variant}/hardened")),
            ));
            if let Some(message) = directives("stops: ").next() {
                assert_eq!(hardened.status.code(), Some(126), "{hardened:?}");
                assert!(
                    String::from_utf8_lossy(&hardened.stderr).contains(message),
                    "{hardened:?}"
                );
            } else {
                assert_alike(&original, &hardened, &format!("{file}, {command}, {masking:?}"));
            }
        }
    }
}

macro_rules! cases {
    ($($(#[$attribute:meta])* $name:ident: $file:literal,)*) => {$(
        #[test]
        $(#[$attribute])*
        fn $name() {
            check($file);
        }
    )*};
}

cases! {
    backtraces: "backtraces.c",
    a_bare_library: "bare_library.c",
    cancellation_anywhere: "cancellation_anywhere.cc",
    registers_that_optimized_code_borrows: "borrowed_registers.c",
    data_in_text: "data_in_text.c",
    exceptions_across_libraries: "exceptions_across_libraries.cc",
    registers_at_landing_pads: "landing_pads.cc",
    jump_tables: "jump_tables.c",
    linking: "linking.c",
    conventions_outside_the_abi: "conventions.c",
    exceptions: "exceptions.cc",
    faults: "faults.c",
    jumps_between_stacks: "jumps.c",
    mappings: "mappings.c",
    plugins: "plugins.c",
    processes: "processes.c",
    signals: "signals.c",
    signals_between_two_stores: "torn_stores.c",
    signals_in_long_fills: "long_fills.c",
    sockets: "sockets.c",
    threads: "threads.c",
    children: "children.c",
    handlers_and_their_contexts: "contexts.c",
    exceptions_from_faults: "faults_thrown.cc",
    unusual_instructions: "instructions.c",
    kernel_interfaces: "interfaces.c",
    interprocess_communication: "ipc.c",
    large_memory: "large_memory.c",
    #[ignore = "takes 4 GiB of memory"]
    soak_large_transfers: "large_transfers.c",
    many_threads: "many_threads.c",
    limits_that_the_program_sets: "own_limits.c",
    rust_panics: "panics.rs",
    sandboxes: "sandboxes.c",
    large_public_transfers: "public_transfers.c",
    transfers_of_every_shape: "transfers.c",
    patched_constants: "patched_constants.c",
    memory_moved_over_constants: "moved_over_constants.c",
    string_instructions: "strings.c",
    reused_addresses: "reused_addresses.c",
    wiped_copies: "wiped_copies.c",
    an_unknown_call: "unknown_call.c",
    an_ioctl_that_holds_a_pointer: "pointer_ioctl.c",
    threads_racing_on_masked_words: "races.c",
    random_race_free_programs: "random_races.c",
    secrets_in_named_shared_memory: "shared_objects.c",
    threads_with_every_kind_of_lock: "locks.c",
    processes_sharing_a_granule: "shared_bytes.c",
    taking_turns: "turns.c",
    spinning_with_every_signal_blocked: "blocked_ticks.c",
    a_holder_that_is_stopped_or_killed: "lost_turns.c",
    #[ignore = "waits a second for each"]
    soak_processes_that_are_lost_in_a_handshake: "lost_handshakes.c",
    futexes_beside_secrets: "masked_futexes.c",
    memory_read_as_a_file: "own_memory.c",
    masked_return_addresses: "masked_returns.c",
    secret_and_public_copies_lie_apart: "separate_copies.c",
    an_unknown_ioctl: "unknown_ioctl.c",
    an_untranslated_instruction: "untranslated.c",
}

#[test]
fn an_unhardened_library_is_refused_by_name() {
    let folder = scratch("unhardened-library");
    let program = harden(Path::new("/usr/bin/ls"), &[], &SECRETS_ONLY, &folder);
    let output = run(Command::new(program).arg("-d").env("LD_PRELOAD", UNWINDER));
    assert_eq!(output.stdout, b".\n");
    assert!(
        String::from_utf8_lossy(&output.stderr).contains("libgcc_s.so.1 was not hardened"),
        "{output:?}"
    );
}

fn check_stock(program: &str, arguments: &[&str], masking: &Masking) {
    let name = Path::new(program).file_name().unwrap().display();
    let folder = scratch(&format!("stock-{name}-{}-{}", masking.level, masking.masks));
    let original = run(Command::new(program).args(arguments));
    assert!(original.status.success() && !original.stdout.is_empty(), "{original:?}");
    let hardened =
        run(Command::new(harden(Path::new(program), &[], masking, &folder)).args(arguments));
    assert_alike(&original, &hardened, &format!("{program}, {masking:?}"));
}

#[test]
fn stock_programs_survive_masking_everything() {
    let script = r#"my %h = map { $_ => sqrt } 1..500; printf "%s %.9f\n", $_, $h{$_} for sort keys %h; print `echo child`"#;
    check_stock("/usr/bin/perl", &["-e", script], &EVERYTHING);
    check_stock("/usr/bin/ls", &["-lR", "/usr/include/x86_64-linux-gnu"], &EVERYTHING);
    check_stock(
        "/usr/bin/bash",
        &["-c", "trap 'echo caught' USR1; kill -USR1 $$; echo $(echo a | tr a b)"],
        &EVERYTHING,
    );
}

#[test]
#[ignore = "takes minutes and 4 GB"]
fn soak_very_large_programs_survive_masking_everything() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs/exceptions.cc");
    let arguments =
        ["-quiet", "-imultiarch", "x86_64-linux-gnu", "-D_GNU_SOURCE", "-O2", source, "-o", "-"];
    check_stock("/usr/lib/gcc/x86_64-linux-gnu/12/cc1plus", &arguments, &EVERYTHING);
    // Its work is done by libLLVM.
    check_stock("/usr/bin/llvm-objdump", &["-d", "/usr/bin/true"], &EVERYTHING);
}

#[test]
fn every_level_and_generator_computes_the_same() {
    use MaskGenerator::{Aes, Rdrand, Weyl, Xorshift};
    for (level, masks) in [
        (Level::Enhanced, Xorshift),
        (Level::Max, Weyl),
        (Level::Enhanced, Aes),
        (Level::Max, Rdrand),
    ] {
        check_stock(
            "/usr/bin/sort",
            &["-r", "/usr/include/stdio.h"],
            &Masking { level, masks, ..EVERYTHING },
        );
    }
}
