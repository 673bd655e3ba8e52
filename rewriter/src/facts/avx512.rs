//! Decides whether a module is translated with AVX-512.
//!
//! All its code then keeps whole `zmm` registers. Other modules do not, so this is the one convention that is
//! trusted: no more than a `ymm` register's worth lives through their code.

use cfx_formats::profile::ModuleProfile;
use cfx_formats::settings::Masking;
use cfx_x86::avx512::is_avx512;
use cfx_x86::classes::Class;

use super::dataflow::solve;
use crate::program::{Index, Program};

/// Only if the profile saw it used, and `cpuid` can show it without leading to code that would stop.
pub fn is_wanted(program: &Program<'_>, profile: &ModuleProfile, masking: &Masking) -> bool {
    let ran = profile.sites.keys().filter_map(|address| program.instructions.at(*address));
    masking.channels.allow_avx512()
        && ran.clone().any(|index| is_avx512(program.instruction(index)))
        && !has_obstacle(program, ran)
}

fn has_obstacle(program: &Program<'_>, ran: impl Iterator<Item = Index>) -> bool {
    // Tables in the text decode as anything, so only code that something leads to counts.
    let starts = program.unwind.starts().chain(program.module.named_functions());
    let starts = starts.filter_map(|address| program.instructions.at(address)).chain(ran);
    let onward = |index: Index, (), send: &mut dyn FnMut(Index, ())| {
        let ways = program.flow.edges[index].successors();
        ways.chain(program.calls().way_back(index)).for_each(|to| send(to, ()));
    };
    let reached = solve(starts.map(|index| (index, ())), onward, |_, (), ()| ());
    program.instructions.all.iter().any(|(index, instruction)| {
        let is_obstacle = match Class::of(instruction, &program.effects[index]) {
            Class::Untranslatable => is_avx512(instruction),
            Class::SaveState | Class::RestoreState => true,
            _ => false,
        };
        is_obstacle && (reached[index].is_some() || is_in_switch(program, index))
    })
}

/// Whether it lies in a function that jumps through a pointer, and so may be reached without an edge.
fn is_in_switch(program: &Program<'_>, index: Index) -> bool {
    let mut function = program.earlier_in_function(index).chain(program.rest_of_function(index));
    program.unwind.covers(program.address(index))
        && function.any(|it| program.instruction(it).is_jmp_near_indirect())
}
