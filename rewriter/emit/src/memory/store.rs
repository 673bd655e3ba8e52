//! Chooses how a value is stored.
//!
//! A public value that meets no mask is stored as it is. Any other store rewrites each granule that it
//! touches. The mask is written first, from a register that is then XORed into the data: where memory can
//! have no masks, the runtime skips that store and zeroes the register.

use cfx_abi::tags::GRANULE;
use cfx_x86::codes;
use cfx_x86::registers::{Gpr, Vector};
use iced_x86::{Code, ConditionCode, Register};

use super::{MaskShare, Routine, call, load, widen};
use crate::guards::{
    Probe, fork_on_alignment, jump_if_any, jump_if_sharing_files, jump_unless_aligned,
};
use crate::kept::{self, SEQUENCE};
use crate::scratch::zero;
use crate::tags::Tag;
use crate::{Address, Emitter};

/// The low bytes of a register, which a store leaves as it is.
#[derive(Clone, Copy, Debug)]
pub enum Value {
    General(Gpr),
    Vector(Vector),
}

#[derive(Clone, Copy)]
pub struct Store {
    pub address: Address,
    /// A power of two, up to 32, or 64 for a secret. [`Self::unless_plain`] takes any.
    pub size: usize,
    pub tag: Tag,
    /// Only for a secret of whole granules.
    pub share: Option<MaskShare>,
    /// Whether its likely cases are worth code of their own.
    pub is_optimized: bool,
    /// Whether a public value is likely to find a mask there.
    pub meets_masks: bool,
}

impl Store {
    pub fn new(address: Address, size: usize, tag: Tag) -> Self {
        Self { address, size, tag, share: None, is_optimized: false, meets_masks: false }
    }

    /// Chooses `plain` for a public value where no mask is in the way, or none is by `is_unmasked`.
    pub fn unless_plain(
        self,
        e: &mut Emitter,
        is_unmasked: bool,
        plain: impl FnOnce(&mut Emitter),
        otherwise: impl FnOnce(&mut Emitter),
    ) {
        let Self { address, size, .. } = self;
        let mut probes = if is_unmasked { [].into() } else { Probe::of_mask(address, size) };
        match self.tag {
            Tag::Secret => return e.scoped(otherwise),
            Tag::Public if is_unmasked => return e.scoped(plain),
            // A store to the stack's shadow is cheaper than a test, and its pages are few.
            Tag::Public if self.is_whole() && address.stack_offset().is_some() => {
                clear_mask(e, address, size);
                return e.scoped(plain);
            }
            Tag::Public => {}
            Tag::In(tags) => probes.insert(0, self.tag_probe(tags)),
        }
        e.fork(|e, otherwise| jump_if_any(e, &probes, otherwise), plain, otherwise);
    }

    pub fn write(self, e: &mut Emitter, value: Value) {
        self.unless_plain(e, false, |e| self.store_as_it_is(e, value), |e| self.rewrite(e, value));
    }

    /// Right in every case, but slower than [`Self::write`] for public values.
    pub fn rewrite(self, e: &mut Emitter, value: Value) {
        let Self { address, size, tag, .. } = self;
        if let (Value::Vector(value), 64) = (value, size) {
            return self.rewrite_zmm(e, value.sized(size));
        }
        let anywhere =
            |e: &mut Emitter| call(e, Routine::store(size, tag), address, Some((value, tag)));
        let masked = |e: &mut Emitter| self.mask_whole(e, value);
        let address = match self.share {
            Some(MaskShare { is_aligned: true, .. }) => return e.scoped(masked),
            _ => address,
        };
        match tag {
            Tag::Secret if size >= GRANULE => fork_on_alignment(e, address, GRANULE, masked, |e| {
                // The rest of its group still counts on the draw.
                self.share.inspect(|share| {
                    e.scoped(|e| {
                        let mask = e.borrow_vector();
                        share.into_vector(e, mask, GRANULE);
                    })
                });
                anywhere(e);
            }),
            _ if !self.is_optimized => anywhere(e),
            Tag::Public if !self.meets_masks => anywhere(e),
            _ => e.scoped(|e| {
                e.borrow_flags();
                let is_unusual = |e: &mut Emitter, unusual| {
                    jump_unless_aligned(e, address, size.min(GRANULE), unusual);
                    match tag {
                        Tag::In(_) if size == GRANULE => {}
                        Tag::In(tags) if size > GRANULE => {
                            emit!(e, codes::cmp_immediate(size / GRANULE), tags.data(), -1);
                            e.assembler.jump_if(ConditionCode::ne, unusual);
                        }
                        _ => jump_if_sharing_files(e, unusual),
                    }
                };
                e.fork(is_unusual, |e| self.rewrite_aligned(e, value), anywhere);
            }),
        }
    }

    /// The same for any of the 32 `zmm` registers, as two stores.
    pub fn rewrite_zmm(self, e: &mut Emitter, value: Register) {
        const HALF: usize = 32;
        debug_assert!(matches!(self.tag, Tag::Secret));
        let first = self.share.unwrap_or(MaskShare::alone(e));
        e.scoped(|e| {
            let (half, extract) =
                (e.borrow_vector(), Code::EVEX_Vextracti64x4_ymmm256_k1z_zmm_imm8);
            let halves = |e: &mut Emitter, share: Option<MaskShare>| {
                for number in 0..2 {
                    let share = share.map(|it| MaskShare { draws: it.draws && number == 0, ..it });
                    let address = self.address.plus(number * HALF);
                    emit!(e, extract, half.ymm(), value, number as i32);
                    Self { address, size: HALF, share, ..self }.rewrite(e, Value::Vector(half));
                }
            };
            let aligned =
                |e: &mut Emitter| halves(e, Some(MaskShare { is_aligned: true, ..first }));
            match first.is_aligned {
                true => aligned(e),
                false => {
                    fork_on_alignment(e, self.address, GRANULE, aligned, |e| halves(e, self.share))
                }
            }
        });
    }

    /// For the usual cases of [`Self::rewrite`]. Destroys the flags.
    fn rewrite_aligned(self, e: &mut Emitter, value: Value) {
        match self.tag {
            _ if self.size < GRANULE => {
                let value = self.in_gpr(e, value);
                widen::merge(e, self, value);
            }
            Tag::Public => {
                clear_mask(e, self.address, self.size);
                self.store_as_it_is(e, value);
            }
            Tag::In(tags) if self.size == GRANULE => {
                let value = self.in_gpr(e, value);
                widen::store_granule(e, self.address, value, tags);
            }
            _ => self.mask_whole(e, value),
        }
    }

    fn is_whole(self) -> bool {
        matches!(self.size, 8 | 16 | 32) && self.address.is_known_multiple_of(GRANULE)
    }

    fn tag_probe(self, tags: Address) -> Probe {
        let bits = (self.size < GRANULE).then(|| (1 << self.size) - 1);
        Probe { address: tags, size: self.size.div_ceil(GRANULE).next_power_of_two().min(4), bits }
    }

    /// May take a register until the scope ends.
    fn in_gpr(self, e: &mut Emitter, value: Value) -> Gpr {
        match value {
            Value::General(register) => register,
            Value::Vector(vector) => {
                let register = e.borrow_gpr();
                load::from_vector(e, register, vector, self.size);
                register
            }
        }
    }

    pub(super) fn store_as_it_is(self, e: &mut Emitter, value: Value) {
        let (place, size) = (self.address.data(), self.size);
        match value {
            Value::General(value) => emit!(e, codes::store(size), place, value.sized(size)),
            Value::Vector(value) if size < 16 => {
                emit!(e, codes::extract(size), place, value.xmm(), 0)
            }
            Value::Vector(value) => emit!(e, codes::vector_store(size), place, value.sized(size)),
        }
    }

    /// For a secret of whole granules at the address of one.
    pub(super) fn mask_whole(self, e: &mut Emitter, value: Value) {
        let Self { address, size, .. } = self;
        let share = self.share.unwrap_or(MaskShare::alone(e));
        // What is stored is a copy of a kept mask, since the runtime may zero it.
        if e.kept.sequence {
            kept::draw(e);
        }
        let has_scalar_scratch = !e.pool.flags_live && e.pool.dead_gpr().is_some();
        if let (Value::General(value), true) = (value, has_scalar_scratch) {
            let mask = e.borrow_gpr();
            match e.kept.sequence {
                true => emit!(e, Code::VEX_Vmovq_rm64_xmm, mask.full(), SEQUENCE.xmm()),
                false => share.into_gpr(e, mask),
            }
            return widen::store_under(e, address, value, mask);
        }
        let mask = e.borrow_vector();
        match (e.kept.sequence, size) {
            (true, ..=16) => emit!(e, codes::vector_load(16), mask.xmm(), SEQUENCE.xmm()),
            (true, _) => emit!(e, codes::vector_broadcast(size), mask.ymm(), SEQUENCE.xmm()),
            (false, _) => share.into_vector(e, mask, size),
        }
        let value = match value {
            Value::Vector(value) => value,
            Value::General(value) => {
                let copy = e.borrow_vector();
                emit!(e, Code::VEX_Vmovq_xmm_rm64, copy.xmm(), value.full());
                copy
            }
        };
        let store = if size < 16 { codes::vector_scalar_store } else { codes::vector_store }(size);
        let mask = mask.sized(size);
        emit!(e, store, address.mask(), mask);
        emit!(e, codes::vector_xor(size), mask, mask, value.sized(size));
        emit!(e, store, address.data(), mask);
    }
}

/// For whole granules that are about to get public values. It is one store, so no fault finds it half done.
pub fn clear_mask(e: &mut Emitter, address: Address, size: usize) {
    if size == GRANULE {
        return emit!(e, Code::Mov_rm64_imm32, address.mask(), 0);
    }
    e.scoped(|e| {
        let zeros = e.borrow_vector();
        zero(e, zeros);
        emit!(e, codes::vector_store(size), address.mask(), zeros.sized(size));
    });
}
