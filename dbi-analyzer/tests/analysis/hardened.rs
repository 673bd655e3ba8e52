//! The conventions of hardened programs, as `programs/masking.c` imitates them.

use std::mem::offset_of;

use cfx_abi::layout::{BOUNCE, SHADOW_BASE, SIGNAL_STACK, THREAD_AREA_SIZE, THREAD_AREAS};
use cfx_abi::marker::GS_BASE_EMULATED;
use cfx_abi::thread::ThreadPages;
use cfx_analyzer::Subject;
use cfx_formats::repeats::BoundaryStores;

use crate::harness::{Run, Seen, build_with};

fn observe(case: &str, is_reference: bool) -> Seen {
    let compiler = format!(
        "cc -static -DSHADOW_BASE={SHADOW_BASE} -DGS_BASE_EMULATED={GS_BASE_EMULATED} \
         -DTHREAD_AREA_SIZE={THREAD_AREA_SIZE} -DTHREAD_AREA={} -DTHREAD_AREAS_END={} \
         -DBOUNCE={} -DSIGNAL_STACK={} -DOPERAND={} -DTAGS={} -DUNUSED_MASK={} -DSPILLS={}",
        THREAD_AREAS.start,
        THREAD_AREAS.end,
        BOUNCE.start,
        SIGNAL_STACK.start,
        offset_of!(ThreadPages, staging.operand),
        offset_of!(ThreadPages, block.tags),
        offset_of!(ThreadPages, block.generators.wide),
        offset_of!(ThreadPages, block.spills),
    );
    let run = Run::of_file(build_with("masking", &compiler));
    Run { subject: Subject::Hardened, is_reference, ..run }.observe(&[case])
}

#[test]
fn masked_stores_pass_and_the_same_stores_with_zero_masks_fail() {
    let (masked, control) = (observe("masked", false), observe("zero", false));
    assert_eq!(masked.observation.repeats.repeating_stores, 0);
    assert_eq!(control.repeats_at("data_store"), 99);
    assert_eq!([masked.unmasked_at("data_store"), control.unmasked_at("data_store")], [0, 100]);
    assert_eq!(masked.observation.repeats.secret_buffers, 2);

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
fn each_store_near_a_secret_needs_a_mask_that_is_whole_unused_and_new() {
    for is_reference in [true, false] {
        let seen = observe("rules", is_reference);
        for label in ["fresh", "wiped", "beside", "staged", "spilled", "word_spilled"] {
            assert_eq!([seen.unmasked_at(label), seen.repeats_at(label)], [0, 0], "{label}");
        }
        let unrepeated = "used_twice only_retagged half_new zero used_up wiped_under_kept_mask \
                          atomic staged_again spilled_again spilled_plain other_masked \
                          half_masked word_spilled_plain half_stalled";
        for label in unrepeated.split(' ') {
            assert_eq!([seen.unmasked_at(label), seen.repeats_at(label)], [200, 0], "{label}");
        }
        assert_eq!(["narrows_mask", "over_part"].map(|it| seen.unmasked_at(it)), [200; 2]);
        assert_eq!(seen.repeats_at("on_own_stack"), 199);

        let labels = ["from_tags", "from_shadow", "from_marked", "from_unmarked", "from_emptied"];
        assert_eq!(labels.map(|label| seen.site(label).secret_stores), [0, 0, 0, 200, 200]);
    }
}
