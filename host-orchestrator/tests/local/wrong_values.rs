//! Programs that would compute wrong values under a guess about conventions or about other threads.

use cfx_formats::report::Verdict;

use crate::harness::Sandbox;

fn check_with(sandbox: &Sandbox, name: &str, analysed: &str, other: &str) {
    let secrets = if analysed.starts_with("key1") { "--secret-file key1" } else { "" };
    let verification = sandbox.harden(&format!("{secrets} -- ./{name} {analysed}")).verification;
    assert_eq!(verification.verdict, Verdict::Protected, "{verification:#?}");
    sandbox.assert_same_output(&format!("./{name}"), &format!("timeout 300 out/bin/{name}"), other);
}

/// One test for each file in `values/`, with the arguments of its analysis and of a run after that.
macro_rules! cases {
    ($($name:ident: $analysed:literal, $other:literal;)*) => {
        $(#[test]
        fn $name() {
            let sandbox = Sandbox::new();
            sandbox.compile(concat!("values/", stringify!($name)));
            check_with(&sandbox, stringify!($name), $analysed, $other);
        })*
    };
}

cases! {
    ms_abi: "key1 4", "key2 1";
    atomic_random: "20", "5000000";
    byte_lock: "key1 200", "key2 500000";
    seqlock: "key1 200", "key2 500000 print";
    neighbour_bytes: "key1 200", "key2 5000000";
    openmp: "key1 4000 1001 2", "key2 1000000 1001 10";
    public_counter: "key1 200", "key2 5000000 verbose";
}

#[test]
#[ignore = "a long run"]
fn soak_a_billion_racing_accesses() {
    const ROUNDS: u64 = 50_000_000;
    // With how many accesses to contested granules each makes in a round, at least.
    let cases = [
        ("atomic_random", "20", "N", 1),
        ("byte_lock", "key1 200", "key2 N", 8),
        ("seqlock", "key1 200", "key2 N print", 7),
        ("neighbour_bytes", "key1 200", "key2 N", 3),
        ("public_counter", "key1 200", "key2 N verbose", 1),
    ];
    for (name, analysed, other, _) in cases {
        let sandbox = Sandbox::new();
        sandbox.compile(&format!("values/{name}"));
        check_with(&sandbox, name, analysed, &other.replace('N', &ROUNDS.to_string()));
    }
    assert!(cases.iter().map(|(.., accesses)| accesses * ROUNDS).sum::<u64>() >= 1_000_000_000);
}

#[test]
fn flags_across_modules() {
    let (sandbox, name) = (Sandbox::new(), "flags_across_modules");
    let source = format!("values/{name}");
    sandbox.compile_with("cc", &source, "-DLIB -shared -o libbelow.so");
    sandbox.compile_with("cc", &source, &format!("-o {name} -L. -lbelow -Wl,-rpath,$ORIGIN"));
    check_with(&sandbox, name, "key1 9", "key2 3");
}

#[test]
fn a_program_reads_true_values_from_its_own_memory_or_gets_an_error() {
    let sandbox = Sandbox::new();
    sandbox.compile("values/proc_mem");
    sandbox.harden("--secret-file key1 -- ./proc_mem key1");
    assert_eq!(sandbox.run(0, "./proc_mem key1 key2").stdout, b"same\n");
    let output = sandbox.command("out/bin/proc_mem key1 key2").output().unwrap();
    assert!(
        matches!((output.status.code(), &output.stdout[..]), (Some(0), b"same\n") | (Some(2), b"")),
        "{output:?}"
    );
}
