//! Shifts and rotations, which are moves when the count is a multiple of eight.

use alloc::boxed::Box;

use iced_x86::Mnemonic;

use super::builder::Builder;
use crate::registers::Place;
use crate::rule::{Action, VariableShift};
use crate::steps::{Step, Steps};

impl Builder<'_> {
    pub fn shift(&self) -> Option<Action> {
        use Mnemonic::*;
        if !matches!(
            self.instruction.mnemonic(),
            Shl | Sal | Shr | Sar | Rol | Ror | Rcl | Rcr | Shld | Shrd | Shlx | Shrx | Rorx
        ) {
            return None;
        }
        let count_mask = if self.width(0) == 8 { 63 } else { 31 };
        if let Some(count) = self.constant().map(|count| count & count_mask) {
            let steps = match count.is_multiple_of(8) {
                true => self.shift_bytes(count as u32 / 8),
                false => self.shift_bits(count as u32 / 8),
            };
            return steps.map(Action::Steps);
        }
        Some(Action::Shift(Box::new(VariableShift {
            count: Place { len: 1, ..self.source(self.variables - 1)? },
            count_mask,
            by_bytes: (0..=count_mask as u32 / 8).map_while(|it| self.shift_bytes(it)).collect(),
            otherwise: self.default_rule(),
        })))
    }

    /// By more than `bytes` bytes and less than one more: each byte comes from two neighbours.
    fn shift_bits(&self, bytes: u32) -> Option<Steps> {
        let is_left = match self.instruction.mnemonic() {
            Mnemonic::Shl | Mnemonic::Sal => true,
            Mnemonic::Shr => false,
            _ => return None,
        };
        let mut steps = Steps::default();
        self.read_all(&mut steps);
        self.write_flags(&mut steps);
        steps.push(Step::Reset);
        for distance in [bytes, bytes + 1] {
            self.gather(&mut steps, |byte| {
                Some((0, if is_left { byte.checked_sub(distance)? } else { byte + distance }))
            });
        }
        self.write(&mut steps, 0, 0);
        Some(steps)
    }

    fn shift_bytes(&self, bytes: u32) -> Option<Steps> {
        use Mnemonic::*;
        let (mnemonic, width) = (self.instruction.mnemonic(), self.width(0));
        let moves_bytes = match mnemonic {
            Sar | Rcl | Rcr => bytes == 0,
            Shld | Shrd => bytes < width,
            _ => true,
        };
        if !moves_bytes {
            return None;
        }
        let mut steps = Steps::default();
        // A count of zero leaves the flags alone.
        if bytes > 0 {
            self.read_all(&mut steps);
            self.write_flags(&mut steps);
            steps.push(Step::Reset);
        }
        let value = u32::from(matches!(mnemonic, Shlx | Shrx | Rorx));
        self.gather(&mut steps, |byte| match mnemonic {
            Rol => Some((value, (byte + 8 * width - bytes) % width)),
            Ror | Rorx => Some((value, (byte + bytes) % width)),
            Shld if byte < bytes => Some((1, byte + width - bytes)),
            Shrd if byte + bytes >= width => Some((1, byte + bytes - width)),
            Shl | Sal | Shlx | Shld => Some((value, byte.checked_sub(bytes)?)),
            _ => Some((value, byte + bytes)),
        });
        self.write(&mut steps, 0, 0);
        Some(steps)
    }
}
