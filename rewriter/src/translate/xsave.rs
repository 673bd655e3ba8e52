//! `fxsave`, `xsave` and their inverses, which lazy binding uses.
//!
//! The processor would store the vector registers unmasked, so they are moved one by one, and the real
//! instruction handles only the x87 state, in the staging page. Components beyond AVX are left alone:
//! a hardened program cannot use them.

use cfx_abi::xsave::{
    AVX, HEADER, HIGH_HALVES, LOW_HALVES, MXCSR, MXCSR_MASK, SSE, X87, X87_REGISTERS,
};
use iced_x86::{Code, ConditionCode, Instruction, Mnemonic, Register};

use super::Translator;
use super::address::Address;
use crate::assembler::Target;
use crate::code::registers::{Gpr, Vector};
use crate::treatment::Store;

/// Offsets and sizes of the x87 state, which MXCSR interrupts.
const X87_RANGES: [(usize, usize); 2] = [(0, MXCSR), (X87_REGISTERS, LOW_HALVES - X87_REGISTERS)];
/// The header's second word, whose top bit says that the area is compacted.
const COMPACTED_COMPONENTS: usize = HEADER + 8;

#[derive(Clone, Copy)]
struct Area {
    address: Address,
    /// An `fxsave` area: always the x87 and SSE state, and no header.
    is_legacy: bool,
    /// Whether x87 instruction and data pointers are 64 bits wide.
    is_wide: bool,
}

impl Translator {
    pub(super) fn save_state(&mut self, instruction: &Instruction, store: Store) {
        let is_compacted = matches!(instruction.mnemonic(), Mnemonic::Xsavec | Mnemonic::Xsavec64);
        self.with_area(instruction, |this, area| {
            let staged = thread!(staging.x87_state);
            this.if_requested(area, X87, |this| {
                this.on_staged_x87_state(if area.is_wide {
                    Code::Xsave64_mem
                } else {
                    Code::Xsave_mem
                });
                for (offset, size) in X87_RANGES {
                    this.copy_from_staging(
                        staged.plus(offset),
                        area.address.plus(offset),
                        size,
                        store,
                    );
                }
            });
            this.if_requested(area, if is_compacted { SSE } else { SSE | AVX }, |this| {
                emit!(this, Code::Stmxcsr_m32, staged.plus(MXCSR).data());
                this.copy_from_staging(
                    staged.plus(MXCSR),
                    area.address.plus(MXCSR),
                    4,
                    Store::Public,
                );
                this.copy_from_staging(
                    thread!(block.mxcsr_mask),
                    area.address.plus(MXCSR_MASK),
                    4,
                    Store::Public,
                );
            });
            this.each_half(area, SSE, LOW_HALVES, |this, register, slot| {
                this.store_vector(slot, register, 16, store)
            });
            this.each_half(area, AVX, HIGH_HALVES, |this, register, slot| {
                let half = this.borrow_vector();
                emit!(this, Code::VEX_Vextracti128_xmmm128_ymm_imm8, half.xmm(), register.ymm(), 1);
                this.store_vector(slot, half, 16, store);
            });
            if !area.is_legacy {
                this.scoped(|this| this.write_header(area.address, is_compacted));
            }
        });
    }

    /// Says that every requested component is in use, which the architecture always allows.
    fn write_header(&mut self, area: Address, is_compacted: bool) {
        let components = self.borrow_gpr();
        emit!(self, Code::Mov_r32_rm32, components.sized(4), Register::EAX);
        emit!(self, Code::And_rm32_imm8, components.sized(4), u32::from(X87 | SSE | AVX));
        if !is_compacted {
            let earlier = self.borrow_gpr();
            self.load_gpr(earlier, area.plus(HEADER), 8);
            emit!(self, Code::Or_r64_rm64, components.full(), earlier.full());
        }
        self.store_gpr(area.plus(HEADER), components, 8, Store::Public);
        if is_compacted {
            emit!(self, Code::Bts_rm64_imm8, components.full(), 63);
            self.store_gpr(area.plus(COMPACTED_COMPONENTS), components, 8, Store::Public);
        }
    }

    pub(super) fn restore_state(&mut self, instruction: &Instruction) {
        self.with_area(instruction, |this, area| {
            let staged = thread!(staging.x87_state);
            let stored = thread!(staging.operand);
            if area.is_legacy {
                emit!(this, Code::Mov_rm8_imm8, stored.data(), u32::from(X87 | SSE));
            } else {
                this.copy_to_staging(area.address.plus(HEADER), stored, 16);
            }
            this.if_requested(area, X87, |this| {
                for (offset, size) in X87_RANGES {
                    this.copy_to_staging(area.address.plus(offset), staged.plus(offset), size);
                }
                emit!(this, Code::Test_rm8_imm8, stored.data(), u32::from(X87));
                emit!(this, Code::Setne_rm8, staged.plus(HEADER).data());
                this.on_staged_x87_state(if area.is_wide {
                    Code::Xrstor64_mem
                } else {
                    Code::Xrstor_mem
                });
            });
            this.if_requested(area, SSE | AVX, |this| {
                let skip = this.assembler.label();
                if !area.is_legacy {
                    // In the compacted format MXCSR belongs to the SSE component alone.
                    let compacted = stored.plus(COMPACTED_COMPONENTS - HEADER + 7);
                    emit!(this, Code::Test_rm8_imm8, compacted.data(), 0x80);
                    this.unless_zero(|this| {
                        emit!(this, Code::Test_AL_imm8, Register::AL, u32::from(SSE));
                        this.assembler.jump_if(ConditionCode::e, Target::Label(skip));
                    });
                }
                this.copy_to_staging(area.address.plus(MXCSR), staged.plus(MXCSR), 4);
                emit!(this, Code::Ldmxcsr_m32, staged.plus(MXCSR).data());
                this.assembler.bind(skip);
            });
            // A component that was not stored is restored as zeros.
            let load_half = |this: &mut Self, component: u8, slot: Address| {
                let half = this.borrow_vector();
                this.zero(half);
                emit!(this, Code::Test_rm8_imm8, stored.data(), u32::from(component));
                this.unless_zero(|this| this.load_vector(half, slot, 16));
                half.xmm()
            };
            this.each_half(area, SSE, LOW_HALVES, |this, register, slot| {
                let half = load_half(this, SSE, slot);
                emit!(this, Code::Movdqa_xmm_xmmm128, register.xmm(), half);
            });
            this.each_half(area, AVX, HIGH_HALVES, |this, register, slot| {
                let half = load_half(this, AVX, slot);
                emit!(
                    this,
                    Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8,
                    register.ymm(),
                    register.ymm(),
                    half,
                    1
                );
            });
        });
    }

    /// Emits `body` with the flags free. They wait in the staging page, since no register can hold
    /// anything while all the vector registers are moved.
    fn with_area(&mut self, instruction: &Instruction, body: impl FnOnce(&mut Self, Area)) {
        use Mnemonic as M;
        if instruction.segment_prefix() == Register::FS {
            return self.refuse();
        }
        let mnemonic = instruction.mnemonic();
        let area = Area {
            address: self.address_of(instruction).known_aligned(),
            is_legacy: matches!(mnemonic, M::Fxsave | M::Fxsave64 | M::Fxrstor | M::Fxrstor64),
            is_wide: matches!(
                mnemonic,
                M::Fxsave64 | M::Fxrstor64 | M::Xsave64 | M::Xsavec64 | M::Xsaveopt64 | M::Xrstor64
            ),
        };
        self.pool.share_vectors_except(Vector(0));
        let keeps_flags = std::mem::take(&mut self.pool.flags_live);
        let waiting = thread!(staging.flags).data();
        if keeps_flags {
            self.scoped(|this| {
                let holder = this.borrow_gpr();
                emit!(this, Code::Mov_r32_imm32, holder.sized(4), 0);
                this.flags_into(holder);
                emit!(this, Code::Mov_rm64_r64, waiting, holder.full());
            });
        }
        body(self, area);
        if keeps_flags {
            let holder = self.borrow_gpr();
            emit!(self, Code::Mov_r64_rm64, holder.full(), waiting);
            self.flags_from(holder);
        }
    }

    fn if_requested(&mut self, area: Area, components: u8, body: impl FnOnce(&mut Self)) {
        if !area.is_legacy {
            emit!(self, Code::Test_AL_imm8, Register::AL, u32::from(components));
            self.unless_zero(body);
        } else if components != AVX {
            self.scoped(body);
        }
    }

    fn unless_zero(&mut self, body: impl FnOnce(&mut Self)) {
        let skip = self.assembler.label();
        self.assembler.jump_if(ConditionCode::e, Target::Label(skip));
        self.scoped(body);
        self.assembler.bind(skip);
    }

    fn each_half(
        &mut self,
        area: Area,
        component: u8,
        offset: usize,
        body: impl Fn(&mut Self, Vector, Address),
    ) {
        self.if_requested(area, component, |this| {
            for register in (0..16).map(Vector) {
                this.scoped(|this| {
                    this.pool.share_vectors_except(register);
                    body(this, register, area.address.plus(offset + 16 * usize::from(register.0)));
                });
            }
        });
    }

    /// Runs `xsave` or `xrstor` for the x87 component alone.
    fn on_staged_x87_state(&mut self, code: Code) {
        self.scoped(|this| {
            this.pool.take(Gpr::RAX);
            this.pool.take(Gpr::RDX);
            let (low, high) = (this.borrow_gpr(), this.borrow_gpr());
            emit!(this, Code::Mov_r32_imm32, low.sized(4), u32::from(X87));
            emit!(this, Code::Mov_r32_imm32, high.sized(4), 0);
            this.swapped(low, Gpr::RAX, |this, _| {
                this.swapped(high, Gpr::RDX, |this, _| {
                    emit!(this, code, thread!(staging.x87_state).data())
                });
            });
        });
    }
}
