//! Translates a whole module, in the order of its listing.

use std::ops::Range;

use cfx_abi::module::Origin;
use cfx_formats::settings::{Masking, Optimize};
use iced_x86::Instruction;

use crate::Error;
use crate::assembler::{Assembler, BREAKPOINT, Checkpoint, Position, Section, Target};
use crate::code::{Listing, direct_target, falls_through};
use crate::linearize::{Entrances, Labels, Plan};
use crate::optimize::{Head, Optimized};
use crate::statistics::{OpenSite, Statistics};
use crate::translate::{DriftSite, Outcome, Request, Translator};
use crate::treatment::{Store, Treatment, Treatments};

/// Origins and branch-table entries are 32 bits wide, and displacements signed.
const ADDRESS_LIMIT: u64 = i32::MAX as u64;

/// Optimized code starts on a cache line.
const OPTIMIZED_ALIGNMENT: u64 = 64;

pub struct Translation {
    /// The baseline translation, and then the optimized one.
    pub code: Vec<u8>,
    /// The address after the code.
    pub end: u64,
    /// One for each instruction of the listing, in its order, and then one for each other piece of code.
    pub origins: Vec<Origin>,
    /// Which of the `origins` are the usual paths of optimized code.
    pub optimized: Range<usize>,
    /// Pairs of an original address and the way into optimized code that stands for it.
    pub fast_entries: Vec<(u32, u32)>,
    pub statistics: Statistics,
}

/// The pieces of one assembler's code, in each section: where each starts, the address of the instruction
/// that it stands for, and whether it starts at a boundary.
#[derive(Default)]
pub struct Pieces([Vec<(u32, u32, bool)>; 2]);

impl Pieces {
    /// Notes the code that has been emitted since `start`.
    pub fn add(
        &mut self,
        assembler: &Assembler,
        start: Checkpoint,
        original: u64,
        is_boundary: bool,
    ) {
        for Position { section, offset } in assembler.added_since(start) {
            let is_boundary = is_boundary && section == Section::Hot;
            self.0[section as usize].push((offset, original as u32, is_boundary));
        }
    }

    fn origins(self, assembler: &Assembler, base: u64) -> impl Iterator<Item = Origin> {
        [Section::Hot, Section::Cold].into_iter().zip(self.0).flat_map(move |(section, pieces)| {
            pieces.into_iter().map(move |(offset, original, is_boundary)| Origin {
                translated: assembler.address_of(Position { section, offset }, base) as u32,
                original,
                is_boundary,
            })
        })
    }
}

impl Translation {
    pub fn of<'file>(
        listing: &Listing<'file>,
        treatments: &Treatments<'_, '_>,
        linear: Option<&Plan<'_, 'file>>,
        masking: &Masking,
        base: u64,
    ) -> Result<Self, Error> {
        let (baseline, pieces, statistics, entrances) =
            baseline(listing, treatments, linear, masking, base)?;
        let mut origins: Vec<Origin> = pieces.origins(&baseline, base).collect();
        let Optimized { assembler, pieces, heads } = Optimized::of(
            listing,
            treatments,
            linear.map(|plan| (plan, &entrances)),
            masking,
            base,
        );
        let start = (base + baseline.total_length()).next_multiple_of(OPTIMIZED_ALIGNMENT);
        check_end(start + assembler.total_length())?;
        let optimized = origins.len()..origins.len() + pieces.0[Section::Hot as usize].len();
        origins.extend(pieces.origins(&assembler, start));

        let original = |head: &Head| origins[head.index].original;
        let place = |position| assembler.address_of(position, start) as u32;
        let bodies: Vec<_> = heads.iter().map(|head| (original(head), place(head.body))).collect();
        let fast_entries: Vec<_> =
            heads.iter().filter_map(|head| Some((original(head), place(head.entry?)))).collect();
        // A branch to an address with no translation faults there, and the runtime names it.
        let baseline_of = |address| {
            listing
                .instructions
                .at(address)
                .map_or(address, |index| origins[index].translated.into())
        };
        let among = |places: &[(u32, u32)], address: u64| {
            let found = places.binary_search_by_key(&address, |(original, _)| (*original).into());
            found.map_or_else(|_| baseline_of(address), |position| places[position].1.into())
        };
        let mut code = baseline.finish(base, |address| among(&fast_entries, address), baseline_of);
        code.resize((start - base) as usize, BREAKPOINT);
        code.extend(assembler.finish(start, |address| among(&bodies, address), baseline_of));
        let end = base + code.len() as u64;
        Ok(Self { code, end, origins, optimized, fast_entries, statistics })
    }

    /// Where the baseline translation of each instruction starts.
    pub fn entries(&self) -> &[Origin] {
        &self.origins[..self.statistics.instructions as usize]
    }
}

/// Translates each instruction on its own. None has an empty translation, so each has a piece.
/// The linearized copy follows, if there is one.
fn baseline(
    listing: &Listing<'_>,
    treatments: &Treatments<'_, '_>,
    linear: Option<&Plan<'_, '_>>,
    masking: &Masking,
    base: u64,
) -> Result<(Assembler, Pieces, Statistics, Entrances), Error> {
    let instructions = &listing.instructions;
    let (mut translator, mut pieces) = (Translator::new(masking), Pieces::default());
    let mut statistics =
        Statistics { instructions: instructions.all.len() as u64, ..Statistics::default() };
    let linear = linear.map(|plan| (plan, Labels::of(plan, &mut translator.assembler)));
    for (index, instruction) in instructions.all.iter().enumerate() {
        if let Some((plan, labels)) = &linear {
            plan.mark_baseline(index, labels, &mut translator.assembler);
        }
        let start = translator.assembler.checkpoint();
        if let Some((plan, labels)) = linear.as_ref().filter(|(plan, _)| plan.replaces(index)) {
            plan.replace_in_baseline(index, labels, &mut translator);
            pieces.add(&translator.assembler, start, instruction.ip(), true);
            continue;
        }
        let treatment = treatments.of(index);
        let callee = direct_target(instruction).and_then(|target| instructions.at(target));
        let request = Request {
            instruction,
            bytes: listing.bytes_of(instruction),
            live_after: listing.live_after(index),
            treatment,
            callee: callee.map(|callee| &instructions.all[callee]),
            drift_site: treatment.is_drift_site().then(|| DriftSite::of(index, base)),
            hints: None,
        };
        let outcome = if masking.optimize != Optimize::None && listing.is_cautious(index) {
            translator.cautiously(listing.kept_cautiously(index), |translator| {
                translator.translate(&request)
            })
        } else {
            translator.translate(&request)
        };
        count(&mut statistics, treatments, instruction, treatment, outcome);

        let assembler = &mut translator.assembler;
        if falls_through(instruction) && instructions.at(instruction.next_ip()) != Some(index + 1) {
            assembler.jump(Target::Translation(instruction.next_ip()));
        }
        pieces.add(assembler, start, instruction.ip(), true);
        check_end(base + assembler.total_length())?;
    }
    let entrances = linear.map(|(plan, labels)| {
        plan.write(&labels, &mut translator, &mut pieces, base);
        statistics.closings.extend(plan.closings());
        labels.entrances(&translator.assembler, base)
    });
    Ok((translator.assembler, pieces, statistics, entrances.unwrap_or_default()))
}

fn check_end(address: u64) -> Result<(), Error> {
    match address {
        ..=ADDRESS_LIMIT => Ok(()),
        _ => Err(Error::TooLarge("its translation would end above 2 GiB")),
    }
}

fn count(
    statistics: &mut Statistics,
    treatments: &Treatments<'_, '_>,
    instruction: &Instruction,
    treatment: Treatment,
    outcome: Outcome,
) {
    statistics.closings.extend(treatments.scans.closing(instruction.ip(), outcome.lacks_scan));
    let site = treatments.site(instruction);
    let stored_secret = site.is_some_and(|site| treatments.saw_secret_store(site));
    if let Some(reason) = outcome.open {
        if stored_secret || site.is_some_and(|site| site.secret_loads > 0) {
            statistics.open.push(OpenSite { address: instruction.ip(), reason });
        }
    } else if outcome.masks_a_store && stored_secret {
        statistics.secret_stores.push(instruction.ip());
    } else if outcome.masks_a_store && treatment.store == Store::Secret {
        statistics.precautionary_stores += 1;
    }
}
