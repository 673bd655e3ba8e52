//! Takes a pointer apart into an offset and a base that can still be had where the pointer is used.

use iced_x86::{Code, Mnemonic, OpKind};

use super::Base;
use super::numbers::terms;
use super::span::Span;
use crate::facts::definitions::{Location, Search};
use crate::program::Index;
use cfx_x86::registers::{Gpr, RegisterSet};

#[derive(Clone, Copy, Debug)]
pub struct Pointer {
    pub base: Base,
    pub offset: Span,
}

/// What lies between an instruction and the later one that uses its result as an address.
#[derive(Clone)]
struct Way {
    passed: Vec<Index>,
    /// At the use. Translations may have borrowed any other register.
    live: RegisterSet,
}

impl Pointer {
    fn plus(self, offset: Span) -> Self {
        Self { offset: self.offset.plus(offset).signed(8), ..self }
    }
}

impl Search<'_, '_> {
    /// How the value that `register` has before instruction `index` was computed.
    pub fn pointer(&mut self, index: Index, register: Gpr) -> Option<Pointer> {
        let live = self.effects(index).live_before(self.facts.live_after(index));
        let way = Way { passed: Vec::new(), live: live | RegisterSet::gpr(Gpr::RSP) };
        self.computed(index, Location::Register(register), &way)
    }

    fn computed(&mut self, index: Index, location: Location, way: &Way) -> Option<Pointer> {
        self.deeper(|this| {
            let definitions = this.definitions(index, location)?;
            let way = Way { passed: [&way.passed[..], &definitions.passed].concat(), ..*way };
            let mut pointers = definitions.writers.into_iter().map(|writer| {
                let is_its_result = Location::of(this.instruction(writer), 0) == Some(location);
                is_its_result.then(|| this.made_by(writer, &way))?
            });
            let first = pointers.next()??;
            pointers.try_fold(first, |all, one| {
                let one = one.filter(|one| one.base == all.base)?;
                Some(Pointer { offset: all.offset.hull(one.offset), ..all })
            })
        })
    }

    /// The earliest base is the likeliest to be public.
    fn part(&mut self, index: Index, location: Location, way: &Way) -> Option<Pointer> {
        let computed = self.computed(index, location, way);
        let bounded = computed.filter(|pointer| pointer.offset.is_bounded());
        bounded.or_else(|| self.kept(location, way)).or(computed)
    }

    fn kept(&mut self, location: Location, way: &Way) -> Option<Pointer> {
        let is_kept = way.live.overlaps(RegisterSet::gpr(location.register()))
            && !way.passed.iter().any(|index| self.writes(*index, location));
        let base = match location {
            Location::Register(register) => Base::Register(register),
            Location::Slot(frame, offset) => Base::Slot(frame, offset),
        };
        is_kept.then_some(Pointer { base, offset: Span::only(0) })
    }

    fn made_by(&mut self, index: Index, way: &Way) -> Option<Pointer> {
        let instruction = self.instruction(index);
        let in_module = |address: u64| Pointer {
            base: Base::Module,
            offset: Span::only((address as i64).into()),
        };
        match instruction.code() {
            Code::Lea_r64_m if instruction.is_ip_rel_memory_operand() => {
                Some(in_module(instruction.ip_rel_memory_address()))
            }
            Code::Lea_r64_m => {
                let displacement = Span::only((instruction.memory_displacement64() as i64).into());
                let terms = terms(instruction).into_iter().map(|(register, weight)| {
                    let value = self.number(index, register.full()).times(weight.into());
                    ((weight == 1).then_some(Location::Register(register)), value)
                });
                let terms = terms.chain([(None, displacement)]).collect();
                self.added(index, terms, way)
            }
            Code::Mov_r64_rm64 | Code::Mov_rm64_r64 => {
                self.part(index, Location::of(instruction, 1)?, way)
            }
            _ if instruction.op0_kind() != OpKind::Register => None,
            _ if !instruction.op0_register().is_gpr64() => None,
            _ if instruction.mnemonic() == Mnemonic::Add => {
                let term = |it| (Location::of(instruction, it), self.operand(index, it).signed(8));
                let terms = [0, 1].map(term).into();
                self.added(index, terms, way)
            }
            _ if instruction.mnemonic() == Mnemonic::Sub => {
                let negated = self.operand(index, 1).times(-1);
                Some(self.part(index, Location::of(instruction, 0)?, way)?.plus(negated))
            }
            _ => None,
        }
    }

    /// Of a sum's terms, the pointer is the one about whose value the least is known.
    fn added(
        &mut self,
        index: Index,
        mut terms: Vec<(Option<Location>, Span)>,
        way: &Way,
    ) -> Option<Pointer> {
        terms.sort_by_key(|(location, value)| (location.is_none(), -value.width()));
        let (&(location, value), others) = terms.split_first()?;
        let pointer = self.part(index, location.filter(|_| !value.is_bounded())?, way)?;
        Some(others.iter().fold(pointer, |pointer, (_, value)| pointer.plus(*value)))
    }
}
