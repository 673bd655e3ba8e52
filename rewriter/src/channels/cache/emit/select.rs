//! Reads every window of a table, and keeps the one that holds the element.
//!
//! The windows form rows, with one column for each register that gathers. A row replaces those before it
//! unless the element lay in one of them, and in the end a tree of blends picks the column.

use super::extract::extract;
use super::routines::{Routines, select_by_routine};
use super::table::Table;
use super::{unless_faulting, wipe};
use crate::channels::cache::shape::{Scan, WINDOW};
use cfx_emit::{Address, Emitter, emit};
use cfx_x86::codes;
use iced_x86::{Code, ConditionCode};
use std::cell::RefCell;

use cfx_x86::assembler::Target;
use cfx_x86::registers::{Gpr, Vector};

/// Enough to keep two blends a cycle from waiting for each other.
const MOST_COLUMNS: u32 = 4;

/// More rows than this, besides the first, are read in a loop or a [routine](super::routines).
const MOST_UNROLLED_ROWS: u32 = 3;

#[derive(Clone, Copy)]
pub enum Source<'a> {
    /// Known to be readable, and to have no masks. With `routines`, it may call those.
    Unmasked { routines: Option<&'a RefCell<Routines>> },
    /// As for [`unless_faulting`].
    Anything { failed: (usize, Target) },
}

/// Each element lies within the window that starts last at or before it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Windows {
    pub count: u32,
    /// A power of two.
    pub step: u32,
    /// 16 or 32 bytes.
    pub width: usize,
}

impl Windows {
    pub fn of(scan: &Scan) -> Self {
        let (step, width) = match scan.stride {
            stride if stride < scan.size => (WINDOW / 2, WINDOW),
            stride if stride >= WINDOW => (stride, scan.size.max(WINDOW / 2)),
            _ if scan.length() <= WINDOW / 2 => (WINDOW / 2, WINDOW / 2),
            _ => (WINDOW, WINDOW),
        };
        Self { count: scan.last / step + 1, step, width: width as usize }
    }

    /// How far a load reads from the table's start.
    pub fn reach(scan: &Scan) -> usize {
        let first_half = Self::first_half(scan);
        let Self { count, step, width } = Self::of(&first_half.unwrap_or(*scan));
        ((count - 1) * step + first_half.map_or(0, |half| half.size)) as usize + width
    }

    /// An element that no window is sure to hold is loaded in halves.
    pub fn first_half(scan: &Scan) -> Option<Scan> {
        (scan.size == WINDOW && scan.stride < WINDOW).then_some(Scan { size: WINDOW / 2, ..*scan })
    }
}

/// The registers of one selection.
#[derive(Clone, PartialEq, Eq)]
pub struct Selection {
    pub windows: Windows,
    /// The first ends up with the result.
    columns: Vec<Vector>,
    /// The offset, in each lane.
    offset: Vector,
    /// Negative up to the element's row.
    selector: Vector,
    minus_one: Option<Vector>,
    has_masks: bool,
    /// Where the windows after the first row meet their masks.
    unmasked: Option<Vector>,
}

impl Selection {
    fn is_long(&self) -> bool {
        self.windows.count / self.columns.len() as u32 > 1 + MOST_UNROLLED_ROWS
    }
}

/// Leaves the element in the low bytes of `value`. Takes registers until the scope ends.
pub fn select(e: &mut Emitter, table: Table, value: Vector, source: Source<'_>) {
    let windows = Windows::of(&table.scan);
    let (offset, selector) = (e.borrow_vector(), e.borrow_vector());
    let has_masks = matches!(source, Source::Anything { .. });
    let unmasked = (has_masks && windows.count > 1).then(|| e.borrow_vector());
    let mut columns = vec![value];
    // No register is spilled for the sake of speed.
    while 2 * columns.len() as u32 <= windows.count.min(MOST_COLUMNS)
        && e.pool.dead_vectors() > columns.len()
    {
        (0..columns.len()).for_each(|_| columns.push(e.borrow_vector()));
    }
    let minus_one = (windows.count > 2 * columns.len() as u32).then(|| e.borrow_vector());
    let selection =
        Selection { windows, columns, offset, selector, minus_one, has_masks, unmasked };

    emit!(e, Code::VEX_Vmovd_xmm_rm32, offset.xmm(), table.offset.sized(4));
    if let Source::Anything { failed } = source {
        let counter = e.borrow_gpr();
        let gather = |e: &mut Emitter| gather(e, table, &selection, Some(counter));
        unless_faulting(e, counter, failed, gather);
    } else if !selection.is_long() {
        gather(e, table, &selection, None);
    } else if let Source::Unmasked { routines: Some(routines) } = source
        && select_by_routine(e, table, &selection, &mut routines.borrow_mut())
    {
        return;
    } else {
        gather(e, table, &selection, Some(table.offset));
        if !table.is_offset_spent {
            emit!(e, Code::VEX_Vmovd_rm32_xmm, table.offset.sized(4), offset.xmm());
        }
    }
    pick(e, table, &selection);
}

/// Leaves the element's row in the columns. Given a `counter`, it reads a long table in a loop.
pub fn gather(e: &mut Emitter, table: Table, selection: &Selection, counter: Option<Gpr>) {
    let Selection { windows, offset, selector, minus_one, .. } = *selection;
    let across = selection.columns.len() as u32;
    let (whole_rows, row_length) = (windows.count / across, across * windows.step);
    emit!(e, Code::VEX_Vpbroadcastd_ymm_xmmm32, offset.ymm(), offset.xmm());
    for (column, number) in selection.columns.iter().zip(0..) {
        let window = table.start.plus((number * windows.step) as usize);
        load_window(e, *column, window, windows.width, selection.has_masks);
    }
    let row_bit = (row_length.ilog2() - table.unit_bits) as i32;
    if let Some(minus_one) = minus_one.map(Vector::ymm) {
        shift_lanes(e, selector, offset, -row_bit);
        emit!(e, Code::VEX_Vpcmpeqd_ymm_ymm_ymmm256, minus_one, minus_one, minus_one);
        emit!(e, codes::vector_xor(32), selector.ymm(), selector.ymm(), minus_one);
    } else if windows.count > across {
        shift_lanes(e, selector, offset, 31 - row_bit);
    }
    let row = |number: u32| table.start.plus((number * row_length) as usize);
    if let Some(counter) = counter.filter(|_| selection.is_long()) {
        let rest = ((whole_rows - 1) * row_length) as i32;
        emit!(e, Code::Mov_rm64_imm32, counter.full(), -rest);
        let next = e.assembler.here();
        blend_row(e, selection, row(whole_rows).indexed_by(counter), across);
        emit!(e, Code::Add_rm64_imm32, counter.full(), row_length as i32);
        e.assembler.jump_if(ConditionCode::ne, Target::Label(next));
    } else {
        (1..whole_rows).for_each(|number| blend_row(e, selection, row(number), across));
    }
    if windows.count % across != 0 {
        blend_row(e, selection, row(whole_rows), windows.count % across);
    }
}

/// Picks the element's column, and the element from it.
pub fn pick(e: &mut Emitter, table: Table, selection: &Selection) {
    let Selection { windows, ref columns, offset, selector, minus_one, unmasked, .. } = *selection;
    for level in 0..columns.len().ilog2() {
        let column_bit = windows.step.ilog2() - table.unit_bits + level;
        shift_lanes(e, selector, offset, 31 - column_bit as i32);
        for group in columns.chunks(2 << level) {
            let [kept, other, selector] =
                [group[0], group[1 << level], selector].map(|it| it.sized(windows.width));
            emit!(e, blend(windows.width), kept, kept, other, selector);
        }
    }
    extract(e, table, columns[0], offset, selector);
    let others = columns[1..].iter().copied().chain(minus_one).chain(unmasked);
    wipe(e, others.chain([offset, selector]));
}

fn blend_row(e: &mut Emitter, selection: &Selection, start: Address, count: u32) {
    let Selection { windows: Windows { step, width, .. }, selector, .. } = *selection;
    if let Some(minus_one) = selection.minus_one.map(Vector::ymm) {
        let selector = selector.ymm();
        emit!(e, Code::VEX_Vpsubd_ymm_ymm_ymmm256, selector, selector, minus_one);
    }
    for (column, number) in selection.columns.iter().zip(0..count) {
        let (column, selector) = (column.sized(width), selector.sized(width));
        let window = start.plus((number * step) as usize);
        if let Some(unmasked) = selection.unmasked {
            load_window(e, unmasked, window, width, true);
            emit!(e, blend(width), column, column, unmasked.sized(width), selector);
        } else {
            emit!(e, blend(width), column, column, window.data(), selector);
        }
    }
}

fn load_window(e: &mut Emitter, into: Vector, window: Address, width: usize, has_masks: bool) {
    let register = into.sized(width);
    emit!(e, codes::vector_load(width), register, window.data());
    if has_masks {
        emit!(e, codes::vector_xor(width), register, register, window.mask());
    }
}

/// Shifts each lane of 32 bits left, or right by a negative `distance`.
pub fn shift_lanes(e: &mut Emitter, into: Vector, from: Vector, distance: i32) {
    let code = match distance {
        0.. => Code::VEX_Vpslld_ymm_ymm_imm8,
        _ => Code::VEX_Vpsrld_ymm_ymm_imm8,
    };
    emit!(e, code, into.ymm(), from.ymm(), distance.abs());
}

/// Takes its second source in the lanes where its selector is negative.
pub fn blend(width: usize) -> Code {
    match width {
        32 => Code::VEX_Vblendvps_ymm_ymm_ymmm256_ymm,
        _ => Code::VEX_Vblendvps_xmm_xmm_xmmm128_xmm,
    }
}
