//! The state of a thread as the program sees it, with tags, and as translated code keeps it.

use cfx_abi::tags::{GRANULE, TAG_BITS, Tags};
use cfx_abi::thread::{FIRST_RESERVED, NO_TABLE, Spill, ThreadBlock};
use cfx_emit::tags::{Knowledge, Slot, Slots};
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use fastrand::Rng;
use iced_x86::{Register, RflagsBits};

use super::machine::{Machine, Registers, WINDOW_SIZE};

pub const STATUS_FLAGS: u64 = 0x8d5;

pub fn is_tagged(mask: u8) -> bool {
    mask & 0x80 != 0
}

pub fn granules(bytes: &[u8]) -> impl Iterator<Item = u64> {
    bytes.as_chunks::<GRANULE>().0.iter().map(|word| u64::from_le_bytes(*word))
}

pub fn xor(left: &[u8], right: &[u8]) -> Vec<u8> {
    left.iter().zip(right).map(|(left, right)| left ^ right).collect()
}

/// Gives the machine a thread in this state, and returns the registers that translated code starts with.
pub fn enter(
    machine: &mut Machine,
    (registers, resident): (&Registers, RegisterSet),
    (values, masks): (&[u8], &[u8]),
    tags: Tags,
    random: &mut Rng,
) -> Registers {
    machine.data().copy_from_slice(&xor(values, masks));
    machine.masks().copy_from_slice(masks);
    random.fill(machine.thread_block_bytes());
    let block = &mut machine.thread().block;
    seed(block, random);
    (block.thread_pointer, block.gate) = (registers.fs_base, Machine::DEVIATION_SERVICE);
    block.avx512_gate = block.gate;
    (block.tags, block.resident) = (tags, 0);
    block.unmasked_tables.fill(NO_TABLE.into());
    let mut registers = Registers { fs_base: Machine::THREAD, ..registers.clone() };
    leave_at_home(block, &mut registers, resident, random);
    registers
}

/// Seeds the generators as the runtime does.
fn seed(block: &mut ThreadBlock, random: &mut Rng) {
    let generators = &mut block.generators;
    let others = [&mut generators.aes[..], &mut generators.aes_key, &mut generators.xorshift];
    others.into_iter().flatten().for_each(|word| *word = random.u64(..));
    for state in generators.wide.iter_mut().chain(&mut generators.shared) {
        *state = random.u64(..) | TAG_BITS;
    }
    for step in generators.wide_step.iter_mut().chain([&mut generators.shared_step]) {
        *step = random.u64(..) & !TAG_BITS | 1;
    }
    block.tag_bits = [TAG_BITS; _];
}

fn at_home(resident: RegisterSet) -> impl Iterator<Item = usize> {
    (FIRST_RESERVED..16)
        .filter(move |it| !resident.overlaps(RegisterSet::vector(Vector(*it as u8))))
}

/// Puts the reserved registers that are not `resident` in their homes, and leaves junk in their places.
fn leave_at_home(
    block: &mut ThreadBlock,
    registers: &mut Registers,
    resident: RegisterSet,
    random: &mut Rng,
) {
    for number in FIRST_RESERVED..16 {
        let (value, mask) = (registers.vectors[number], [(); 8].map(|()| random.u64(..)));
        let masked = std::array::from_fn(|lane| value[lane] ^ mask[lane]);
        block.homes[number - FIRST_RESERVED] = Spill { masked, mask };
    }
    let words = if registers.has_avx512 { 8 } else { 4 };
    for number in at_home(resident) {
        registers.vectors[number][..words].fill_with(|| random.u64(..));
    }
}

pub fn fetch_from_home(block: &ThreadBlock, registers: &mut Registers, resident: RegisterSet) {
    for number in at_home(resident) {
        let Spill { masked, mask } = block.homes[number - FIRST_RESERVED];
        registers.vectors[number] = std::array::from_fn(|lane| masked[lane] ^ mask[lane]);
    }
}

pub fn tags_of(tags: &Tags, slot: Slot) -> u32 {
    let mut tags = *tags;
    update(&mut tags, slot, |bits| bits)
}

fn opmasks() -> impl Iterator<Item = Slot> {
    (0..8).filter_map(|number: u32| Slot::opmask(Register::K0 + number))
}

/// Returns the slot's new bits.
pub fn update(tags: &mut Tags, slot: Slot, change: impl FnOnce(u32) -> u32) -> u32 {
    let halves = (0..16).map(Vector).flat_map(|it| [Slot::low_half(it), Slot::high_half(it)]);
    if let Some((_, half)) = halves.zip(tags.vectors.as_flattened_mut()).find(|(it, _)| *it == slot)
    {
        *half = change((*half).into()) as u16;
        return (*half).into();
    }
    let byte = match (slot, opmasks().position(|it| it == slot)) {
        (_, Some(number)) => &mut tags.opmasks[number],
        (Slot::X87, _) => &mut tags.x87,
        (Slot::HIGH_HALVES, _) => &mut tags.high_halves,
        _ => {
            let number = (0..16).find(|it| Slot::gpr(Gpr(*it)).unwrap_or(Slot::FLAGS) == slot);
            &mut tags.general[usize::from(number.unwrap())]
        }
    };
    *byte = change((*byte).into()) as u8;
    (*byte).into()
}

/// With a chance of one in `rarity` for each register, or none if that is zero.
pub fn random_tags(rarity: u8, random: &mut Rng) -> Tags {
    let mut tags = Tags { high_halves: u8::MAX, ..Tags::default() };
    for slot in Slots::REGISTERS.iter() {
        let is_whole = random.bool() || Slots::ALWAYS_LIVE.has(slot);
        if rarity > 0 && random.u8(..rarity) == 0 {
            update(&mut tags, slot, |_| if is_whole { u32::MAX } else { random.u32(..) });
        }
    }
    tags
}

/// The same for each granule. Some masks have bytes that are zero.
pub fn random_masks(rarity: u8, random: &mut Rng) -> Vec<u8> {
    let is_mixed = random.bool();
    let mask = |_| {
        let tags = if is_mixed && random.bool() { random.u64(..) & TAG_BITS } else { TAG_BITS };
        let is_masked = tags != 0 && rarity > 0 && random.u8(..rarity) == 0;
        (if is_masked { random.u64(..) & !TAG_BITS | tags } else { 0 }).to_le_bytes()
    };
    (0..WINDOW_SIZE / GRANULE).flat_map(mask).collect()
}

/// What optimized code might know of these tags.
pub fn random_knowledge(tags: &Tags, random: &mut Rng) -> Knowledge {
    let mut known = Knowledge::default();
    for slot in (Slots::REGISTERS | Slot::HIGH_HALVES).iter() {
        match tags_of(tags, slot) {
            _ if random.u8(..3) == 0 => continue,
            0 => known.public |= slot,
            bits if bits == slot.all_bits() => known.secret |= slot,
            _ => continue,
        }
        if random.bool() {
            known.unstored |= slot;
        }
    }
    known
}

/// Gives each tagged byte of the registers another value.
pub fn change_secrets(registers: &mut Registers, tags: &Tags, random: &mut Rng) {
    let mut noise = |tags: u32| {
        let byte = |at: usize| if tags >> at & 1 != 0 { random.u8(..) } else { 0 };
        u64::from_le_bytes(std::array::from_fn(byte))
    };
    for number in 0..16 {
        registers.general[usize::from(number)] ^=
            Slot::gpr(Gpr(number)).map_or(0, |slot| noise(tags_of(tags, slot)));
        let (vector, lanes) = (Vector(number), &mut registers.vectors[usize::from(number)]);
        let high = if tags.high_halves == 0 { 0 } else { tags_of(tags, Slot::high_half(vector)) };
        let both = tags_of(tags, Slot::low_half(vector)) | high << 16;
        lanes.iter_mut().zip(0..4).for_each(|(lane, at)| *lane ^= noise(both >> (8 * at)));
    }
    if registers.has_avx512 {
        let (first, others) = registers.vectors.split_at_mut(16);
        let beyond = first.iter_mut().flat_map(|it| &mut it[4..]).filter(|_| tags.high_halves != 0);
        beyond.chain(others.as_flattened_mut()).for_each(|word| *word ^= noise(0xff));
        for (opmask, slot) in registers.opmasks.iter_mut().zip(opmasks()) {
            *opmask ^= noise(tags_of(tags, slot));
        }
    }
    registers.flags ^= noise(if tags_of(tags, Slot::FLAGS) == 0 { 0 } else { 3 }) & STATUS_FLAGS;
}

/// The bits of RFLAGS but for the status flags that are not `live`.
pub fn flag_bits(live: RegisterSet) -> u64 {
    use RflagsBits as F;
    let status = [(F::CF, 0), (F::PF, 2), (F::AF, 4), (F::ZF, 6), (F::SF, 7), (F::OF, 11)];
    let dead = status.into_iter().filter(|(flag, _)| !live.overlaps(RegisterSet::flags(*flag)));
    !dead.fold(0, |bits, (_, position)| bits | 1 << position)
}

/// Each register and each half of a vector that differs, with a bit for each byte that does.
fn differences(one: &Registers, two: &Registers) -> impl Iterator<Item = (RegisterSet, u32)> {
    let bytes = |one: &[u64], two: &[u64]| {
        let changes = one.iter().zip(two).flat_map(|(one, two)| (one ^ two).to_le_bytes());
        if one == two { 0 } else { changes.zip(0..).map(|(it, at)| u32::from(it != 0) << at).sum() }
    };
    let parts = (0..16).flat_map(move |number| {
        let (at, vector) = (usize::from(number), Vector(number));
        let both: u32 = bytes(&one.vectors[at][..4], &two.vectors[at][..4]);
        [
            (RegisterSet::gpr(Gpr(number)), bytes(&one.general[at..=at], &two.general[at..=at])),
            (RegisterSet::low_half(vector), both & 0xffff),
            (RegisterSet::high_half(vector), both >> 16),
        ]
    });
    parts.filter(|(_, bytes)| *bytes != 0)
}

/// Compares what is `live`, and these bits of the flags.
pub fn register_difference(
    expected: &Registers,
    actual: &Registers,
    live: RegisterSet,
    flags: u64,
) -> Option<String> {
    let differs_beyond = |number: usize| match number {
        16.. => expected.vectors[number] != actual.vectors[number],
        _ => {
            live.overlaps(RegisterSet::high_half(Vector(number as u8)))
                && expected.vectors[number][4..] != actual.vectors[number][4..]
        }
    };
    match differences(expected, actual).find(|(part, _)| live.overlaps(*part)) {
        None if expected.opmasks != actual.opmasks || (0..32).any(differs_beyond) => {
            Some("a register of AVX-512 differs".into())
        }
        Some((part, _)) if part == RegisterSet::gpr(Gpr::RSP) => Some("RSP differs".into()),
        Some((part, _)) => Some(format!("the register{:?} differs", Slots::from(part))),
        None => ((expected.flags ^ actual.flags) & flags != 0)
            .then(|| format!("the flags are {:#x} instead of {:#x}", actual.flags, expected.flags)),
    }
}

/// Whatever differs between two runs with different secrets must have a tag, if that is `needed`.
pub fn untagged_register(
    [one, two]: [&Registers; 2],
    tags: &Tags,
    needed: RegisterSet,
    flags: u64,
) -> Option<String> {
    let changed = differences(one, two).filter(|(part, _)| needed.overlaps(*part));
    let mut slots =
        changed.filter_map(|(part, bytes)| Some((Slots::from(part).iter().next()?, bytes)));
    let is_public = |slot| tags_of(tags, slot) == 0;
    let bare = match slots.find(|(slot, bytes)| bytes & !tags_of(tags, *slot) != 0) {
        Some((slot, _)) => slot,
        None if (one.flags ^ two.flags) & flags != 0 && is_public(Slot::FLAGS) => Slot::FLAGS,
        None if one.x87[32..160] != two.x87[32..160] && is_public(Slot::X87) => Slot::X87,
        None => {
            let pairs = one.opmasks.iter().zip(two.opmasks).zip(opmasks());
            pairs
                .filter(|((one, two), _)| *one != two)
                .map(|(_, it)| it)
                .find(|it| is_public(*it))?
        }
    };
    Some(format!("a secret is untagged in{:?}", Slots::from(bare)))
}
