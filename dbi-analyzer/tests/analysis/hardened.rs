//! The conventions of hardened programs, as `programs/masking.c` imitates them.

use cfx_abi::layout::{SHADOW_BASE, THREAD_AREA_SIZE, THREAD_AREAS};
use cfx_abi::marker::GS_BASE_EMULATED;
use cfx_analyzer::Subject;
use cfx_formats::repeats::BoundaryStores;

use crate::harness::{Run, Seen, build_with};

fn observe(case: &str) -> Seen {
    let compiler = format!(
        "cc -static -DSHADOW_BASE={SHADOW_BASE} -DGS_BASE_EMULATED={GS_BASE_EMULATED} \
         -DTHREAD_AREA_SIZE={THREAD_AREA_SIZE} -DTHREAD_AREA={} -DTHREAD_AREAS_END={}",
        THREAD_AREAS.start, THREAD_AREAS.end
    );
    let run = Run::of_file(build_with("masking", &compiler));
    Run { subject: Subject::Hardened, ..run }.observe(&[case])
}

#[test]
fn masked_stores_pass_and_the_same_stores_with_zero_masks_fail() {
    let (masked, control) = (observe("masked"), observe("zero"));
    assert_eq!(masked.observation.repeats.repeating_stores, 0);
    assert_eq!(control.repeats_at("data_store"), 99);
    assert!(control.observation.repeats.exceeds_chance());
    assert!(masked.observation.repeats.expected_by_chance > 0.0);
    assert_eq!(control.observation.repeats.expected_by_chance, 0.0);

    let copies = BoundaryStores { secret_stores: 100, repeating_stores: 99 };
    assert_eq!(masked.observation.repeats.runtime_copies, copies);
    let secret_stores = ["mask_store", "data_store", "from_own_frame"];
    assert_eq!(secret_stores.map(|label| masked.site(label).secret_stores), [0, 100, 1]);
    assert_eq!(
        ["drawn", "other_thread_block"].map(|label| masked.site(label).secret_loads),
        [1, 1]
    );
}

#[test]
fn a_public_store_beside_a_secret_is_judged_unless_it_keeps_the_mask() {
    let seen = observe("split");
    let labels = ["keeps_mask", "narrows_mask", "has_no_mask"];
    assert_eq!(labels.map(|label| seen.site(label).splits32), [10; 3]);
    assert_eq!(labels.map(|label| seen.repeats_at(label)), [0, 9, 9]);
}
