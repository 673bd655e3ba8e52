//! Vector instructions that only move bytes, each described by where every output byte comes from.

use iced_x86::Mnemonic::{self, *};

use super::builder::{Builder, Byte};
use crate::registers::{Cell, Place};
use crate::steps::{Step, Steps};

/// An instruction's inputs. Where it has only one, that is `second`.
struct Shuffle {
    first: u32,
    second: u32,
    constant: u32,
    reads_memory: bool,
    writes_memory: bool,
}

impl Builder<'_> {
    pub fn shuffle(&self) -> Option<Steps> {
        let mnemonic = self.instruction.mnemonic();
        if matches!(mnemonic, Vzeroupper | Vzeroall) {
            let kept = if mnemonic == Vzeroupper { 16 } else { 0 };
            let mut steps = Steps::default();
            for number in 0..16 {
                steps.push(Step::Clear { to: Place::low(Cell::vector(number), kept).above() });
            }
            return Some(steps);
        }
        let (first, second) = self.inputs();
        let constant = self.constant();
        // With a register in place of the constant, these take their order from data.
        if mnemonic == Vpermilps && constant.is_none() {
            return None;
        }
        let shuffle = Shuffle {
            first,
            second,
            constant: u32::from(constant.unwrap_or(0) as u8),
            reads_memory: self.is_memory(second),
            writes_memory: self.is_memory(0),
        };
        let origin =
            |byte| shuffle.moved(mnemonic, byte).or_else(|| shuffle.permuted(mnemonic, byte));
        origin(0).map(|_| self.rearrange(|byte| origin(byte).flatten()))
    }
}

impl Shuffle {
    /// Moves, insertions, extractions and broadcasts. `None` if `mnemonic` is none of them.
    fn moved(&self, mnemonic: Mnemonic, byte: u32) -> Option<Byte> {
        let Self { first, second, constant, .. } = *self;
        let low = |len| (byte < len).then_some((second, byte));
        let insert =
            |len, slot| Some(if byte / len == slot { (second, byte % len) } else { (first, byte) });
        let extract = |len, slot| (byte < len).then_some((second, slot * len + byte));
        let widen = |from, to| (byte % to < from).then_some((second, byte / to * from + byte % to));
        let broadcast = |len| Some((second, byte % len));
        let touches_memory = self.reads_memory || self.writes_memory;
        Some(match mnemonic {
            Movdqa | Vmovdqa | Movdqu | Vmovdqu | Movaps | Vmovaps | Movapd | Vmovapd | Movups
            | Vmovups | Movupd | Vmovupd | Lddqu | Vlddqu | Movntdq | Vmovntdq | Movntdqa
            | Vmovntdqa | Movntps | Vmovntps | Movntpd | Vmovntpd | Movntss | Movntsd => low(32),
            Movd | Vmovd => low(4),
            Movq | Vmovq => low(8),
            Movss | Vmovss | Movsd | Vmovsd if touches_memory => low(8),
            Movss | Vmovss => insert(4, 0),
            Movsd | Vmovsd | Movlps | Vmovlps | Movlpd | Vmovlpd => insert(8, 0),
            Movhps | Vmovhps | Movhpd | Vmovhpd if self.writes_memory => extract(8, 1),
            Movhps | Vmovhps | Movhpd | Vmovhpd | Movlhps | Vmovlhps => insert(8, 1),
            Movhlps | Vmovhlps => extract(8, 1).or(Some((first, byte))),
            Pinsrb | Vpinsrb => insert(1, constant % 16),
            Pinsrw | Vpinsrw => insert(2, constant % 8),
            Pinsrd | Vpinsrd => insert(4, constant % 4),
            Pinsrq | Vpinsrq => insert(8, constant % 2),
            Vinserti128 | Vinsertf128 => insert(16, constant % 2),
            Pextrb | Vpextrb => extract(1, constant % 16),
            Pextrw | Vpextrw => extract(2, constant % 8),
            Pextrd | Vpextrd | Extractps | Vextractps => extract(4, constant % 4),
            Pextrq | Vpextrq => extract(8, constant % 2),
            Vextracti128 | Vextractf128 => extract(16, constant % 2),
            Insertps | Vinsertps if constant >> (byte / 4) & 1 != 0 => None,
            Insertps | Vinsertps if byte / 4 == constant >> 4 & 3 => {
                Some((second, byte % 4 + if self.reads_memory { 0 } else { (constant >> 6) * 4 }))
            }
            Insertps | Vinsertps => Some((first, byte)),
            Vpbroadcastb => broadcast(1),
            Vpbroadcastw => broadcast(2),
            Vpbroadcastd | Vbroadcastss => broadcast(4),
            Vpbroadcastq | Vbroadcastsd => broadcast(8),
            Vbroadcasti128 | Vbroadcastf128 => broadcast(16),
            Pmovzxbw | Vpmovzxbw => widen(1, 2),
            Pmovzxbd | Vpmovzxbd => widen(1, 4),
            Pmovzxbq | Vpmovzxbq => widen(1, 8),
            Pmovzxwd | Vpmovzxwd => widen(2, 4),
            Pmovzxwq | Vpmovzxwq => widen(2, 8),
            Pmovzxdq | Vpmovzxdq => widen(4, 8),
            _ => return None,
        })
    }

    /// Permutations and blends. Most work on each 16-byte lane by itself.
    fn permuted(&self, mnemonic: Mnemonic, byte: u32) -> Option<Byte> {
        let Self { first, second, constant, .. } = *self;
        let (lane, inside) = (byte / 16 * 16, byte % 16);
        let either = |is_second| if is_second { second } else { first };
        let two_bits = |slot: u32| constant >> (2 * (slot % 4)) & 3;
        // Element `slot` of this lane.
        let element = |operand, len, slot| Some((operand, lane + slot * len + byte % len));
        let unpack = |len: u32, half: u32| {
            element(either(inside / len % 2 == 1), len, (half * 8 + inside / 2) / len)
        };
        let blend = |len: u32| Some((either(constant >> (byte / len % 8) & 1 != 0), byte));
        Some(match mnemonic {
            Movddup | Vmovddup => element(second, 8, 0),
            Movsldup | Vmovsldup => element(second, 4, (inside / 4) & 2),
            Movshdup | Vmovshdup => element(second, 4, (inside / 4) | 1),
            Punpcklbw | Vpunpcklbw => unpack(1, 0),
            Punpckhbw | Vpunpckhbw => unpack(1, 1),
            Punpcklwd | Vpunpcklwd => unpack(2, 0),
            Punpckhwd | Vpunpckhwd => unpack(2, 1),
            Punpckldq | Vpunpckldq | Unpcklps | Vunpcklps => unpack(4, 0),
            Punpckhdq | Vpunpckhdq | Unpckhps | Vunpckhps => unpack(4, 1),
            Punpcklqdq | Vpunpcklqdq | Unpcklpd | Vunpcklpd => unpack(8, 0),
            Punpckhqdq | Vpunpckhqdq | Unpckhpd | Vunpckhpd => unpack(8, 1),
            Pshufd | Vpshufd | Vpermilps => element(second, 4, two_bits(inside / 4)),
            Pshuflw | Vpshuflw if inside < 8 => element(second, 2, two_bits(inside / 2)),
            Pshufhw | Vpshufhw if inside >= 8 => element(second, 2, 4 + two_bits(inside / 2)),
            Pshuflw | Vpshuflw | Pshufhw | Vpshufhw => Some((second, byte)),
            Shufps | Vshufps => element(either(inside >= 8), 4, two_bits(inside / 4)),
            Shufpd | Vshufpd => element(either(inside >= 8), 8, constant >> (byte / 8) & 1),
            Pslldq | Vpslldq => inside.checked_sub(constant).map(|from| (second, lane + from)),
            Psrldq | Vpsrldq => (inside + constant < 16).then_some((second, byte + constant)),
            Palignr | Vpalignr => {
                let from = inside + constant;
                (from < 32).then_some((either(from < 16), lane + from % 16))
            }
            Pblendw | Vpblendw => blend(2),
            Vpblendd | Blendps | Vblendps => blend(4),
            Blendpd | Vblendpd => blend(8),
            Vpermq | Vpermpd => Some((second, two_bits(byte / 8) * 8 + byte % 8)),
            Vperm2i128 | Vperm2f128 => {
                let choice = constant >> (lane / 4);
                (choice & 8 == 0).then_some((either(choice & 2 != 0), (choice & 1) * 16 + inside))
            }
            _ => return None,
        })
    }
}
