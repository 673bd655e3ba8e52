//! Each pass of the optimizer, seen at work in the listing of a small function. That the code is right is
//! the checkers' business: these fail when it is merely slower.
#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

use std::fs;
use std::process::Command;

use cfx_formats::profile::{ModuleProfile, Site};
use cfx_formats::settings::Masking;
use cfx_rewriter::listing;

const EXECUTIONS: u64 = 100;

/// What the made-up profile says of the loads through RSI. It never saw an access through R8, and each through R9
/// ran a thousand times as often as the others.
#[derive(Clone, Copy)]
enum Secrets {
    Never,
    Sometimes,
    Always,
}

/// One version of the function.
struct Version {
    name: String,
    /// What is known at its start.
    entry: String,
    /// Each instruction, without its address, and with what the passes have noted.
    steps: Vec<String>,
    /// How many of its traces are not expected to run.
    unlikely: usize,
    /// What they have noted of whole traces.
    notes: Vec<String>,
}

/// Ends a function, and starts another that is busy without secrets.
const BESIDE_BUSY_CODE: &str = ".cfi_endproc; .cfi_startproc; mov eax, [r9]; jmp .";

/// The versions of a library's first function, in order.
fn versions(body: &str, secrets: Secrets) -> Vec<Version> {
    let folder = tempfile::tempdir().unwrap();
    let (source, library) = (folder.path().join("subject.s"), folder.path().join("subject.so"));
    let head = ".intel_syntax noprefix; .globl subject; .type subject, @function; subject:";
    fs::write(&source, format!("{head} .cfi_startproc; {body}; .cfi_endproc\n")).unwrap();
    let mut cc = Command::new("cc");
    let output =
        cc.args(["-shared", "-nostdlib", "-o"]).arg(&library).arg(&source).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let elf = fs::read(library).unwrap();
    let symbols = goblin::elf::Elf::parse(&elf).unwrap().dynsyms;
    let start = symbols.iter().map(|it| it.st_value).filter(|it| *it != 0).min().unwrap();

    let (mut profile, masking) = (ModuleProfile::default(), Masking::default());
    let unprofiled = listing(&elf, &profile, &masking).unwrap();
    let blocks = unprofiled.split("function ").next().unwrap();
    let secret_count = match secrets {
        Secrets::Never => 0,
        Secrets::Sometimes => EXECUTIONS / 2,
        Secrets::Always => EXECUTIONS,
    };
    for (address, text) in instructions(blocks).filter(|(address, _)| *address >= start) {
        if ["[", "push", "pop", "call", "ret"].iter().any(|sign| text.contains(sign))
            && !text.contains("[r8]")
        {
            let count = |operand| if text.contains(operand) { secret_count } else { 0 };
            let (secret_loads, secret_stores) = (count("[rsi"), count("[rdi"));
            let executions = if text.contains("[r9]") { 1000 * EXECUTIONS } else { EXECUTIONS };
            let site = Site { executions, secret_loads, secret_stores, ..Site::default() };
            profile.sites.insert(address, site);
        }
    }

    let (text, heading) = (listing(&elf, &profile, &masking).unwrap(), format!("{start:x}, "));
    println!("{text}");
    let versions = text.split("function ").filter_map(|version| version.strip_prefix(&heading));
    let parsed = versions.map(|version| Version {
        name: version.split_whitespace().next().unwrap().into(),
        entry: version.lines().nth(1).unwrap().into(),
        steps: instructions(version).map(|(_, text)| text.into()).collect(),
        unlikely: version.matches(", unlikely:").count(),
        notes: version.lines().filter_map(|line| Some(line.strip_prefix("  ; ")?.into())).collect(),
    });
    parsed.collect()
}

fn instructions(listing: &str) -> impl Iterator<Item = (u64, &str)> {
    let lines = listing.lines().filter_map(|line| line.strip_prefix("  ")?.split_once("  "));
    lines.map(|(address, text)| (u64::from_str_radix(address, 16).unwrap(), text))
}

/// The steps of the version that runs first.
fn steps(body: &str, secrets: Secrets) -> Vec<String> {
    versions(body, secrets).remove(0).steps
}

const SUM: &str = "mov rax, [rsi]; add rax, [rdx]; mov [rdi], rax; ret";

#[test]
fn a_function_gets_versions_for_what_it_met() {
    let names = |secrets| versions(SUM, secrets).into_iter().map(|it| it.name).collect::<Vec<_>>();
    assert_eq!(names(Secrets::Never), ["Clean", "Public"]);
    assert_eq!(names(Secrets::Sometimes), ["Clean", "Public", "Secret", "Wary"]);
    assert_eq!(names(Secrets::Always), ["Secret", "Wary"]);
}

#[test]
fn what_the_profile_calls_public_is_guarded_and_the_rest_taken_for_secret() {
    let [_, public, secret, wary] = &versions(SUM, Secrets::Sometimes)[..] else { panic!() };
    assert_eq!(public.entry, "trace0: public RDX RSI RDI; secret");
    assert_eq!(
        public.steps[..2],
        ["mov rax,[rsi]  ; loads NoMask", "add rax,[rdx]  ; loads NoMask"]
    );
    assert_eq!(
        secret.steps[..2],
        ["mov rax,[rsi]  ; loads Secret", "add rax,[rdx]  ; loads NoMask  ; 1 guards first"]
    );
    assert_eq!(wary.entry, "trace0: public; secret");
}

#[test]
fn a_value_that_is_only_copied_keeps_its_tags() {
    let copy = steps("mov rax, [rsi]; mov [rdi], rax; ret", Secrets::Always);
    assert_eq!(copy[..2], ["mov rax,[rsi]  ; loads Anything", "mov [rdi],rax"]);
}

#[test]
fn constants_are_loaded_without_their_masks() {
    let load = steps("add rax, [rip + 1f]; ret; 1: .quad 0", Secrets::Never);
    assert!(load[0].ends_with("; loads Unmasked"), "{load:?}");
}

#[test]
fn stores_to_different_words_share_a_mask_and_a_test_of_alignment() {
    let body = "add rax, [rsi]; mov [rdi], rax; mov [rdi + 8], rax; mov [rdi + 16], rax; \
                mov [rdi + 8], rax; xor eax, eax; ret";
    let expected = [
        "mov [rdi],rax  ; draws a mask, aligned  ; 1 guards first",
        "mov [rdi+8],rax  ; shares a mask, aligned",
        "mov [rdi+10h],rax  ; shares a mask, aligned",
        "mov [rdi+8],rax  ; draws a mask, aligned",
    ];
    assert_eq!(steps(body, Secrets::Always)[1..5], expected);
}

#[test]
fn the_guards_of_the_last_pops_move_to_where_the_flags_are_dead() {
    let body = "push rbx; push rbp; add eax, ecx; pop rbp; pop rbx; ret";
    let expected =
        ["add eax,ecx  ; 2 guards first", "pop rbp  ; loads Unmasked", "pop rbx  ; loads Unmasked"];
    assert_eq!(steps(body, Secrets::Never)[2..5], expected);
}

#[test]
fn a_load_moves_out_of_a_chain_of_carries() {
    let body = "add rax, rcx; mov r8, [rsi]; adc rdx, r8; ret";
    let expected = ["mov r8,[rsi]  ; loads Secret", "add rax,rcx", "adc rdx,r8"];
    assert_eq!(steps(body, Secrets::Always)[..3], expected);
}

#[test]
fn calls_and_jumps_skip_their_stubs() {
    let steps = steps("push rax; call other@PLT; pop rax; jmp other@PLT", Secrets::Never);
    assert!(steps[1].starts_with("call qword ptr ["), "{steps:?}");
    assert!(steps[3].starts_with("jmp qword ptr ["), "{steps:?}");
}

#[test]
fn a_clean_version_knows_every_general_register_to_be_public() {
    let entry = versions("mov eax, [rdx]; ret", Secrets::Never).remove(0).entry;
    assert!(entry.starts_with("trace0: public RAX RCX RDX RBX flags RBP RSI RDI R8"), "{entry}");
}

#[test]
fn among_many_secrets_only_clean_code_enters_a_clean_version() {
    let notes = |secrets| versions(SUM, secrets).remove(0).notes;
    assert_eq!(notes(Secrets::Sometimes), ["only for clean code"]);
    assert!(notes(Secrets::Never).is_empty());
}

#[test]
fn a_function_with_few_secrets_takes_nothing_for_secret() {
    let body = "add rax, [rsi]; .rept 8; mov rcx, [rdx]; .endr; ret";
    let [secret] = &versions(body, Secrets::Always)[..] else { panic!() };
    assert_eq!(secret.steps[0], "add rax,[rsi]  ; loads Anything");
}

#[test]
fn what_only_feeds_secrets_needs_no_guard() {
    let body = "mov rcx, [rdx]; add rcx, [rsi]; mov [rdi], rcx; xor eax, eax; ret";
    assert_eq!(steps(body, Secrets::Always)[0], "mov rcx,[rdx]  ; loads Secret");
    let returned = steps(&body.replace("xor eax, eax", "mov rax, [rdx]"), Secrets::Always);
    assert_eq!(returned[3], "mov rax,[rdx]  ; loads NoMask");
}

#[test]
fn guards_under_live_flags_are_merged() {
    let steps = steps("pop rbp; pop rbx; ret", Secrets::Never);
    assert_eq!(
        steps[..2],
        ["pop rbp  ; loads Unmasked  ; 2 guards first", "pop rbx  ; loads Unmasked"]
    );
}

#[test]
fn a_short_loop_keeps_its_masks_in_a_register() {
    let body = "1: mov rax, [rsi + rcx * 8]; add [rdi + rcx * 8], rax; inc rcx; jnz 1b; ret";
    let notes = versions(body, Secrets::Always).remove(0).notes;
    assert_eq!(notes, ["keeps a sequence", "keeps a copy of R11"]);
    // That is where the program's own xmm12 is fetched to.
    let reading = body.replace("inc rcx", "pxor xmm0, xmm12; inc rcx");
    assert_eq!(versions(&reading, Secrets::Always).remove(0).notes, [""; 0]);
}

#[test]
fn a_loop_over_bytes_does_eight_at_once() {
    let body = "1: movzx eax, byte ptr [rdx + rcx]; xor al, [rsi + rcx]; mov [rdi + rcx], al; \
                add rcx, 1; cmp rcx, r8; jne 1b; ret";
    assert_eq!(versions(body, Secrets::Always).remove(0).notes, ["gathers bytes"]);
    let sums = versions(&body.replace("xor al", "add al"), Secrets::Always).remove(0);
    assert!(sums.notes.is_empty());
}

#[test]
fn what_the_profile_never_saw_is_set_apart() {
    let body = "mov eax, [rdx]; test eax, eax; jz 1f; inc dword ptr [r8]; 1: ret";
    let versions = versions(body, Secrets::Never);
    assert_eq!(versions[0].unlikely, 1);
}

#[test]
fn flags_that_can_be_computed_again_are_lent_across_a_branch() {
    let body = "cmp rcx, 8; jb 1f; ret
        1: mov rax, [rdx]; mov rax, [rax]; lea rcx, [rcx + 1]; mov rax, [rax]; ret";
    let expected = [
        "mov rax,[rdx]  ; loads NoMask  ; borrows the flags",
        "mov rax,[rax]  ; loads NoMask  ; borrows the flags",
        "lea rcx,[rcx+1]",
        "mov rax,[rax]  ; loads NoMask",
    ];
    assert_eq!(steps(body, Secrets::Never)[3..7], expected);
}

#[test]
fn public_stores_under_live_flags_share_a_guard() {
    let steps = steps("mov [rdx], rcx; mov [rdx + 8], rcx; ret", Secrets::Never);
    assert_eq!(
        steps[..2],
        ["mov [rdx],rcx  ; meets no mask  ; 2 guards first", "mov [rdx+8],rcx  ; meets no mask"]
    );
}

#[test]
fn three_pops_share_a_guard_though_the_flags_are_dead() {
    let steps = steps("pop r12; pop rbp; pop rbx; xor eax, eax; ret", Secrets::Never);
    assert_eq!(steps[0], "pop r12  ; loads Unmasked  ; 3 guards first");
}

#[test]
fn outside_cryptography_a_length_is_not_taken_for_secret() {
    let first_load = |tail: &str| {
        let body = format!("{SUM}; {BESIDE_BUSY_CODE}; {tail}");
        versions(&body, Secrets::Always).remove(0).steps.remove(0)
    };
    assert_eq!(first_load(""), "mov rax,[rsi]  ; loads Anything");
    assert_eq!(first_load("aesenc xmm0, xmm1"), "mov rax,[rsi]  ; loads Secret");
}

#[test]
fn a_loop_beside_busy_code_is_optimized_though_it_never_ran() {
    let names = |body: &str| {
        let versions = versions(&format!("{body}; {BESIDE_BUSY_CODE}"), Secrets::Never);
        Vec::from_iter(versions.into_iter().map(|it| it.name))
    };
    assert_eq!(names("1: mov rax, [r8]; dec ecx; jnz 1b; ud2"), ["Clean"]);
    assert!(names("mov rax, [r8]; dec ecx; ud2").is_empty());
}

#[test]
fn what_a_caller_or_a_rare_path_holds_gets_no_guard_on_the_way_in() {
    let body = "push rbx; mov ebx, [rdx]; test ebx, ebx; jz 1f; mov [r8], rcx; 1: pop rbx; ret";
    assert_eq!(versions(body, Secrets::Never)[1].entry, "trace0: public RDX stack; secret");
}

#[test]
fn one_reserved_register_stays_at_home_where_each_load_would_spill() {
    let notes = |loads: usize| {
        let body = format!(
            ".irp n, 12,13,14,15; paddd xmm\\n, xmm0; .endr; .rept {loads}; paddd xmm1, [rsi]; .endr; ret"
        );
        versions(&body, Secrets::Always).remove(0).notes
    };
    assert_eq!(notes(1), ["holds 4 reserved registers"]);
    assert_eq!(notes(4), ["holds 3 reserved registers"]);
}

#[test]
fn a_loop_that_computes_beside_secrets_takes_its_data_for_secret_though_it_never_ran() {
    let first_load = |steps: usize| {
        let rest = ".rept 60; mov rcx, rdx; .endr";
        let body = format!(
            "1: mov eax, [r8]; .rept {steps}; shr eax, 1; .endr; mov [r8], eax; dec ecx; jnz 1b; \
             add eax, [rsi]; {rest}; mov [rdi], eax; ret; {BESIDE_BUSY_CODE}"
        );
        versions(&body, Secrets::Always).remove(0).steps.remove(0)
    };
    assert_eq!(first_load(8), "mov eax,[r8]  ; loads Secret");
    assert_eq!(first_load(2), "mov eax,[r8]  ; loads Anything");
}
