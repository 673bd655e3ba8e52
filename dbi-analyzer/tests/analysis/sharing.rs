//! Secrets that pass between processes, and very many secrets.

use crate::harness::Run;

#[test]
fn shared_mappings_share_their_taint() {
    let run = Run::of("sharing");
    for (case, probes) in [("mappings", 4), ("named_file", 2)] {
        let seen = run.observe(&[case]);
        seen.assert_probes(probes);
        assert_eq!([seen.observation.warnings, seen.observation.unfollowed].concat(), [""; 0]);
    }
}

#[test]
fn a_shared_block_has_one_history_and_a_private_one_has_one_for_each_process() {
    let repeats = ["shared_block", "private_block"].map(|case| {
        let repeats = Run::of("sharing").observe(&[case]).observation.repeats;
        (repeats.repeating_stores, repeats.repeating_blocks)
    });
    assert_eq!(repeats, [(4, 1), (0, 0)]);
}

#[test]
fn pipes_socket_pairs_and_files_yield_secrets_once_they_were_given_one() {
    Run::of("sharing").observe(&["channels"]).assert_probes(10);
}

#[test]
fn every_way_to_start_a_program_is_followed() {
    let seen = Run::of("sharing").observe(&["starts"]);
    assert_eq!(seen.observation.unfollowed, [""; 0]);
    let programs = seen.observation.profile.modules.iter().filter(|module| module.program);
    let secret_loads =
        programs.map(|it| it.sites.get(&seen.address("started_with")).unwrap().secret_loads);
    assert_eq!(secret_loads.sum::<u64>(), 4);
}

#[test]
fn gibibytes_of_secrets_move_with_mremap_and_take_an_eighth_of_their_size() {
    Run::of("sharing").observe(&["large_heap"]).assert_probes(4);
}
