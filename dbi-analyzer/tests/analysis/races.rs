//! The warning about threads that race on masked memory.

use cfx_formats::settings::Level;

use crate::harness::Run;

#[test]
fn a_race_is_named_with_its_places() {
    for (arguments, labels) in [
        (&["neighbours"][..], &["racing_store"][..]),
        (&["neighbours", "in processes"], &["racing_store"]),
        (&["two_mutexes"], &["racing_store"]),
        (&["reader"], &["racing_store", "racing_load"]),
    ] {
        let seen = Run::of("races").observe(arguments);
        let [warning] = &seen.observation.warnings[..] else {
            panic!("{arguments:?}: {:?}", seen.observation.warnings)
        };
        let names = |label: &&str| warning.contains(&format!("{:#x}", seen.address(label)));
        assert!(warning.contains("race on masked memory") && labels.iter().all(names), "{warning}");
    }
}

#[test]
fn locks_separate_granules_and_public_data_draw_no_warning() {
    for (level, arguments) in [
        (Level::Enhanced, &["one_mutex"][..]),
        (Level::Enhanced, &["spin_lock"]),
        (Level::Enhanced, &["spin_lock", "in processes"]),
        (Level::Enhanced, &["own_granules"]),
        (Level::Enhanced, &["public_data"]),
        (Level::Fast, &["neighbours"]),
    ] {
        let seen = Run { level, ..Run::of("races") }.observe(arguments);
        assert_eq!(seen.observation.warnings, [""; 0], "{arguments:?}");
    }
}
