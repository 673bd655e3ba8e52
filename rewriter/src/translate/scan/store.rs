//! Scanned stores: every granule of the table is stored again under a fresh mask, the element with its
//! new value.
//!
//! The mask of a window is written first, and is writable just where masks are allowed and the data is
//! writable. So a fault leaves every value whole.

use iced_x86::{Code, ConditionCode};

use super::{Scanning, Table};
use crate::assembler::Target;
use crate::code::registers::{Gpr, Vector};
use crate::translate::{Address, Translator, codes};
use crate::treatment::{Store, WINDOW};

/// The most that one shuffle can place.
const PIECE: usize = 16;

/// The registers of a pass over the table.
#[derive(Clone, Copy)]
struct Pass {
    /// Of a window: from 4 to 32 bytes.
    width: usize,
    window: Gpr,
    scratch: Gpr,
    /// The new bytes, over and over.
    value: Vector,
    /// The number of each byte.
    positions: Vector,
    /// In each byte, what takes just the positions beyond the value to 128 or more.
    bias: Vector,
    mask: Vector,
    selector: Vector,
    old: Vector,
    merged: Vector,
}

impl Translator {
    /// As [`Self::store_gpr`].
    pub(in crate::translate) fn scan_store_gpr(
        &mut self,
        scanning: Scanning,
        address: Address,
        value: Gpr,
        size: usize,
    ) {
        let piece = |this: &mut Self, into: Vector, _| {
            emit!(this, Code::VEX_Vmovq_xmm_rm64, into.xmm(), value.full());
        };
        let scan = |this: &mut Self, table, outside| {
            this.rewrite(table, (address, size), outside, piece);
        };
        self.scan_or(scanning, address, scan, |this| {
            this.store_gpr(address, value, size, Store::Secret);
        });
    }

    /// As [`Self::store_vector`], for 16 or 32 bytes.
    pub(in crate::translate) fn scan_store_vector(
        &mut self,
        scanning: Scanning,
        address: Address,
        value: Vector,
        size: usize,
    ) {
        let piece = |this: &mut Self, into: Vector, offset: usize| {
            let (extract, half) = (Code::VEX_Vextracti128_xmmm128_ymm_imm8, offset / PIECE);
            emit!(this, extract, into.xmm(), value.ymm(), half as i32);
        };
        let scan = |this: &mut Self, table, outside| {
            this.rewrite(table, (address, size), outside, piece);
        };
        self.scan_or(scanning, address, scan, |this| {
            this.store_vector(address, value, size, Store::Secret);
        });
    }

    /// `piece` puts the bytes from an offset of the value into a register.
    fn rewrite(
        &mut self,
        table: Table,
        (address, size): (Address, usize),
        outside: Target,
        piece: impl Fn(&mut Self, Vector, usize),
    ) {
        let (depth, unit) = (self.undo.len(), self.granule.max(4));
        let length = table.scan.last as usize + size;
        if self.is_linear() {
            self.log(table.start, table.start.plus(length));
        }
        let [window, last, scratch] = [(); 3].map(|()| self.borrow_gpr());
        let [value, positions, bias, mask, selector, old, merged] =
            [(); 7].map(|()| self.borrow_vector());
        let width = (1 << length.ilog2()).clamp(unit, WINDOW as usize);
        let pass =
            Pass { width, window, scratch, value, positions, bias, mask, selector, old, merged };

        let piece_size = size.min(PIECE);
        self.count_bytes(positions, 0, scratch);
        self.count_bytes(bias, PIECE as u8, scratch);
        let join = Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8;
        emit!(self, join, positions.ymm(), positions.ymm(), bias.xmm(), 1);
        emit!(self, Code::Mov_r32_imm32, scratch.sized(4), 128 - piece_size as i32);
        emit!(self, Code::VEX_Vmovd_xmm_rm32, bias.xmm(), scratch.sized(4));
        self.repeat(bias, 1);

        let round_down = |this: &mut Self, into: Gpr, address: Address| {
            emit!(this, Code::Lea_r64_m, into.full(), address.data());
            emit!(this, Code::And_rm64_imm8, into.full(), -(unit as i32));
        };
        round_down(self, last, table.start.plus(length + unit - 1).minus(width));
        self.unless_faulting(scratch, (depth, outside), |this| {
            for offset in (0..size).step_by(PIECE) {
                piece(this, value, offset);
                this.repeat(value, piece_size);
                round_down(this, window, table.start);
                this.rewrite_windows(pass, last, address.plus(offset));
            }
        });
        self.wipe([value, positions, bias, mask, selector, old, merged]);
    }

    /// From the pass's window to the one at `last`, which may overlap the one before.
    fn rewrite_windows(&mut self, pass: Pass, last: Gpr, target: Address) {
        let (window, at_last) = (pass.window.full(), self.assembler.label());
        emit!(self, Code::Cmp_r64_rm64, window, last.full());
        self.assembler.jump_if(ConditionCode::ae, Target::Label(at_last));
        self.mask_for(pass);
        let next = self.assembler.here();
        self.rewrite_window(pass, target);
        emit!(self, Code::Add_rm64_imm8, window, pass.width as i32);
        emit!(self, Code::Cmp_r64_rm64, window, last.full());
        self.assembler.jump_if(ConditionCode::b, Target::Label(next));
        self.assembler.bind(at_last);
        self.mask_for(pass);
        self.rewrite_window(Pass { window: last, ..pass }, target);
    }

    fn mask_for(&mut self, Pass { mask, width, scratch, .. }: Pass) {
        self.scoped(|this| {
            this.pool.give_back(scratch);
            this.fresh_vector_mask(mask, width.max(16));
        });
        if width < 8 {
            // Narrow masks take the high bits.
            emit!(self, Code::VEX_Vpsrlq_xmm_xmm_imm8, mask.xmm(), mask.xmm(), 32);
        }
    }

    fn rewrite_window(&mut self, pass: Pass, target: Address) {
        let Pass { width, scratch, .. } = pass;
        let (window, narrow) = (Address::at(pass.window), pass.selector.xmm());
        let [value, positions, bias, selector, merged] =
            [pass.value, pass.positions, pass.bias, pass.selector, pass.merged].map(Vector::ymm);
        emit!(self, Code::Lea_r64_m, scratch.full(), target.data());
        emit!(self, Code::Sub_r64_rm64, scratch.full(), pass.window.full());
        // With saturation throughout, a distant target selects no byte.
        emit!(self, Code::VEX_Vmovd_xmm_rm32, narrow, scratch.sized(4));
        emit!(self, Code::VEX_Vpackssdw_xmm_xmm_xmmm128, narrow, narrow, narrow);
        emit!(self, Code::VEX_Vpacksswb_xmm_xmm_xmmm128, narrow, narrow, narrow);
        self.repeat(pass.selector, 1);
        emit!(self, Code::VEX_Vpsubsb_ymm_ymm_ymmm256, selector, positions, selector);
        emit!(self, Code::VEX_Vpaddusb_ymm_ymm_ymmm256, selector, selector, bias);
        emit!(self, Code::VEX_Vpshufb_ymm_ymm_ymmm256, merged, value, selector);

        let [merged, selector, old, mask] =
            [pass.merged, pass.selector, pass.old, pass.mask].map(|it| it.sized(width));
        let blend = match width {
            32 => Code::VEX_Vpblendvb_ymm_ymm_ymmm256_ymm,
            _ => Code::VEX_Vpblendvb_xmm_xmm_xmmm128_xmm,
        };
        let xor = codes::vector_xor(width);
        emit!(self, codes::vector_load(width), old, window.data());
        emit!(self, xor, old, old, window.mask());
        emit!(self, blend, merged, merged, old, selector);
        emit!(self, xor, merged, merged, mask);
        let store = if width < 16 { codes::vector_scalar_store } else { codes::vector_store };
        emit!(self, store(width), window.mask(), mask);
        emit!(self, store(width), window.data(), merged);
    }

    /// Fills a register with its low `size` bytes.
    fn repeat(&mut self, register: Vector, size: usize) {
        let (whole, low) = (register.ymm(), register.xmm());
        match size {
            1 => emit!(self, Code::VEX_Vpbroadcastb_ymm_xmmm8, whole, low),
            2 => emit!(self, Code::VEX_Vpbroadcastw_ymm_xmmm16, whole, low),
            4 => emit!(self, Code::VEX_Vpbroadcastd_ymm_xmmm32, whole, low),
            8 => emit!(self, Code::VEX_Vpbroadcastq_ymm_xmmm64, whole, low),
            _ => emit!(self, Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8, whole, whole, low, 1),
        }
    }
}
