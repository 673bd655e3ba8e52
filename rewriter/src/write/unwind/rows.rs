//! Runs an unwind entry's program, to learn how to find the caller from each of its addresses.

use gimli::{CallFrameInstruction as Step, Register, UnwindExpression, X86_64};

use crate::read::unwind::{Entry, UnwindEntries};

/// The general registers and the return address. Unwinders restore no others.
pub const COLUMNS: usize = 17;

/// Bounds on what is copied for each row. Real entries stay below a quarter of them.
const LONGEST_EXPRESSION: usize = 128;
const MOST_REMEMBERED: usize = 64;

/// Where a register of the caller is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule<'a> {
    Unchanged,
    Undefined,
    /// Saved at this offset from the frame's address.
    At(i32),
    /// Equal to the frame's address plus this.
    Is(i32),
    In(Register),
    AtExpression(&'a [u8]),
    IsExpression(&'a [u8]),
}

/// The frame's address: the stack pointer before the call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame<'a> {
    pub register: Register,
    pub offset: i32,
    /// Outranks the other two.
    pub expression: Option<&'a [u8]>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row<'a> {
    pub frame: Frame<'a>,
    pub rules: [Rule<'a>; COLUMNS],
}

/// Each row with the address from which it holds, sorted. There is at least one.
pub struct Rows<'a>(pub Vec<(u64, Row<'a>)>);

impl Frame<'_> {
    pub const fn above_stack_pointer(height: i32) -> Self {
        Self { register: X86_64::RSP, offset: height, expression: None }
    }

    /// The distance from the stack pointer, if that is how the address is given.
    pub fn height(&self) -> Option<i32> {
        (self.register == X86_64::RSP && self.expression.is_none()).then_some(self.offset)
    }
}

impl Row<'_> {
    pub const JUST_CALLED: Self = {
        let mut rules = [Rule::Unchanged; COLUMNS];
        rules[X86_64::RA.0 as usize] = Rule::At(-8);
        Self { frame: Frame::above_stack_pointer(8), rules }
    };

    /// The return address has been popped, and still lies there.
    pub const RETURNING: Self =
        { Self { frame: Frame::above_stack_pointer(0), ..Self::JUST_CALLED } };
}

impl<'a> Row<'a> {
    /// For code that was reached by a jump, and whose way back this expression gives.
    pub fn without_frame(way_back: &'a [u8]) -> Self {
        let mut row = Self::RETURNING;
        row.rules[X86_64::RA.0 as usize] = Rule::IsExpression(way_back);
        row
    }
}

impl<'a> Rows<'a> {
    /// `None` if the entry makes no sense.
    pub fn of(unwind: &UnwindEntries<'a>, entry: &Entry<'a>) -> Option<Self> {
        let common = entry.description.cie();
        let mut machine = Machine {
            unwind,
            factor: common.data_alignment_factor(),
            row: Row::JUST_CALLED,
            initial: Row::JUST_CALLED,
            remembered: Vec::new(),
        };
        let mut steps = common.instructions(&unwind.section, &unwind.bases);
        while let Some(step) = steps.next().ok()? {
            machine.apply(&step)?;
        }
        machine.initial = machine.row;

        let (mut rows, mut address) = (Vec::new(), entry.code.start);
        let mut steps = entry.description.instructions(&unwind.section, &unwind.bases);
        while let Some(step) = steps.next().ok()? {
            let next = match step {
                Step::AdvanceLoc { delta } => address
                    .checked_add(common.code_alignment_factor().checked_mul(delta.into())?)?,
                Step::SetLoc { address } => address,
                _ => machine.apply(&step).map(|()| address)?,
            };
            if next >= entry.code.end {
                break;
            } else if next > address {
                rows.push((std::mem::replace(&mut address, next), machine.row));
            }
        }
        rows.push((address, machine.row));
        (common.return_address_register() == X86_64::RA).then_some(Self(rows))
    }

    pub fn position_of(&self, address: u64) -> usize {
        self.0.partition_point(|(start, _)| *start <= address).saturating_sub(1)
    }

    pub fn at(&self, address: u64) -> &Row<'a> {
        &self.0[self.position_of(address)].1
    }
}

struct Machine<'a, 'file> {
    unwind: &'a UnwindEntries<'file>,
    factor: i64,
    row: Row<'file>,
    initial: Row<'file>,
    remembered: Vec<Row<'file>>,
}

impl<'file> Machine<'_, 'file> {
    fn apply(&mut self, step: &Step<usize>) -> Option<()> {
        match *step {
            Step::Nop | Step::ArgsSize { .. } => {}
            Step::RememberState if self.remembered.len() == MOST_REMEMBERED => return None,
            Step::RememberState => self.remembered.push(self.row),
            Step::RestoreState => self.row = self.remembered.pop()?,
            _ => match self.frame_after(step) {
                Some(frame) => self.row.frame = frame,
                None => {
                    let (register, rule) = self.rule_of(step)?;
                    if let Some(column) = self.row.rules.get_mut(usize::from(register.0)) {
                        *column = rule;
                    }
                }
            },
        }
        Some(())
    }

    fn frame_after(&self, step: &Step<usize>) -> Option<Frame<'file>> {
        let frame = self.row.frame;
        Some(match *step {
            Step::DefCfa { register, offset } => {
                Frame { register, offset: offset.try_into().ok()?, expression: None }
            }
            Step::DefCfaSf { register, factored_offset } => {
                Frame { register, offset: self.offset(factored_offset)?, expression: None }
            }
            Step::DefCfaRegister { register } => Frame { register, expression: None, ..frame },
            Step::DefCfaOffset { offset } => Frame { offset: offset.try_into().ok()?, ..frame },
            Step::DefCfaOffsetSf { factored_offset } => {
                Frame { offset: self.offset(factored_offset)?, ..frame }
            }
            Step::DefCfaExpression { expression } => {
                Frame { expression: Some(self.bytes_of(expression)?), ..frame }
            }
            _ => return None,
        })
    }

    fn rule_of(&self, step: &Step<usize>) -> Option<(Register, Rule<'file>)> {
        Some(match *step {
            Step::Undefined { register } => (register, Rule::Undefined),
            Step::SameValue { register } => (register, Rule::Unchanged),
            Step::Offset { register, factored_offset } => {
                (register, Rule::At(self.offset(factored_offset)?))
            }
            Step::OffsetExtendedSf { register, factored_offset } => {
                (register, Rule::At(self.offset(factored_offset)?))
            }
            Step::ValOffset { register, factored_offset } => {
                (register, Rule::Is(self.offset(factored_offset)?))
            }
            Step::ValOffsetSf { register, factored_offset } => {
                (register, Rule::Is(self.offset(factored_offset)?))
            }
            Step::Register { dest_register, src_register } => {
                (dest_register, Rule::In(src_register))
            }
            Step::Expression { register, expression } => {
                (register, Rule::AtExpression(self.bytes_of(expression)?))
            }
            Step::ValExpression { register, expression } => {
                (register, Rule::IsExpression(self.bytes_of(expression)?))
            }
            Step::Restore { register } => {
                let initial = self.initial.rules.get(usize::from(register.0));
                (register, initial.copied().unwrap_or(Rule::Unchanged))
            }
            _ => return None,
        })
    }

    fn offset(&self, factored: impl TryInto<i64>) -> Option<i32> {
        factored.try_into().ok()?.checked_mul(self.factor)?.try_into().ok()
    }

    fn bytes_of(&self, expression: UnwindExpression<usize>) -> Option<&'file [u8]> {
        let bytes = expression.get(&self.unwind.section).ok()?.0.slice();
        (bytes.len() <= LONGEST_EXPRESSION).then_some(bytes)
    }
}
