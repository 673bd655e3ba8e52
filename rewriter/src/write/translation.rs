//! Translates a whole module, and joins its baseline and its optimized code.

use std::ops::Range;

use cfx_abi::layout::PAGE;
use cfx_abi::module::Origin;
use cfx_abi::tags::Correction;
use cfx_emit::memory::routines;
use cfx_formats::settings::Masking;
use cfx_x86::assembler::BREAKPOINT;
use cfx_x86::avx512::is_avx512;
use cfx_x86::registers::Vector;
use cranelift_entity::EntityRef;

use crate::Error;
use crate::baseline::{Baseline, Code};
use crate::channels::Channels;
use crate::facts::Facts;
use crate::program::Index;
use crate::statistics::{OpenReason, OpenSite, Statistics};
use crate::tier::{self, Counts, Selection, Written};

/// Origins and branch-table entries are 32 bits wide, and displacements signed.
const ADDRESS_LIMIT: u64 = i32::MAX as u64;

pub struct Translation {
    /// The baseline translation, and then the optimized one.
    pub code: Vec<u8>,
    /// The address after the code.
    pub end: u64,
    /// One for each instruction of the program, in its order, and then one for each other piece of code.
    pub origins: Vec<Origin>,
    /// For each of the `origins`, the number of one of the `corrections`.
    pub correction_numbers: Vec<u16>,
    pub corrections: Vec<Correction>,
    /// Which of the `origins` are the usual paths of optimized code.
    pub optimized: Range<usize>,
    /// Pairs of an original address and the way into optimized code that stands for it.
    pub fast_entries: Vec<(u32, u32)>,
    /// Where each optimized version of a function starts its work, after the guards on the way in. Sorted.
    pub heads: Vec<u64>,
    /// The code of each shared [routine](routines), and the register that holds its way back.
    pub routines: Vec<(Range<u64>, Vector)>,
    /// Of the tables that end the code.
    pub links: Counts,
    pub statistics: Statistics,
    /// Whether any of the code may be part of a linearized run.
    pub has_runs: bool,
    /// Whether it is right only while no other thread runs.
    pub needs_turns: bool,
    pub masks_everything: bool,
    pub has_avx512: bool,
}

impl Translation {
    pub fn of(facts: &Facts<'_, '_>, masking: &Masking, base: u64) -> Result<Self, Error> {
        let (program, channels) = (facts.program, Channels::plan(facts, masking, base));
        let mut baseline = Code::new(facts, masking);
        let overrides = channels.in_baseline(&mut baseline);
        let selection = Selection::of(facts, masking, &overrides);
        let has_faster = &|index| selection.starts_trace(index);
        let untranslated =
            Baseline { facts, masking, base, has_faster }.write(&mut baseline, &overrides);
        let overrides = overrides.finish_baseline(&mut baseline);
        let mut optimized = Code::new(facts, masking);
        optimized.corrections = std::mem::take(&mut baseline.corrections);
        let Written { places, links } =
            tier::write(&mut optimized, facts, &selection, masking, &overrides, base);

        let start = (base + baseline.emitter.assembler.total_length()).next_multiple_of(PAGE);
        let end = start + optimized.emitter.assembler.total_length();
        if end > ADDRESS_LIMIT {
            return Err(Error::TooLarge("its translation would end above 2 GiB"));
        }
        let mut pieces: (Vec<Origin>, Vec<u16>) = baseline.origins(base).collect();
        let usual_paths = pieces.0.len()..pieces.0.len() + optimized.hot_pieces();
        pieces.extend(optimized.origins(start));
        let ((origins, correction_numbers), corrections) = (pieces, optimized.corrections.all);
        let routines =
            routines(&baseline.emitter, base).chain(routines(&optimized.emitter, start)).collect();
        let (baseline, optimized) = (baseline.emitter.assembler, optimized.emitter.assembler);
        let placed = |(index, entry)| {
            (program.address(index) as u32, optimized.address_of(entry, start) as u32)
        };
        let fast_entries: Vec<_> = places.entries.into_iter().map(placed).collect();
        let mut heads =
            Vec::from_iter(places.heads.iter().map(|it| optimized.address_of(*it, start)));
        heads.sort_unstable();

        // A branch to an address with no translation faults there, and the runtime names it.
        let baseline_of = |address| {
            program
                .instructions
                .at(address)
                .map_or(address, |index| origins[index.index()].translated.into())
        };
        let fastest = |address: u64| {
            let found =
                fast_entries.binary_search_by_key(&address, |(original, _)| (*original).into());
            found.map_or_else(|_| baseline_of(address), |position| fast_entries[position].1.into())
        };
        let mut code = baseline.finish(base, fastest, baseline_of);
        code.resize((start - base) as usize, BREAKPOINT);
        code.extend(optimized.finish(start, fastest, baseline_of));

        let statistics = statistics(facts, &untranslated, &channels);
        Ok(Self {
            masks_everything: masking.mask_everything,
            has_avx512: facts.has_avx512,
            needs_turns: channels.has_runs() || !statistics.closings.is_empty(),
            code,
            end,
            origins,
            correction_numbers,
            corrections,
            optimized: usual_paths,
            fast_entries,
            heads,
            routines,
            links,
            statistics,
            has_runs: channels.has_runs(),
        })
    }

    /// Where the baseline translation of each instruction starts.
    pub fn entries(&self) -> &[Origin] {
        &self.origins[..self.statistics.instructions as usize]
    }
}

fn statistics(
    facts: &Facts<'_, '_>,
    untranslated: &[Index],
    channels: &Channels<'_, '_>,
) -> Statistics {
    let program = facts.program;
    // A library that is not shown AVX-512 takes another path.
    let met_secret = |index: &&Index| {
        !is_avx512(program.instruction(**index))
            && facts.site(**index).is_some_and(|it| it.secret_loads > 0 || it.secret_stores > 0)
    };
    let open = |index: &Index| OpenSite {
        address: program.address(*index),
        reason: OpenReason::Untranslated,
    };
    let is_translated = |address| {
        program.instructions.at(address).is_some_and(|it| untranslated.binary_search(&it).is_err())
    };
    let sites = facts.profile.sites.iter().filter(|(address, site)| {
        (site.secret_stores > 0 || site.splits64 > 0) && is_translated(**address)
    });
    Statistics {
        instructions: program.instructions.all.len() as u64,
        secret_stores: sites.map(|(address, _)| *address).collect(),
        open: untranslated.iter().filter(met_secret).map(open).collect(),
        closings: channels.closings(),
    }
}
