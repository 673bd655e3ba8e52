//! Which stores are judged, and which repeat.

use cfx_formats::repeats::BoundaryStores;
use cfx_formats::settings::Level;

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
    assert!(repeats.exceeds_chance());
    let site = seen.site("alternating");
    assert_eq!((site.executions, site.secret_stores, site.secret_loads), (10, 10, 0));
}

#[test]
fn the_state_before_the_first_secret_counts_and_a_public_wipe_does_not() {
    let seen = Run::of("repeats").observe(&["first_state"]);
    assert_eq!([seen.repeats_at("secret_zero"), seen.repeats_at("public_zero")], [1, 0]);
    let overwrites = ["secret_zero", "public_zero"].map(|it| seen.site(it).secret_overwrites);
    assert_eq!(overwrites, [0, 1]);
    assert!(seen.observation.repeats.exceeds_chance());
}

#[test]
fn masks_of_32_bits_repeat_within_chance_and_masks_of_8_do_not() {
    let repeats = Run::of("repeats").observe(&["masked_32"]).observation.repeats;
    // 200,000 stores make 2e10 pairs of states.
    assert!((4.6..4.7).contains(&repeats.expected_by_chance), "{repeats:?}");
    assert!(repeats.repeating_stores > 0 && !repeats.exceeds_chance(), "{repeats:?}");
    // The picture is of a sample, and still has the rare repeats.
    let [row] = &repeats.timeline.rows[..] else { panic!("{repeats:?}") };
    assert!((1..=repeats.repeating_stores).contains(&(row.matches('x').count() as u64)), "{row}");
    assert!(!row.contains('.'), "{row}");
    assert!(Run::of("repeats").observe(&["masked_8"]).observation.repeats.exceeds_chance());
}

#[test]
fn splits_are_recorded_for_both_granules_and_judged_for_the_level() {
    let labels = ["same_32", "same_64", "other_64", "before_secret", "whole"];
    for (level, judged) in [
        (Level::Fast, [0, 0, 0, 0, 0]),
        (Level::Enhanced, [1, 0, 0, 1, 0]),
        (Level::Max, [1, 1, 0, 1, 0]),
    ] {
        let seen = Run { level, ..Run::of("repeats") }.observe(&["splits"]);
        assert_eq!(labels.map(|label| seen.site(label).splits32), [1, 0, 0, 1, 0]);
        assert_eq!(labels.map(|label| seen.site(label).splits64), [1, 1, 0, 1, 0]);
        assert_eq!(labels.map(|label| seen.repeats_at(label)), judged);
    }
}

#[test]
fn atomic_words_are_counted_apart() {
    let repeats = Run::of("repeats").observe(&["atomics"]).observation.repeats;
    assert_eq!(repeats.atomic_words, BoundaryStores { secret_stores: 4, repeating_stores: 3 });
    assert_eq!((repeats.secret_stores, repeats.exceeds_chance()), (0, false));
}
