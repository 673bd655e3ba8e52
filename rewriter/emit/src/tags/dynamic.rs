//! Computes the tags of an instruction's results, where they are not known.

use alloc::vec::Vec;

use cfx_x86::assembler::JRCXZ;
use cfx_x86::codes;
use cfx_x86::registers::Gpr;
use iced_x86::{Code, ConditionCode, Register};

use super::knowledge::Secrecy;
use super::rules::{Flow, Kind, Output};
use super::shuffles::Words;
use super::slots::{Lanes, Slot, Slots};
use super::transitions::store_known;
use crate::Emitter;
use crate::scratch::zero;

/// Follows `flow` for the slots that are `needed`, once the operand's tags are known or stored.
pub fn compute(e: &mut Emitter, flow: &Flow, needed: Slots) {
    let is_needed = |Output { lanes, .. }: &&Output| {
        let adds_nothing =
            e.known.secret.has(lanes.slot) || e.known.result(flow) == Secrecy::Public;
        needed.has(lanes.slot) && !(lanes.bits == 0 && adds_nothing)
    };
    let outputs: Vec<Output> = flow.outputs.iter().filter(is_needed).copied().collect();
    let partial = outputs.iter().filter(|output| !output.lanes.is_whole());
    let partial: Slots = partial.map(|output| output.lanes.slot).collect();
    match e.known.result(flow) {
        _ if e.known.is_all_secret || outputs.is_empty() => {}
        Secrecy::Secret => {}
        Secrecy::Public => e.scoped(|e| {
            for output in &outputs {
                if (partial - e.known.public).has(output.lanes.slot) {
                    store_known(e, output.lanes.slot.into());
                    e.borrow_flags();
                    clear(e, output.lanes);
                }
            }
        }),
        Secrecy::Unknown => e.scoped(|e| {
            store_known(e, partial);
            match flow.kind {
                Kind::Copy { size } => copy(e, flow, size, &outputs),
                Kind::Shuffle(words) => shuffle(e, words, outputs[0].lanes.slot),
                _ => combine(e, flow, &outputs),
            }
        }),
    }
    e.known.compute(flow);
}

/// The bytes that the tags of a copy's destination take, which may be both halves of a vector.
pub(crate) fn size_of_copy(destination: Slot, size: usize) -> usize {
    if size > 16 { 4 } else { destination.size() }
}

fn copy(e: &mut Emitter, flow: &Flow, size: usize, outputs: &[Output]) {
    let (from, to) = (flow.sources[0].slot, flow.outputs[0].lanes.slot);
    if from == to && size >= 8 * to.size() || outputs.is_empty() {
        return;
    }
    store_known(e, from.covering(size));
    let (loaded, stored) = (size.div_ceil(8), size_of_copy(to, size));
    let tags = e.borrow_gpr();
    emit!(e, codes::mov_zero_extended(loaded), tags.sized(4), from.address().data());
    emit!(e, codes::store(stored), to.address().data(), tags.sized(stored));
}

/// Keeps the flags.
fn shuffle(e: &mut Emitter, words: Words, output: Slot) {
    let tags = e.borrow_vector();
    zero(e, tags);
    for (word, position) in words.into_iter().zip(0..) {
        if let Some(word) = word.filter(|word| !e.known.public.has(word.slot)) {
            let source = word.slot.address().plus(word.number.into());
            emit!(e, codes::insert(1), tags.xmm(), tags.xmm(), source.data(), position);
        }
    }
    emit!(e, codes::extract(output.size()), output.address().data(), tags.xmm(), 0);
}

fn combine(e: &mut Emitter, flow: &Flow, outputs: &[Output]) {
    let unknown = e.known.unknown(flow.inputs());
    let mut sources: Vec<Lanes> = Vec::new();
    for lanes in flow.sources.iter().filter(|lanes| unknown.has(lanes.slot)) {
        match sources.iter_mut().find(|other| other.slot == lanes.slot) {
            Some(other) => other.bits |= lanes.bits,
            None => sources.push(*lanes),
        }
    }
    let is_coarse = |lanes: Lanes| lanes.bits & 0xf == 0xf;
    let is_plain = sources.iter().all(|lanes| is_coarse(*lanes))
        && outputs.iter().all(|output| output.lanes.is_whole());
    if let ([source], [output], true) = (&sources[..], outputs, e.pool.flags_live && is_plain)
        && source.slot == output.lanes.slot
    {
        return spread_in_place(e, *output);
    } else if e.pool.flags_live && is_plain && e.pool.dead_vectors() >= 2 {
        return combine_in_vectors(e, &sources, outputs);
    }
    e.borrow_flags();
    // An output that is an input too has no tag in those lanes unless the result is secret.
    let is_source = |output: &Output| unknown.has(output.lanes.slot);
    outputs.iter().filter(|output| !is_source(output)).for_each(|output| clear(e, output.lanes));
    let (last, others) = sources.split_last().expect("the result is unknown");
    let skip = |e: &mut Emitter, lanes: &Lanes, condition| {
        lanes.probe().test(e);
        e.assembler.skip(Some(condition))
    };
    let secret: Vec<_> = others.iter().map(|it| skip(e, it, ConditionCode::ne)).collect();
    let public = skip(e, last, ConditionCode::e);
    secret.into_iter().for_each(|jump| e.assembler.land(jump));
    for &Output { lanes, tags } in outputs {
        let code = if lanes.is_whole() { codes::store_immediate } else { codes::or_immediate };
        emit!(e, code(lanes.slot.size()), lanes.slot.address().data(), tags);
    }
    e.assembler.land(public);
}

/// Destroys the flags, unless the lanes are a whole slot.
fn clear(e: &mut Emitter, lanes: Lanes) {
    let (size, place) = (lanes.slot.size(), lanes.slot.address().data());
    if lanes.is_whole() {
        emit!(e, codes::store_immediate(size), place, 0);
    } else if lanes.bits != 0 {
        emit!(e, codes::and_immediate(size), place, lanes.slot.all_bits() & !lanes.bits);
    }
}

/// Keeps the flags. A loop's counter does not wait for its own tags, as it would through vectors.
fn spread_in_place(e: &mut Emitter, Output { lanes: Lanes { slot, .. }, tags }: Output) {
    let place = slot.address().data();
    e.borrow_exactly(Gpr::RCX);
    emit!(e, codes::mov_zero_extended(slot.size()), Register::ECX, place);
    let is_public = e.assembler.skip_by(JRCXZ);
    emit!(e, codes::store_immediate(slot.size()), place, tags);
    e.assembler.land(is_public);
}

/// Keeps the flags.
fn combine_in_vectors(e: &mut Emitter, sources: &[Lanes], outputs: &[Output]) {
    let (sum, other) = (e.borrow_vector().xmm(), e.borrow_vector());
    for (position, lanes) in sources.iter().enumerate() {
        let into = if position == 0 { sum } else { other.xmm() };
        emit!(e, codes::vector_scalar_load(lanes.slot.size()), into, lanes.slot.address().data());
        if position > 0 {
            emit!(e, codes::vector_or(16), sum, sum, into);
        }
    }
    zero(e, other);
    for _ in 0..2 {
        emit!(e, Code::VEX_Vpcmpeqd_xmm_xmm_xmmm128, sum, sum, other.xmm());
    }
    for Output { lanes: Lanes { slot, .. }, .. } in outputs {
        emit!(e, codes::extract(slot.size()), slot.address().data(), sum, 0);
    }
}
