//! The cost of each byte of code, from libcrypto to more than ten times its size.

use std::fs;

use goblin::elf::Elf;

use crate::meter;

const FILES: [&str; 3] = [
    "/usr/lib/x86_64-linux-gnu/libcrypto.so.3",
    "/usr/lib/gcc/x86_64-linux-gnu/12/cc1plus",
    "/usr/lib/x86_64-linux-gnu/libLLVM-14.so.1",
];

/// Prints the table in docs/performance.md. Time depends on the machine's load, so only memory is judged.
#[test]
#[ignore = "takes minutes and 4 GB"]
fn soak_cost_grows_linearly_with_code() {
    let mut first = None;
    println!("file, MB of code, seconds, MB allocated, MB written; code, time and memory ratios");
    let ratios = FILES.map(|path| {
        let file = fs::read(path).unwrap();
        let sections = Elf::parse(&file).unwrap().section_headers;
        let code: u64 = sections.iter().filter(|it| it.is_executable()).map(|it| it.sh_size).sum();
        let measured = meter::rewritten(&file);
        let written = measured.outcome.unwrap().elf.len() as f64 / 1e6;
        let figures =
            [code as f64 / 1e6, measured.time.as_secs_f64(), measured.memory as f64 / 1e6];
        let first: [f64; 3] = *first.get_or_insert(figures);
        let ratios = [0, 1, 2].map(|figure| figures[figure] / first[figure]);
        println!("{path}, {figures:.1?}, {written:.0}; {ratios:.1?}");
        ratios
    });
    assert!(ratios.iter().any(|[code, ..]| *code >= 10.0));
    // A vector that has just doubled holds twice what it needs.
    assert!(ratios.iter().all(|[code, _, memory]| *memory < 2.0 * code));
}
