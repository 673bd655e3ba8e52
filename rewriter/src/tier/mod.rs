//! Optimized code: a second translation of whole functions, compiled for the tags that the profile saw.
//!
//! It computes few tags, because it knows them. What it takes for public it guards, and a failed guard leaves
//! for the function's other version or for the baseline, with the tags stored. So the profile decides how fast
//! the code is, and never what it masks. Control comes back at the start of the next trace.
//!
//! The passes, in order: [`selection`] chooses code and versions by their [`heat`] and [`character`], [`ir`] lowers them,
//! [`schedule`] frees accesses from live flags, [`residence`] places the reserved registers, [`demand`] finds what
//! is worth a guard, [`propagation`] what is then known, [`flags`] lends those that can be computed again,
//! [`masks`] shares masks, [`hoisting`] moves guards,
//! [`gathering`] widens loops over bytes, [`loops`] says what those keep in registers, and [`writer`] emits.

mod character;
mod demand;
mod flags;
mod gathering;
mod heat;
mod hoisting;
mod ir;
mod links;
mod loops;
mod masks;
mod propagation;
mod residence;
mod schedule;
mod selection;
mod values;
mod writer;

use std::cell::RefCell;

use cfx_formats::settings::{MaskGenerator, Masking};

use crate::baseline::{Code, Overrides};
use crate::facts::Facts;
use ir::Function;
pub use links::Counts;
pub use selection::Selection;
use writer::Places;

pub struct Written {
    /// Its entries are in the order of their instructions.
    pub places: Places,
    pub links: Counts,
}

/// `base` is the address of the baseline.
pub fn write(
    code: &mut Code,
    facts: &Facts<'_, '_>,
    selection: &Selection,
    masking: &Masking,
    overrides: &dyn Overrides,
    base: u64,
) -> Written {
    let (mut places, mut sequences) = (Places::default(), masks::Sequences::default());
    let links =
        RefCell::new(links::Links::of(facts.program, selection, &mut code.emitter.assembler));
    for chosen in &selection.functions {
        let versions = chosen.versions.iter().map(|version| {
            let function = Function::lower(facts, chosen, *version, overrides);
            optimize(function, facts, masking, &mut sequences)
        });
        let versions: Vec<Function> = versions.collect();
        writer::write(code, &mut places, facts, &versions, &links, overrides, base);
    }
    places.entries.sort_by_key(|(index, _)| facts.program.address(*index));
    Written { places, links: links.into_inner().write(&mut code.emitter.assembler) }
}

fn optimize(
    mut function: Function,
    facts: &Facts<'_, '_>,
    masking: &Masking,
    sequences: &mut masks::Sequences,
) -> Function {
    flags::find_recipes(&mut function, facts);
    function.traces.values_mut().for_each(|trace| schedule::schedule(&mut trace.steps));
    residence::settle(&mut function, facts);
    let wanted = demand::settle(&mut function, facts);
    propagation::propagate(&mut function, &wanted, masking.mask_everything);
    for (id, trace) in &mut function.traces {
        // These write the steps again, or count between them.
        if !function.is_slow && !gathering::may_apply(id, trace) {
            flags::lend(trace);
        }
        masks::share(
            trace,
            sequences,
            !matches!(function.version, selection::Version::Wary { .. }),
        );
        hoisting::hoist(trace, function.version == selection::Version::Clean);
        trace.gathering = gathering::plan(id, trace);
    }
    loops::settle(&mut function, masking.masks == MaskGenerator::Weyl);
    debug_assert_eq!(function.validate(), Ok(()), "{function}");
    function
}

/// The optimized form of each function, as text.
pub fn print(
    facts: &Facts<'_, '_>,
    masking: &Masking,
    selection: &Selection,
    overrides: &dyn Overrides,
) -> String {
    let mut sequences = masks::Sequences::default();
    let versions = selection
        .functions
        .iter()
        .flat_map(|chosen| chosen.versions.iter().map(move |it| (chosen, *it)));
    let functions = versions.map(|(chosen, version)| {
        let function = Function::lower(facts, chosen, version, overrides);
        optimize(function, facts, masking, &mut sequences).to_string()
    });
    functions.collect()
}
