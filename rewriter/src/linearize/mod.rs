//! Closes the timing channel: no secret decides which instructions run.
//!
//! A branch whose ways only compute in registers is [converted](conversion) where it stands. Any other
//! starts a *run* in a third copy of the code, which takes both ways: see `cfx_abi::linear`. The passes are
//! [`graph`], which chooses that copy's instructions, [`order`] and [`region`], which say where paths wait
//! for each other, and [`writer`].

mod bounds;
mod clobbers;
mod conversion;
mod function;
mod graph;
mod liveness;
mod order;
mod passage;
mod region;
mod writer;

use std::collections::{BTreeMap, HashMap};

use cfx_formats::closing::{Closing, DependenceKind};
use cfx_formats::dependence::SecretBranch;
use cfx_formats::profile::ModuleProfile;
use cfx_formats::settings::{Masking, Optimize};
use iced_x86::Mnemonic;

use crate::code::Listing;
use crate::code::registers::RegisterSet;
use crate::treatment::Treatments;
use clobbers::Clobbers;
use conversion::Conversion;
use function::Function;
use graph::Graph;
use liveness::Liveness;
use passage::Passage;
pub use writer::{Entrances, Labels};

pub struct Plan<'a, 'file> {
    treatments: &'a Treatments<'a, 'file>,
    profile: &'a ModuleProfile,
    /// For the linearized copy. Compilers often read `r10` and `r11` for no reason, which makes calls
    /// cautious, so it assumes nothing of those two.
    live: Liveness<'a, 'file>,
    /// By position in the listing, as are the other maps.
    branches: BTreeMap<usize, SecretBranch>,
    conversions: HashMap<usize, Conversion>,
    graph: Graph,
    /// Those with a secret branch.
    functions: Vec<Function>,
}

impl<'a, 'file> Plan<'a, 'file> {
    pub fn of(
        listing: &'a Listing<'file>,
        treatments: &'a Treatments<'a, 'file>,
        profile: &'a ModuleProfile,
        masking: &Masking,
    ) -> Option<Self> {
        if !masking.channels.timing {
            return None;
        }
        let assumed = if masking.optimize == Optimize::None {
            RegisterSet::NONE
        } else {
            RegisterSet::VECTORS
        };
        let live = Liveness { listing, assumed };
        let branches: BTreeMap<usize, SecretBranch> = (profile.dependences.iter())
            .filter_map(|(address, it)| Some((listing.instructions.at(*address)?, it.branch?)))
            .collect();
        let convert = |index: &usize| Some((*index, Conversion::find(live, *index)?));
        let conversions: HashMap<_, _> = branches.keys().filter_map(convert).collect();
        let others = || branches.keys().copied().filter(|index| !conversions.contains_key(index));
        let graph = graph::of(listing, treatments, others(), &conversions);
        let mut clobbers = Clobbers::new(live, &graph, &conversions);
        let functions = Function::all_of(&branches, profile, &mut clobbers);
        Some(Self { treatments, profile, live, branches, conversions, graph, functions })
    }

    /// Whether the branch at `index` is replaced outside the linearized copy.
    pub fn replaces(&self, index: usize) -> bool {
        self.conversions.contains_key(&index) || self.starts_run(index)
    }

    fn starts_run(&self, index: usize) -> bool {
        self.branches.contains_key(&index)
            && self.functions.iter().any(|function| function.forks.contains_key(&index))
    }

    /// Whether any of the module's code may be part of a run.
    pub fn has_copy(&self) -> bool {
        !self.graph.is_empty()
    }

    pub fn closings(&self) -> Vec<Closing> {
        let (mut closings, instructions) = (Vec::new(), &self.live.listing.instructions);
        for (&address, dependence) in &self.profile.dependences {
            let Some(index) = instructions.at(address) else { continue };
            let mut add = |kind, outcome: Result<String, &str>| {
                let (is_closed, detail) = (outcome.is_ok(), outcome.unwrap_or_else(str::to_owned));
                closings.push(Closing { address, kind, is_closed, detail });
            };
            if dependence.branch.is_some() {
                add(DependenceKind::Branch, self.outcome_of_branch(index));
            }
            if dependence.slow_operands > 0 {
                let outcome = match instructions.all[index].mnemonic() {
                    Mnemonic::Div | Mnemonic::Idiv => Ok("divides a bit at a time".into()),
                    _ => Err("only integer division has a constant-time form"),
                };
                add(DependenceKind::Latency, outcome);
            }
        }
        closings
    }

    fn outcome_of_branch(&self, index: usize) -> Result<String, &'static str> {
        if self.conversions.contains_key(&index) {
            return Ok("both ways are computed in registers".into());
        }
        let fork = self.functions.iter().find_map(|function| function.forks.get(&index));
        match (fork, self.graph.get(&index)) {
            (Some(fork), _) => Ok(match fork.loop_test {
                Some(test) => format!("the loop is padded to at most {} iterations", test.bound),
                None => "both ways run, one as a decoy".into(),
            }),
            _ if !self.live.listing.instructions.all[index].is_jcc_short_or_near() => {
                Err("only conditional jumps on the flags are linearized")
            }
            (_, Some(passage @ Passage::Branch { .. }))
                if passage.successors().all(|next| self.graph.contains_key(&next)) =>
            {
                Err("its function has too many secret branches, or loops too deep")
            }
            _ => Err("one of its ways never ran, and cannot run as a decoy"),
        }
    }
}
