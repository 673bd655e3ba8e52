//! Judges scans: against the original instruction, and by the addresses that they touch.

use std::cell::{Cell, RefCell};

use cfx_abi::tags::GRANULE;
use cfx_abi::thread::TABLE_SLOTS;
use cfx_emit::services::DriftSite;
use cfx_emit::{Emitter, Expect, Generator, Site, instructions};
use cfx_x86::classes::Class;
use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet};
use fastrand::Rng;
use iced_x86::{Decoder, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::judge::{self, Verdict};
use super::machine::{Ending, MODULE, Machine, TRANSLATED, WINDOW, WINDOW_SIZE};
use super::state::granules;
use super::stepping::Watch;
use super::trial::{Liveness, Trial};
use super::{LIBRARIES, forms};
use crate::channels::cache::{Base, Scan, Scanning, Start, TableSlot, is_scannable};

/// A trial's scan, and where it lies.
struct Table {
    scan: Scan,
    slot: Option<TableSlot>,
    /// From the start of the window. It may run past its end.
    bytes: std::ops::Range<usize>,
    holds_operand: bool,
    is_stored_to: bool,
}

impl Table {
    /// Drift is raised just where the scan cannot serve, and a store refreshes its table and nothing else.
    fn fault(&self, trial: &Trial, machine: &mut Machine) -> Option<String> {
        const WIDEST_OVERRUN: usize = 32;
        let deviated = machine.take_drift_flag();
        let must_deviate = !self.holds_operand || self.is_stored_to && !trial.is_alone;
        let may_fault = self.bytes.end + WIDEST_OVERRUN > WINDOW_SIZE;
        if deviated != must_deviate && !(deviated && may_fault) {
            return Some(format!("the report of drift is {deviated}"));
        } else if deviated || trial.class == Class::Stack {
            return None;
        }
        let rewritten = self.bytes.start / GRANULE..self.bytes.end.div_ceil(GRANULE);
        let mut masks = granules(&trial.masks).zip(granules(machine.masks())).enumerate();
        let wrong = masks.find(|(number, (old, new))| {
            let is_rewritten = self.is_stored_to && rewritten.contains(number);
            if is_rewritten { new == old || *new == 0 } else { new != old }
        });
        wrong.map(|(number, _)| format!("the mask at {:#x} is wrong", number * GRANULE))
    }
}

/// Also answers whether the instruction left enough registers for its scan.
fn translation(trial: &Trial, scan: Scan, table_slot: Option<TableSlot>) -> (Vec<u8>, bool) {
    let (routines, is_scanned) = (RefCell::default(), Cell::new(false));
    let site = DriftSite::of(0, TRANSLATED);
    let translate = |e: &mut Emitter, at: &Site<'_>| {
        let table_slot = table_slot.filter(|_| at.is_optimized);
        let scanning = Scanning { scan, site, table_slot, routines: &routines, spent: None };
        let at = &Scanning::site_of(at);
        // The code that runs is written last.
        is_scanned.set(instructions::attempt(e, |e| scanning.translate(e, at)));
        is_scanned.get() || {
            routines.take();
            scanning.report(e, at);
            instructions::translate(e, at)
        }
    };
    let code = judge::translation(trial, translate);
    (code.unwrap_or_else(|| panic!("{} has no translation", trial.instruction)), is_scanned.get())
}

fn effects_of(instruction: &Instruction) -> Effects {
    Effects::of(instruction, &mut InstructionInfoFactory::new())
}

/// No plan starts at the limits of a displacement.
fn has_small_displacement(instruction: &Instruction) -> bool {
    (instruction.memory_displacement32() as i32).unsigned_abs() < 0x1000
}

fn operand_address(trial: &Trial) -> Option<u64> {
    use Mnemonic as M;
    let instruction = &trial.instruction;
    let operand = InstructionInfoFactory::new().info(instruction).used_memory().to_vec();
    let is_operand = |it: &&iced_x86::UsedMemory| {
        trial.class != Class::Stack || it.access() == iced_x86::OpAccess::Read
    };
    let address = trial.address_of(operand.iter().find(is_operand)?)?;
    let is_bit_string = matches!(instruction.mnemonic(), M::Bt | M::Bts | M::Btr | M::Btc);
    let Some(bits) = Gpr::containing(instruction.op1_register()).filter(|_| is_bit_string) else {
        return Some(address);
    };
    let size = instruction.op1_register().size() as i64;
    let bit = trial.registers.general[usize::from(bits.0)] as i16;
    Some(address.wrapping_add_signed(i64::from(bit).div_euclid(8 * size) * size))
}

/// Lays a table around the operand, or now and then beside it.
fn add_scan(trial: &mut Trial, random: &mut Rng) -> Option<Table> {
    let instruction = trial.instruction;
    let size = instruction.memory_size().size() as u32;
    let (base, index) = (instruction.memory_base(), instruction.memory_index());
    let scale = instruction.memory_index_scale();
    let is_indexed = base.is_gpr64()
        && index.is_gpr64()
        && base != index
        && instruction.op1_kind() != OpKind::Register
        && has_small_displacement(&instruction)
        && random.bool();
    let stride = random.choice([size, size, size, 1, 2, 4, 8, 16, 32, 64, 128])?;
    let stride = if is_indexed { stride.max(scale) } else { stride };
    let elements = match random.u8(..8) {
        0 => 0x1000 / stride,
        1..4 => random.u32(1..6),
        _ => random.u32(1..=0x500 / stride),
    };
    let last = (elements - 1) * stride;
    let offset = match random.u8(..10) {
        0 if last < 0x400 => last + stride,
        1 if stride > scale => random.u32(..=last.min(0x400)) / stride * stride + scale,
        2 => last.min(0x400),
        _ => random.u32(..=last.min(0x500)) / stride * stride,
    };
    let first = operand_address(trial)?.wrapping_sub(offset.into());
    let start = match is_indexed {
        true => indexed_start(trial, u64::from(offset / scale))?,
        false => other_start(trial, first, random)?,
    };
    let scan = Scan { start, last, stride, size };
    trial.live_after |= scan.reads() - effects_of(&instruction).changes;
    trial.expect = Expect::Secret;
    let first = usize::try_from(first.checked_sub(WINDOW)?).ok().filter(|it| *it >= 0x20)?;
    let is_stored_to = effects_of(&instruction).stores && trial.class != Class::Stack;
    let is_constant = trial.masks.iter().all(|mask| *mask == 0) && random.bool();
    let constants = (WINDOW as u32, if is_constant { 2 * WINDOW_SIZE as u32 } else { 0x20 });
    let may_call = random.bool() && has_stack(trial);
    let slot = TableSlot { number: random.usize(..TABLE_SLOTS), constants, may_call };
    Some(Table {
        scan,
        slot: (random.u8(..4) > 0).then_some(slot),
        bytes: first..first + scan.length() as usize,
        holds_operand: offset <= last && offset % stride == 0,
        is_stored_to,
    })
}

/// Points RSP at a stack outside the window, unless the instruction uses it.
fn has_stack(trial: &mut Trial) -> bool {
    let effects = effects_of(&trial.instruction);
    let is_free = !(effects.reads | effects.changes).overlaps(RegisterSet::gpr(Gpr::RSP));
    if is_free {
        trial.registers.general[usize::from(Gpr::RSP.0)] = MODULE;
    }
    is_free
}

/// Gives the operand's index this value, and leaves its address as it is.
fn indexed_start(trial: &mut Trial, value: u64) -> Option<Start> {
    let instruction = trial.instruction;
    let [base, index] = [instruction.memory_base(), instruction.memory_index()];
    let general = &mut trial.registers.general;
    let change = std::mem::replace(&mut general[index.number()], value).wrapping_sub(value);
    let scaled = change.wrapping_mul(instruction.memory_index_scale().into());
    general[base.number()] = general[base.number()].wrapping_add(scaled);
    Some(Start {
        displacement: instruction.memory_displacement32() as i32,
        is_thread_local: instruction.segment_prefix() == Register::FS,
        ..Start::at(Gpr::containing(base)?)
    })
}

/// One that the operand has nothing in common with.
fn other_start(trial: &mut Trial, first: u64, random: &mut Rng) -> Option<Start> {
    let effects = effects_of(&trial.instruction);
    let named = effects.reads | effects.changes | RegisterSet::gpr(Gpr::RSP);
    let mut others: Vec<Gpr> =
        (0..16).map(Gpr).filter(|it| !named.overlaps(RegisterSet::gpr(*it))).collect();
    random.shuffle(&mut others);
    let (anchor, pointer) = (others[0], WINDOW + random.u64(..0x1000));
    let general = &mut trial.registers.general;
    let (base, from) = match random.u8(..4) {
        0 => (Base::Zero, 0),
        1 => (Base::Module, 0),
        2 => {
            general[usize::from(anchor.0)] = pointer;
            (Base::Register(anchor), pointer)
        }
        _ => {
            general[usize::from(anchor.0)] = WINDOW + 0x18;
            trial.values[8..16].copy_from_slice(&pointer.to_le_bytes());
            (Base::Slot(anchor, -0x10), pointer)
        }
    };
    let index = random.bool().then(|| (others[1], 1 << random.u32(..4)));
    let scaled = index.map_or(0, |(register, scale)| {
        general[usize::from(register.0)] = 3;
        3 * u64::from(scale)
    });
    let displacement = first.wrapping_sub(from + scaled) as i32;
    Some(Start { base, index, displacement, is_thread_local: false })
}

fn check(forms: &[Instruction], rounds: usize, seed: u64) {
    let mut machine = Machine::acquire();
    let mut random = Rng::with_seed(seed);
    let (mut failures, mut agreed, mut unscanned) = (Vec::new(), 0, 0);
    let forms: Vec<_> = forms.iter().filter(|it| is_scannable(it, &effects_of(it))).collect();
    for form in &forms {
        for liveness in Liveness::ALL.into_iter().flat_map(|liveness| vec![liveness; rounds]) {
            let mut trial = Trial::random(form, liveness, &mut random);
            let Some(mut table) = add_scan(&mut trial, &mut random) else { continue };
            let (code, is_scanned) = translation(&trial, table.scan, table.slot);
            // Such an instruction is reported open, and has to raise drift.
            table.holds_operand &= is_scanned;
            unscanned += usize::from(!is_scanned);
            let fault = match judge::compare(&mut machine, &trial, &code) {
                Verdict::Agree => table.fault(&trial, &mut machine),
                Verdict::Differ(difference) => Some(difference),
                Verdict::OriginalFaulted => continue,
            };
            if let Some(fault) = fault {
                failures.push(format!("{form}, {:?}, {:?}: {fault}", table.scan, table.slot));
                break;
            }
            agreed += 1;
        }
    }
    println!("{} forms, {agreed} scans agreed, {unscanned} lacked registers", forms.len());
    let shown = failures[..failures.len().min(20)].join("\n");
    assert!(failures.is_empty(), "{} forms differ:\n{shown}", failures.len());
    assert!(agreed > forms.len() * rounds * 3, "only {agreed} scans ran");
    assert!(unscanned * 1000 < agreed, "{unscanned} scans lacked registers");
}

/// Indexed loads and stores of each size, `xlat`, `push`, and instructions that change their address.
fn look_ups() -> Vec<Instruction> {
    let encodings: [&[u8]; 18] = [
        &[0x0f, 0xb6, 0x04, 0x07],
        &[0x0f, 0xbf, 0x04, 0x47],
        &[0x33, 0x04, 0x97],
        &[0x8b, 0x04, 0xd7],
        &[0x48, 0x13, 0x04, 0xd7],
        &[0x32, 0x24, 0x17],
        &[0xf3, 0x0f, 0x6f, 0x04, 0x17],
        &[0xc5, 0xfd, 0xef, 0x0c, 0xd7],
        &[0x64, 0x8b, 0x04, 0x97],
        &[0xc6, 0x04, 0x17, 0x5a],
        &[0x66, 0xff, 0x04, 0x57],
        &[0x83, 0x04, 0x97, 0x01],
        &[0x48, 0x89, 0x04, 0xd7],
        &[0x0f, 0xc1, 0x14, 0x97],
        &[0x0f, 0x11, 0x04, 0x17],
        &[0xc5, 0xfe, 0x7f, 0x04, 0x17],
        &[0xff, 0x34, 0xd7],
        &[0xd7],
    ];
    encodings.map(forms::decode).into()
}

#[test]
fn scans_of_every_form_compute_what_the_original_does() {
    check(&look_ups(), 60, 11);
    check(&forms::in_libraries(&LIBRARIES[..4]), 2, 12);
}

#[test]
#[ignore = "takes a minute"]
fn soak_scans_of_forms_decoded_from_random_bytes() {
    check(&look_ups(), 300, 13);
    check(&forms::from_random_bytes(2), 2, 14);
}

/// The address of each instruction that the translation runs, and of all that it loads and stores.
fn trace(machine: &mut Machine, trial: &Trial, code: &[u8]) -> Vec<u64> {
    let registers = judge::prepare(machine, trial, code);
    let watched: Vec<u64> = (TRANSLATED..).take(code.len()).collect();
    let (mut addresses, mut info) = (Vec::new(), InstructionInfoFactory::new());
    let (ending, _, moments) = machine.trace(
        TRANSLATED,
        &registers,
        Watch { addresses: &watched, path: &[], rival: None },
    );
    assert_eq!(ending, Ending::FellThrough);
    for moment in moments {
        let bytes = &code[(moment.address - TRANSLATED) as usize..];
        let instruction = Decoder::with_ip(64, bytes, moment.address, 0).decode();
        let value = |register, _, _| {
            Some(
                Gpr::containing(register)
                    .map_or(0, |it| moment.registers.general[usize::from(it.0)]),
            )
        };
        let accesses = info.info(&instruction).used_memory().iter();
        addresses.push(moment.address);
        addresses.extend(accesses.filter_map(|access| access.virtual_address(0, value)));
    }
    addresses
}

#[test]
fn a_scan_touches_the_same_addresses_whatever_the_index() {
    let mut machine = Machine::acquire();
    let (mut random, mut compared) = (Rng::with_seed(15), 0);
    let forms = look_ups().into_iter().filter(|form| form.memory_index().is_gpr64());
    for (form, liveness) in forms.flat_map(|form| Liveness::ALL.map(|it| (form, it))) {
        let trials = std::iter::repeat_with(|| Trial::random(&form, liveness, &mut random));
        let mut trial = { trials }.find(|it| has_small_displacement(&it.instruction)).unwrap();
        let (size, scale) = (form.memory_size().size() as u32, form.memory_index_scale());
        let stride = random.choice([size.max(scale), scale]).unwrap();
        let last = random.u32(1..=0x300 / stride) * stride;
        let start = indexed_start(&mut trial, 0).unwrap();
        let table_slot =
            Some(TableSlot { number: 0, constants: (0, 0), may_call: has_stack(&mut trial) });
        (trial.is_alone, trial.expect) = (true, Expect::Secret);
        // Another generator may have to try again.
        trial.generator = Generator::Weyl;
        let indices = [0, last, random.u32(..=last) / stride * stride].map(|it| it / scale);
        for scan in [None, Some(Scan { start, last, stride, size })] {
            let code = match scan {
                Some(scan) => translation(&trial, scan, table_slot).0,
                None => judge::translation(&trial, instructions::translate).unwrap(),
            };
            let [first, second, third] = indices.map(|index| {
                trial.registers.general[form.memory_index().number()] = index.into();
                trace(&mut machine, &trial, &code)
            });
            assert_eq!(first == second && first == third, scan.is_some(), "{form}, {scan:?}");
            compared += 1;
        }
    }
    assert!(compared > 100);
}
