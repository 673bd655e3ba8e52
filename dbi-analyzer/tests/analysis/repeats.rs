//! Which stores are judged, and which repeat.

use cfx_formats::repeats::BoundaryStores;

use crate::harness::Run;

#[test]
fn a_block_that_alternates_repeats() {
    let seen = Run::of("repeats").observe(&["two_states"]);
    let repeats = &seen.observation.repeats;
    assert_eq!(
        (repeats.secret_stores, repeats.repeating_stores, repeats.repeating_blocks),
        (10, 8, 1)
    );
    assert_eq!(seen.repeats_at("alternating"), 8);
    assert_eq!(repeats.timeline.rows, ["ooxxxxxxxx"]);
    assert!(repeats.leaks());
    let site = seen.site("alternating");
    assert_eq!((site.executions, site.secret_stores, site.secret_loads), (10, 10, 0));
}

#[test]
fn the_state_before_the_first_secret_counts_and_a_public_wipe_does_not() {
    let seen = Run::of("repeats").observe(&["first_state"]);
    assert_eq!([seen.repeats_at("secret_zero"), seen.repeats_at("public_zero")], [1, 0]);
    let overwrites = ["secret_zero", "public_zero"].map(|it| seen.site(it).secret_overwrites);
    assert_eq!(overwrites, [0, 1]);
    assert!(seen.observation.repeats.leaks());
}

#[test]
fn masks_of_32_bits_repeat() {
    let repeats = Run::of("repeats").observe(&["masked_32"]).observation.repeats;
    // 200,000 stores make 2e10 pairs of states.
    assert!(repeats.repeating_stores > 0 && repeats.leaks(), "{repeats:?}");
    // The picture is of a sample, and still has the rare repeats.
    let [row] = &repeats.timeline.rows[..] else { panic!("{repeats:?}") };
    assert!((1..=repeats.repeating_stores).contains(&(row.matches('x').count() as u64)), "{row}");
    assert!(!row.contains('.'), "{row}");
}

#[test]
fn a_store_beside_a_secret_is_judged_within_its_granule() {
    let labels = ["same_32", "same_64", "other_64", "before_secret", "whole"];
    let seen = Run::of("repeats").observe(&["splits"]);
    assert_eq!(labels.map(|label| seen.site(label).splits32), [1, 0, 0, 1, 0]);
    assert_eq!(labels.map(|label| seen.site(label).splits64), [1, 1, 0, 1, 0]);
    assert_eq!(labels.map(|label| seen.repeats_at(label)), [1, 1, 0, 1, 0]);
}

#[test]
fn atomic_words_count() {
    let repeats = Run::of("repeats").observe(&["atomics"]).observation.repeats;
    assert_eq!(repeats.atomic_words, BoundaryStores { secret_stores: 4, repeating_stores: 3 });
    assert_eq!((repeats.secret_stores, repeats.repeating_stores), (4, 3));
}
