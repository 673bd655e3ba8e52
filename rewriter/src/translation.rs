//! Translates a whole module, in the order of its listing.

use cfx_abi::module::Origin;
use cfx_formats::settings::Masking;
use iced_x86::Instruction;

use crate::Error;
use crate::assembler::{Position, Section, Target};
use crate::code::{Listing, direct_target, falls_through};
use crate::statistics::{OpenSite, Statistics};
use crate::translate::{DriftSite, Outcome, Request, Translator};
use crate::treatment::{Store, Treatment, Treatments};

/// Origins and branch-table entries are 32 bits wide, and displacements signed.
const ADDRESS_LIMIT: u64 = i32::MAX as u64;

pub struct Translation {
    pub code: Vec<u8>,
    /// The address after the code.
    pub end: u64,
    /// One for each instruction of the listing, in its order, and then one for each rare path.
    pub origins: Vec<Origin>,
    pub statistics: Statistics,
}

impl Translation {
    pub fn of(
        listing: &Listing<'_>,
        treatments: &Treatments<'_, '_>,
        masking: &Masking,
        base: u64,
    ) -> Result<Self, Error> {
        let instructions = &listing.instructions;
        let mut translator = Translator::new(masking);
        let mut statistics =
            Statistics { instructions: instructions.all.len() as u64, ..Statistics::default() };
        let mut hot = Vec::with_capacity(instructions.all.len());
        let mut cold = Vec::new();

        for (index, instruction) in instructions.all.iter().enumerate() {
            let cold_start = translator.assembler.length(Section::Cold);
            hot.push((translator.assembler.position(), instruction.ip()));
            let treatment = treatments.of(index);
            let callee = direct_target(instruction).and_then(|target| instructions.at(target));
            let outcome = translator.translate(&Request {
                instruction,
                bytes: listing.bytes_of(instruction),
                live_after: listing.live_after(index),
                treatment,
                callee: callee.map(|callee| &instructions.all[callee]),
                drift_site: treatment
                    .reports_drift
                    .then_some(DriftSite { number: index as u32, flag: base + index as u64 }),
            });
            count(&mut statistics, treatments, instruction, treatment, outcome);

            let assembler = &mut translator.assembler;
            if falls_through(instruction)
                && instructions.at(instruction.next_ip()) != Some(index + 1)
            {
                assembler.jump(Target::Translation(instruction.next_ip()));
            }
            let cold_end = assembler.length(Section::Cold);
            if cold_end > cold_start {
                cold.push((
                    Position { section: Section::Cold, offset: cold_start as u32 },
                    instruction.ip(),
                ));
            }
            if base + (assembler.length(Section::Hot) + cold_end) as u64 > ADDRESS_LIMIT {
                return Err(Error::TooLarge("its translation would end above 2 GiB"));
            }
        }

        let assembler = translator.assembler;
        let origin = |(position, original): (Position, u64)| Origin {
            is_boundary: position.section == Section::Hot,
            translated: assembler.address_of(position, base) as u32,
            original: original as u32,
        };
        let origins: Vec<Origin> = hot.into_iter().chain(cold).map(origin).collect();
        // A branch to an address with no translation faults there, and the runtime names it.
        let translation_of = |address| {
            instructions.at(address).map_or(address, |index| origins[index].translated.into())
        };
        let code = assembler.finish(base, translation_of);
        Ok(Self { end: base + code.len() as u64, code, origins, statistics })
    }

    /// Where the translation of each instruction starts.
    pub fn entries(&self) -> &[Origin] {
        &self.origins[..self.statistics.instructions as usize]
    }
}

fn count(
    statistics: &mut Statistics,
    treatments: &Treatments<'_, '_>,
    instruction: &Instruction,
    treatment: Treatment,
    outcome: Outcome,
) {
    let site = treatments.site(instruction);
    let stored_secret = site.is_some_and(|site| treatments.saw_secret_store(site));
    if let Some(reason) = outcome.open {
        if stored_secret || site.is_some_and(|site| site.secret_loads > 0) {
            statistics.open.push(OpenSite { address: instruction.ip(), reason });
        }
    } else if outcome.masks_a_store && stored_secret {
        statistics.secret_stores += 1;
    } else if outcome.masks_a_store && treatment.store == Store::Secret {
        statistics.precautionary_stores += 1;
    }
}
