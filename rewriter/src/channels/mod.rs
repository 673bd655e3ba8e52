//! Closes the cache and timing channels, by overriding the translation of what a secret steers.

pub mod cache;
mod direct;
mod runs;
mod timing;

use std::cell::RefCell;
use std::collections::BTreeSet;

use cfx_emit::{Emitter, Expect, Site, instructions};
use cfx_formats::closing::Closing;
use cfx_formats::settings::Masking;
use cfx_x86::registers::RegisterSet;

use crate::baseline::{Code, Overrides, Replacement, drift_site};
use crate::facts::Facts;
use crate::program::Index;
use cache::{Routines, Scans, Stretches};
pub use timing::Entrances;

/// The plans for one module.
pub struct Channels<'a, 'file> {
    facts: &'a Facts<'a, 'file>,
    /// The address of the baseline translation.
    base: u64,
    scans: Scans,
    stretches: Stretches,
    timing: Option<timing::Plan<'a, 'file>>,
    /// The addresses of instructions that left too few registers for their scans.
    lacking: RefCell<BTreeSet<u64>>,
}

/// What the plans mean for one body of code.
pub struct Overriding<'a, 'file> {
    channels: &'a Channels<'a, 'file>,
    entrances: Entrances,
    is_optimized: bool,
    routines: RefCell<Routines>,
}

impl<'a, 'file> Channels<'a, 'file> {
    pub fn plan(facts: &'a Facts<'a, 'file>, masking: &Masking, base: u64) -> Self {
        let due = facts.profile.to_close(masking.channels);
        let scans = Scans::plan(facts, &due);
        let stretches = Stretches::of(facts.program, &scans);
        let timing = masking.channels.timing.then(|| timing::Plan::of(facts, due));
        Self { facts, base, scans, stretches, timing, lacking: RefCell::default() }
    }

    pub fn in_baseline(&'a self, code: &mut Code) -> Overriding<'a, 'file> {
        let entrances =
            self.timing.as_ref().map(|plan| Entrances::of(plan, &mut code.emitter.assembler));
        Overriding {
            channels: self,
            entrances: entrances.unwrap_or_default(),
            is_optimized: false,
            routines: RefCell::default(),
        }
    }

    /// Whether any of the module's code may be part of a linearized run.
    pub fn has_runs(&self) -> bool {
        self.timing.as_ref().is_some_and(timing::Plan::has_copy)
    }

    /// What became of each dependence in the profile whose channel was asked for.
    pub fn closings(&self) -> Vec<Closing> {
        let lacking = self.lacking.borrow();
        let dependences = self.facts.profile.dependences.keys();
        let scans = dependences
            .filter_map(|address| self.scans.closing(*address, lacking.contains(address)));
        scans.chain(self.timing.iter().flat_map(timing::Plan::closings)).collect()
    }
}

impl<'a, 'file> Overriding<'a, 'file> {
    /// Adds the linearized copy to the baseline, and returns what holds for optimized code.
    pub fn finish_baseline(self, code: &mut Code) -> Self {
        let Channels { timing, base, .. } = self.channels;
        if let Some(plan) = timing {
            plan.write(&self.entrances, code, &self, *base);
        }
        let entrances = self.entrances.placed(&code.emitter.assembler, *base);
        Self { entrances, is_optimized: true, routines: RefCell::default(), ..self }
    }

    fn divides_in_constant_time(&self, index: Index) -> bool {
        self.channels.timing.as_ref().is_some_and(|plan| plan.has_secret_division(index))
    }
}

impl Overrides for Overriding<'_, '_> {
    fn special(&self, index: Index) -> Option<RegisterSet> {
        let scan = self.channels.scans.at(self.channels.facts.program.address(index));
        scan.map(|scan| scan.reads())
            .or(self.divides_in_constant_time(index).then_some(RegisterSet::NONE))
    }

    fn translate(&self, e: &mut Emitter, index: Index, site: &Site<'_>) -> bool {
        let Channels { facts, base, scans, stretches, lacking, .. } = self.channels;
        let (address, is_in_run) = (facts.program.address(index), runs::is_running(e));
        let divides = self.divides_in_constant_time(index)
            || is_in_run && timing::is_division(site.instruction);
        let Some(scan) = scans.at(address) else {
            let site =
                &Site { expect: if divides { Expect::Secret } else { site.expect }, ..*site };
            return divides && instructions::attempt(e, |e| timing::divide(e, site, None))
                || instructions::translate(e, site);
        };
        let scanning = cache::Scanning {
            scan,
            site: drift_site(index, *base),
            table_slot: stretches.slot(index).filter(|_| self.is_optimized),
            routines: &self.routines,
            spent: None,
        };
        let site = &cache::Scanning::site_of(site);
        let is_scanned = instructions::attempt(e, |e| match divides {
            true => timing::divide(e, site, Some(&scanning)),
            false => scanning.translate(e, site),
        });
        if is_scanned || is_in_run {
            return is_scanned;
        }
        self.routines.take();
        lacking.borrow_mut().insert(address);
        scanning.report(e, site);
        instructions::translate(e, site)
    }

    fn replacement(&self, index: Index) -> Option<Replacement> {
        self.channels.timing.as_ref()?.replacement(index)
    }

    fn replace(&self, e: &mut Emitter, index: Index) {
        let Channels { facts, stretches, timing, .. } = self.channels;
        if self.is_optimized {
            cache::forget_tables(e, stretches.slots_used(facts.program, index));
        }
        timing.as_ref().inspect(|plan| plan.replace(e, index, &self.entrances));
    }

    fn mark_entry(&self, e: &mut Emitter, index: Index) {
        // The flags for drift are found from the first translation's address.
        if (index != Index::FIRST || self.is_optimized)
            && self.channels.facts.program.instructions.is_pointed_to(index)
        {
            self.entrances.mark(&mut e.assembler, index);
        }
    }

    fn enter_optimized(&self, e: &mut Emitter, index: Index) {
        cache::forget_tables(e, self.channels.stretches.forgotten_on_entry(index));
    }

    fn before_optimized(&self, e: &mut Emitter, index: Index) {
        cache::forget_tables(e, self.channels.stretches.forgotten_before(index));
    }

    fn is_pinned(&self, index: Index) -> bool {
        self.channels.stretches.forgotten_before(index) > 0
    }
}
