//! The state of a thread as the program sees it, with tags, and as translated code keeps it.

use cfx_abi::tags::{GRANULE, TAG_BITS, Tags};
use cfx_abi::thread::{FIRST_RESERVED, Spill, ThreadBlock};
use cfx_emit::tags::{Knowledge, Slot, Slots};
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use fastrand::Rng;

use super::machine::{Registers, WINDOW_SIZE};

/// Seeds the generators as the runtime does.
pub fn seed(block: &mut ThreadBlock, random: &mut Rng) {
    let generators = &mut block.generators;
    let others = [&mut generators.aes[..], &mut generators.aes_key, &mut generators.xorshift];
    others.into_iter().flatten().for_each(|word| *word = random.u64(..));
    for state in generators.wide.iter_mut().chain(&mut generators.shared) {
        *state = random.u64(..) | TAG_BITS;
    }
    for step in generators.wide_step.iter_mut().chain([&mut generators.shared_step]) {
        *step = random.u64(..) & !TAG_BITS | 1;
    }
    block.tag_bits = [TAG_BITS; 4];
}

fn at_home(resident: RegisterSet) -> impl Iterator<Item = usize> {
    (FIRST_RESERVED..16)
        .filter(move |it| !resident.overlaps(RegisterSet::vector(Vector(*it as u8))))
}

/// Puts the reserved registers that are not `resident` in their homes, and leaves junk in their places.
pub fn leave_at_home(
    block: &mut ThreadBlock,
    registers: &mut Registers,
    resident: RegisterSet,
    random: &mut Rng,
) {
    for number in FIRST_RESERVED..16 {
        let (value, mask) = (registers.vectors[number], [(); 4].map(|()| random.u64(..)));
        let masked = std::array::from_fn(|lane| value[lane] ^ mask[lane]);
        block.homes[number - FIRST_RESERVED] = Spill { masked, mask };
    }
    at_home(resident).for_each(|number| registers.vectors[number].fill_with(|| random.u64(..)));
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

/// Returns the slot's new bits.
pub fn update(tags: &mut Tags, slot: Slot, change: impl FnOnce(u32) -> u32) -> u32 {
    let halves = (0..16).map(Vector).flat_map(|it| [Slot::low_half(it), Slot::high_half(it)]);
    if let Some((_, half)) = halves.zip(tags.vectors.as_flattened_mut()).find(|(it, _)| *it == slot)
    {
        *half = change((*half).into()) as u16;
        return (*half).into();
    }
    let byte = match slot {
        Slot::X87 => &mut tags.x87,
        Slot::HIGH_HALVES => &mut tags.high_halves,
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
        let is_whole = random.bool() || slot == Slot::X87;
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
