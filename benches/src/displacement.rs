//! What the mask's displacement costs on this processor, beside others.
//!
//! AMD's processors guess from an operand's registers and displacement which store a load reads, whatever
//! its segment. A displacement at which they take a value for its mask is several times slower, and which
//! those are differs between generations.

use std::arch::asm;
use std::time::Instant;

use cfx_abi::layout::{MASK_DISPLACEMENT, PAGE};

use crate::goal::{Goal, Unit};
use crate::markdown;
use crate::results::Section;

const ROUNDS: u64 = 100_000;
const TRIES: usize = 50;

/// Room for a frame and for its masks, which are some pages apart as they are in a hardened process.
#[repr(C, align(4096))]
struct Memory([u8; 8 * PAGE as usize]);

/// Seconds to pass a value through neighbouring slots of 64 and of 32 bits, as compiled code does.
fn time<const DISPLACEMENT: i64>(memory: &mut Memory) -> f64 {
    let frame = memory.0.as_mut_ptr().wrapping_add(PAGE as usize + 256);
    let started = Instant::now();
    // SAFETY: the slots and their masks lie within `memory`. Nothing in this process uses the GS base.
    unsafe {
        asm!(
            "wrgsbase {base}",
            "2:",
            ".irp slot, 0, 8, 16, 24",
            r"mov qword ptr gs:[{frame} + \slot + {displacement}], 0",
            r"mov [{frame} + \slot], {value}",
            r"mov {value}, [{frame} + \slot]",
            r"xor {value}, gs:[{frame} + \slot + {displacement}]",
            "inc {value}",
            ".endr",
            ".irp slot, 32, 36, 40, 44",
            r"mov dword ptr gs:[{frame} + \slot + {displacement}], 0",
            r"mov [{frame} + \slot], {value:e}",
            r"mov {value:e}, [{frame} + \slot]",
            r"xor {value:e}, gs:[{frame} + \slot + {displacement}]",
            "inc {value}",
            ".endr",
            "dec {rounds}",
            "jnz 2b",
            "wrgsbase {rounds}",
            base = in(reg) (5 * PAGE).wrapping_sub(DISPLACEMENT as u64),
            frame = in(reg) frame,
            value = inout(reg) 1_u64 => _,
            rounds = inout(reg) ROUNDS => _,
            displacement = const DISPLACEMENT,
            options(nostack),
        );
    }
    started.elapsed().as_secs_f64()
}

type Timer = fn(&mut Memory) -> f64;

/// The one in use comes first.
const CANDIDATES: [(i64, Timer); 7] = [
    (MASK_DISPLACEMENT, time::<MASK_DISPLACEMENT>),
    (0, time::<0>),
    (1, time::<1>),
    (4, time::<4>),
    (-60, time::<-60>),
    (516, time::<516>),
    (2048, time::<2048>),
];

pub fn measure() -> Section {
    let (mut memory, mut least) = (Box::new(Memory([0; _])), [f64::INFINITY; CANDIDATES.len()]);
    for _ in 0..TRIES {
        for ((_, time), least) in CANDIDATES.iter().zip(&mut least) {
            *least = least.min(time(&mut memory));
        }
    }
    let ratios = least.map(|seconds| seconds / least.into_iter().fold(f64::INFINITY, f64::min));
    let headings =
        ["Displacement".into()].into_iter().chain(CANDIDATES.map(|(it, _)| it.to_string()));
    let row = ["Time, over the best".into()].into_iter().chain(ratios.map(|it| format!("{it:.2}")));
    let what = format!("The mask's displacement ({MASK_DISPLACEMENT}), over the best");
    Section {
        goals: vec![Goal::at_most(what, 1.2, Unit::Times, Some(ratios[0]))],
        text: format!(
            "### The mask's displacement\n\nA value and its mask pass through eight slots of a frame.\n\n{}",
            markdown::table(&headings.collect::<Vec<String>>(), &[row.collect()])
        ),
        ..Section::default()
    }
}
