//! Does eight bytes at once in a loop that copies or combines bytes, since each byte that it stored alone
//! would rewrite its whole granule.
//!
//! Such a loop has one *lane*: a register that gets a byte, and may be combined with other bytes and stored. All
//! its other instructions only count. The wide way runs the lane's instructions once, on words. It is taken
//! while the loop is sure to reach all eight bytes, they do not overlap, and no other thread could tell.

mod code;

use cfx_abi::tags::GRANULE;
use cfx_emit::tags::{Secrecy, Slot};
use cfx_emit::{Address, Expect};
use cfx_x86::classes::Class;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Code, ConditionCode, Mnemonic, OpKind, Register};

use super::ir::{Role, Step, Trace, TraceId};
use super::values::{Place, Values};

const LONGEST_LOOP: usize = 64;

/// Each pair of them is tested for overlap.
const MOST_STREAMS: usize = 4;

/// All addresses are in terms of the registers at the loop's head.
pub struct Gathering {
    /// The position of the loop's jump.
    pub jump: usize,
    pub lane: Gpr,
    pub streams: Vec<Stream>,
    /// What the loads are compiled for.
    pub expect: Expect,
    /// Absent if one iteration does all eight bytes.
    pub count: Option<Count>,
    /// What all iterations but the last add to each register.
    pub growths: Vec<(Gpr, i64)>,
    /// The positions of the steps that count, which are run for that last one.
    pub counting: Vec<usize>,
    /// Whether the lane's last byte outlasts them.
    pub keeps_lane: bool,
}

/// One of the lane's instructions, and the eight bytes that it reaches.
#[derive(Clone, Copy)]
pub struct Stream {
    /// For a word.
    pub code: Code,
    pub lowest: Address,
    pub is_descending: bool,
    pub stores: bool,
}

/// The loop goes on for long enough if `larger - smaller` is above `least`, without sign.
#[derive(Clone, Copy)]
pub struct Count {
    pub larger: Address,
    pub smaller: Address,
    pub least: i32,
}

/// If the trace is a loop that first loads a byte: its steps, and the register that gets that.
fn byte_loop(id: TraceId, trace: &Trace) -> Option<(&[Step], Gpr)> {
    let closes = |step: &Step| matches!(step.role, Role::Jump(Some(to)) if to == id);
    let body = &trace.steps[..=trace.steps.iter().take(LONGEST_LOOP).position(closes)?];
    let first = &body.iter().find(|step| step.touches_memory())?.instruction;
    Some((
        body,
        Gpr::containing(first.op0_register()).filter(|_| first.code() == Code::Movzx_r32_rm8)?,
    ))
}

pub fn may_apply(id: TraceId, trace: &Trace) -> bool {
    byte_loop(id, trace).is_some()
}

/// Must come after the passes that make assumptions.
pub fn plan(id: TraceId, trace: &Trace) -> Option<Gathering> {
    let (body, lane) = byte_loop(id, trace)?;
    let (jump, others) = body.split_last()?;
    let is_plain =
        |step: &Step| matches!(step.role, Role::Plain) && !step.is_pinned && !step.is_special;
    let lanes = Vec::from_iter((0..others.len()).filter(|at| others[*at].touches_memory()));
    let live = body[0].live_before();
    if jump.instruction.condition_code() != ConditionCode::ne
        || body.iter().any(|step| step.boundary != Some(step.index))
        || !others.iter().all(is_plain)
        || trace.assumptions.iter().any(|(steps, _)| steps.contains(&others.len()))
        || live.overlaps(RegisterSet::FLAGS | RegisterSet::gpr(lane))
    {
        return None;
    }

    let iterations = [1, 2, 4, 8].into_iter().find_map(|iterations| {
        let unrolled =
            Vec::from_iter(body.iter().cycle().take(iterations * body.len() + 1).cloned());
        let values = Values::along(&unrolled);
        let starts = (0..iterations).map(|number| number * body.len());
        let accesses =
            Vec::from_iter(starts.flat_map(|start| lanes.iter().map(move |at| start + at)));
        Some((iterations, streams(&unrolled, &values, &accesses, lane)?, values))
    });
    let (iterations, streams, values) = iterations?;
    let counting = Vec::from_iter((0..others.len()).filter(|at| !lanes.contains(at)));
    let keeps_lane = keeps_lane(others, &values, &counting, lane)?;
    let sets_flags =
        others.iter().rposition(|it| it.effects.changes.overlaps(RegisterSet::FLAGS))?;
    // `inc` and `dec` leave the carry of the lane's last instruction.
    if !counting.contains(&sets_flags)
        || !(others[sets_flags].effects.replaces).contains(jump.live_before() & RegisterSet::FLAGS)
    {
        return None;
    }
    let growth = |it: Gpr| {
        Some((it, values[body.len()].growth(&values[0], it)?.wrapping_mul(iterations as i64 - 1)))
    };
    let mut growths: Vec<_> = live.gprs().map(growth).collect::<Option<_>>()?;
    growths.retain(|(_, growth)| *growth != 0);
    let count = match iterations {
        1 => None,
        _ => Some(count(body, &values, sets_flags, iterations)?),
    };

    let expect = expectation(lanes.iter().map(|at| &others[*at]), lane)?;
    Some(Gathering {
        jump: others.len(),
        lane,
        streams,
        expect,
        count,
        growths,
        counting,
        keeps_lane,
    })
}

/// See [`Gathering::keeps_lane`]. `None` unless the `counting` steps do no more than that, and leave the lane's bytes alone.
fn keeps_lane(steps: &[Step], values: &[Values], counting: &[usize], lane: Gpr) -> Option<bool> {
    let (last_access, lane) =
        (steps.iter().rposition(Step::touches_memory)?, RegisterSet::gpr(lane));
    counting.iter().try_fold(true, |holds_byte, &at| {
        let Step { instruction, effects, class, .. } = &steps[at];
        let counts = *class == Class::Inert
            || instruction.mnemonic() == Mnemonic::Cmp
            || values[at].follows(instruction)
                && !effects.changes.overlaps(RegisterSet::gpr(Gpr::RSP));
        let disturbs = holds_byte && effects.reads.overlaps(lane)
            || at < last_access && effects.changes.overlaps(lane);
        (counts && !disturbs).then_some(holds_byte && !effects.changes.overlaps(lane))
    })
}

/// `None` if they store only public bytes, which rewrite nothing.
fn expectation<'a>(accesses: impl Iterator<Item = &'a Step> + Clone, lane: Gpr) -> Option<Expect> {
    let after = |step: &Step, slot: Slot| step.known_after(step.known).secrecy(slot.into());
    let stored = || accesses.clone().filter_map(|step| Some(after(step, step.flow.stored?)));
    let is_secret = stored().all(|it| it == Secrecy::Secret)
        && after(accesses.clone().last()?, Slot::gpr(lane)?) == Secrecy::Secret;
    let expect = if is_secret { Expect::Secret } else { Expect::Anything };
    stored().any(|it| it != Secrecy::Public).then_some(expect)
}

/// If the `accesses` are eight rounds of the same instructions, each on the byte beside its last.
fn streams(
    steps: &[Step],
    values: &[Values],
    accesses: &[usize],
    lane: Gpr,
) -> Option<Vec<Stream>> {
    let width = accesses.len() / GRANULE;
    if !accesses.len().is_multiple_of(GRANULE) || width > MOST_STREAMS {
        return None;
    }
    let stream = |position: usize| {
        let rounds = || accesses[position..].iter().step_by(width);
        let Step { instruction, effects, .. } = &steps[accesses[position]];
        let place = |at: &usize| values[*at].place_of(&steps[*at].instruction);
        let places: Vec<Place> = rounds().map(place).collect::<Option<_>>()?;
        let stride = places[1].offset.wrapping_sub(places[0].offset);
        let is_next = |pair: &[Place]| {
            pair[1] == Place { offset: pair[0].offset.wrapping_add(stride), ..pair[0] }
        };
        let is_alike = |at: &usize| {
            let other = &steps[*at].instruction;
            let register = other.op_register(u32::from(other.op0_kind() == OpKind::Memory));
            other.code() == instruction.code()
                && !other.has_lock_prefix()
                && [lane.sized(1), lane.sized(4)].contains(&register)
        };
        let is_stream =
            matches!(stride, -1 | 1) && places.windows(2).all(is_next) && rounds().all(is_alike);
        let lowest = places[if stride < 0 { GRANULE - 1 } else { 0 }];
        let lowest = values[0]
            .address(lowest, steps[0].live_before())
            .filter(|it| is_stream && it.terms().is_some())?;
        Some(Stream {
            code: for_words(instruction.code())?,
            lowest,
            is_descending: stride < 0,
            stores: effects.stores,
        })
    };
    (0..width).map(stream).collect()
}

fn for_words(code: Code) -> Option<Code> {
    Some(match code {
        Code::Movzx_r32_rm8 => Code::Mov_r64_rm64,
        Code::Mov_rm8_r8 => Code::Mov_rm64_r64,
        Code::Xor_r8_rm8 => Code::Xor_r64_rm64,
        Code::Xor_rm8_r8 => Code::Xor_rm64_r64,
        Code::And_r8_rm8 => Code::And_r64_rm64,
        Code::And_rm8_r8 => Code::And_rm64_r64,
        Code::Or_r8_rm8 => Code::Or_r64_rm64,
        Code::Or_rm8_r8 => Code::Or_rm64_r64,
        _ => return None,
    })
}

/// The loop ends when the step at `at` finds two values equal, or counts one to zero.
fn count(body: &[Step], values: &[Values], at: usize, iterations: usize) -> Option<Count> {
    let instruction = &body[at].instruction;
    let is_comparison = instruction.mnemonic() == Mnemonic::Cmp;
    let operands = |start: usize| {
        let now = &values[start + at + usize::from(!is_comparison)];
        let constant = |offset| Some(Place { offset, ..now.place_in(Register::None)? });
        let other = match instruction.try_immediate(1) {
            _ if !is_comparison => constant(0),
            Ok(value) => constant(value as i64),
            Err(_) => now.place_in(instruction.op1_register()),
        };
        Some([now.place_in(instruction.op0_register())?, other?])
    };
    let ([one, other], [next_one, next_other]) = (operands(0)?, operands(body.len())?);
    let change = next_one
        .offset
        .wrapping_sub(one.offset)
        .wrapping_sub(next_other.offset.wrapping_sub(other.offset));
    let is_steady = [one.anchor, other.anchor] == [next_one.anchor, next_other.anchor];
    let step = i32::from(i8::try_from(change).ok().filter(|it| is_steady && *it != 0)?);
    let address = |place| values[0].address(place, body[0].live_before());
    let (larger, smaller) = if step < 0 { (one, other) } else { (other, one) };
    // The last of these iterations may be the loop's last.
    let least = step.abs() * (iterations as i32 - 2);
    Some(Count { larger: address(larger)?, smaller: address(smaller)?, least })
}
