//! Judges the translator against the processor.
//!
//! An original instruction and its translation each run from the same random registers, flags and
//! values, the translation with random tags, and masks to match. The outcomes must agree, and the processor
//! also says which bytes of them depend on a secret.

mod blocks;
mod forms;
mod judge;
mod machine;
mod properties;
mod rivals;
mod scans;
mod state;
mod stepping;
mod trial;

use iced_x86::Instruction;

use judge::Verdict;
use machine::Machine;
use trial::{Liveness, Trial};

const LIBRARIES: [&str; 9] = [
    "libc.so.6",
    "libm.so.6",
    "ld-linux-x86-64.so.2",
    "libcrypto.so.3",
    "libsodium.so",
    "libmbedcrypto.so",
    "libmbedtls.so",
    "libmbedx509.so",
    "libwolfssl.so",
];

/// Runs `rounds` trials under each kind of liveness, and returns the forms whose original always faulted.
fn check(forms: &[Instruction], rounds: usize, seed: u64) -> Vec<String> {
    let mut machine = Machine::acquire();
    let mut random = fastrand::Rng::with_seed(seed);
    let (mut failures, mut never_ran, mut agreed) = (Vec::new(), Vec::new(), 0);
    'forms: for form in forms {
        let agreed_before = agreed;
        for liveness in Liveness::ALL.into_iter().flat_map(|liveness| vec![liveness; rounds]) {
            match judge::judge(&mut machine, &Trial::random(form, liveness, &mut random)) {
                Verdict::Agree => agreed += 1,
                Verdict::OriginalFaulted => {}
                Verdict::Differ(difference) => {
                    failures.push(format!("{form} ({:?}): {difference}", form.code()));
                    continue 'forms;
                }
            }
        }
        if agreed == agreed_before {
            never_ran.push(form.to_string());
        }
    }
    println!("{} forms, {agreed} trials agreed, {} forms never ran", forms.len(), never_ran.len());
    assert!(
        failures.is_empty(),
        "{} forms differ:\n{}",
        failures.len(),
        failures[..failures.len().min(60)].join("\n")
    );
    never_ran
}

#[test]
fn every_form_in_debians_libraries_translates_faithfully() {
    let forms = forms::in_libraries(&LIBRARIES);
    assert!(forms.len() > 500, "only {} forms were found", forms.len());
    assert_eq!(check(&forms, 32, 1), Vec::<String>::new(), "these forms were not checked");
}

#[test]
fn forms_decoded_from_random_bytes_translate_faithfully() {
    let forms = forms::from_random_bytes(2);
    let never_ran = check(&forms, 8, 3);
    assert!(never_ran.len() * 20 < forms.len(), "too many forms were not checked: {never_ran:?}");
}

#[test]
fn forms_of_avx512_translate_faithfully() {
    let forms = forms::of_avx512(6);
    assert_eq!(forms.len() > 3000, forms::has_avx512(), "{} forms were found", forms.len());
    if forms::has_avx512() {
        let never_ran = check(&forms, 2, 7);
        assert!(never_ran.len() * 20 < forms.len(), "too many were not checked: {never_ran:?}");
        let selects = |it: &Instruction| it.has_op_mask() && cfx_x86::avx512::is_move(it);
        check(&Vec::from_iter(forms.into_iter().filter(selects)), 16, 8);
    }
}

#[test]
fn the_checker_rejects_an_untranslated_load() {
    let mut machine = Machine::acquire();
    let load = forms::decode(&[0x48, 0x03, 0x07]);
    let mut random = fastrand::Rng::with_seed(4);
    let differs = |_: &usize| {
        let trial = Trial::random(&load, Liveness::Everything, &mut random);
        matches!(judge::compare(&mut machine, &trial, &trial.bytes), Verdict::Differ(_))
    };
    assert!((0..32).filter(differs).count() > 8);
}
