//! The memory image of the x87 and vector registers, as in `xsave` and in signal frames.

use cfx_abi::xsave::{AVX, HEADER, HIGH_HALVES, LOW_HALVES, SSE, X87, X87_REGISTERS};

use crate::machine::{Memory, Store};
use crate::registers::{Cell, Place, Registers, all_if, ones};

/// The x87 status word, within the first 16 bytes.
const STATUS_WORD: u64 = 0b1100;
/// For each half of the vector registers: its component, its offset in the register and in the area.
const VECTOR_HALVES: [(u8, u8, usize); 2] = [(SSE, 0, LOW_HALVES), (AVX, 16, HIGH_HALVES)];

pub struct Area {
    pub address: u64,
    /// The components asked for, or `None` for the `fxsave` format, which has no header.
    pub requested: Option<u64>,
    pub secret_address: bool,
}

impl Area {
    fn components(&self) -> u8 {
        self.requested.map_or(X87 | SSE, |requested| requested as u8)
    }

    fn at(&self, offset: usize) -> u64 {
        self.address.wrapping_add(offset as u64)
    }

    /// The requested vector halves, each with its component and its offset in the area.
    fn vector_halves(&self) -> impl Iterator<Item = (u8, Place, usize)> {
        let requested = VECTOR_HALVES.into_iter().filter(|half| self.components() & half.0 != 0);
        requested.flat_map(|(component, offset, start)| {
            (0..16).map(move |number| {
                let place = Place { cell: Cell::vector(number), offset, len: 16 };
                (component, place, start + 16 * number)
            })
        })
    }
}

/// MXCSR and the header keep their taint: the processor does not always overwrite them.
pub fn save(area: &Area, registers: &Registers, memory: &mut impl Memory) {
    let mut store = |offset: usize, len, taint| {
        memory.store(Store { address: area.at(offset), len, taint: taint & ones(len) });
    };
    if area.components() & X87 != 0 {
        let x87 = all_if(registers.get(Cell::X87) != 0);
        store(0, 24, x87 & STATUS_WORD);
        store(X87_REGISTERS, 64, x87);
        store(X87_REGISTERS + 64, 64, x87);
    }
    for (_, place, offset) in area.vector_halves() {
        store(offset, 16, registers.read(place));
    }
}

pub fn restore(area: &Area, registers: &mut Registers, memory: &mut impl Memory) {
    // A component that the header marks as absent is zeroed, not read.
    let mut present = [u8::MAX];
    if area.requested.is_some() && !memory.read(area.at(HEADER), &mut present) {
        return;
    }
    let mut load = |component: u8, offset: usize, len| match present[0] & component {
        0 => 0,
        _ => memory.load(area.at(offset), len, area.secret_address),
    };
    if area.components() & X87 != 0 {
        let values = load(X87, X87_REGISTERS, 64) | load(X87, X87_REGISTERS + 64, 64);
        registers.set(Cell::X87, (values | load(X87, 0, 16) & STATUS_WORD != 0).into());
    }
    for (component, place, offset) in area.vector_halves() {
        registers.write(place, load(component, offset, 16));
    }
}
