//! The general form of an access to a memory operand: its value is loaded into a borrowed register, the
//! instruction runs on that register, and the register is stored back.

use cfx_abi::thread::STAGED_OPERAND;
use cfx_x86::classes::is_plain_move;
use cfx_x86::codes;
use cfx_x86::forms::{RegisterForm, high_byte_operand, put_register, register_form};
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::{Code, EncodingKind, Instruction, Mnemonic, Register};

use crate::memory::{Store, Value, load, masks};
use crate::scratch::Loan;
use crate::tags::Tag;
use crate::{Address, Emitter, Site};

/// A way to reach the bytes of an operand.
pub trait Memory {
    /// As [`load::gpr`].
    fn load_gpr(&self, e: &mut Emitter, destination: Gpr, address: Address, size: usize);
    /// As [`load::vector`].
    fn load_vector(&self, e: &mut Emitter, destination: Vector, address: Address, size: usize);
    fn store(&self, e: &mut Emitter, value: Value, address: Address, size: usize);

    /// A register of the address that nothing needs once the operand is loaded.
    fn spent(&self) -> Option<Gpr> {
        None
    }
}

/// Straight at its address.
pub struct Direct {
    /// For the whole operand.
    pub store: Store,
    /// Whether a test has shown that a plain store will not do.
    pub must_rewrite: bool,
}

impl Direct {
    pub fn of(site: &Site<'_>, address: Address, size: usize, tag: Tag) -> Self {
        let share = site.share.filter(|_| matches!(tag, Tag::Secret));
        let store = Store {
            address,
            size,
            tag,
            share,
            is_optimized: site.is_optimized,
            meets_masks: site.meets_masks,
        };
        Self { store, must_rewrite: false }
    }
}

impl Memory for Direct {
    fn load_gpr(&self, e: &mut Emitter, destination: Gpr, address: Address, size: usize) {
        load::gpr(e, destination, address, size);
    }

    fn load_vector(&self, e: &mut Emitter, destination: Vector, address: Address, size: usize) {
        load::vector(e, destination, address, size);
    }

    fn store(&self, e: &mut Emitter, value: Value, address: Address, size: usize) {
        let share = self.store.share.filter(|_| size == self.store.size);
        let store = Store { address, size, share, ..self.store };
        if self.must_rewrite { store.rewrite(e, value) } else { store.write(e, value) }
    }
}

/// One access by an instruction. `address` stands in for the instruction's own operand.
#[derive(Clone, Copy)]
pub struct Access<'a> {
    pub site: &'a Site<'a>,
    pub address: Address,
    pub size: usize,
    pub memory: &'a dyn Memory,
}

impl Access<'_> {
    /// The translation that is right whatever the masks are.
    pub fn emit(self, e: &mut Emitter) {
        let Self { site, address, size, memory } = self;
        let instruction = site.instruction;
        let is_move = is_plain_move(instruction) && high_byte_operand(instruction).is_none();
        let (first, second) = (instruction.op0_register(), instruction.op1_register());
        // RSP must never hold a masked value.
        let loaded =
            Gpr::containing(first).filter(|it| is_move && first.size() >= 4 && *it != Gpr::RSP);
        let stored = Gpr::containing(second)
            .map(Value::General)
            .or(Vector::containing(second).map(Value::Vector));
        if let Some(destination) = loaded {
            memory.load_gpr(e, destination, address, size);
        } else if let Some(destination) =
            Vector::containing(first).filter(|it| is_move && self.may_clear_high_half(e, *it))
        {
            memory.load_vector(e, destination, address, size);
        } else if let Some(value) = stored.filter(|_| is_move && site.effects.stores) {
            memory.store(e, value, address, size);
        } else {
            match register_form(instruction) {
                RegisterForm::General(form, width) => self.through_gpr(e, form, width),
                RegisterForm::Vector(form, width) => self.through_vector(e, form, width),
                RegisterForm::Lanes(shuffle) => self.repeat_lanes(e, shuffle),
                RegisterForm::ByteSwap => self.byte_swap(e),
                RegisterForm::BothHalves => self.broadcast_half(e),
                RegisterForm::Pair => self.exchange_pair(e),
                RegisterForm::None => self.through_staging(e),
            }
        }
    }

    fn may_clear_high_half(self, e: &Emitter, register: Vector) -> bool {
        self.site.instruction.encoding() != EncodingKind::Legacy
            || !e.pool.live.overlaps(RegisterSet::high_half(register))
    }

    /// The parts of registers that a loading instruction overwrites without reading them.
    fn overwritten(self) -> RegisterSet {
        let effects = self.site.effects;
        if effects.stores { RegisterSet::NONE } else { effects.replaces - effects.reads }
    }

    fn through_gpr(self, e: &mut Emitter, mut form: Instruction, width: usize) {
        let Self { site, address, size, memory } = self;
        let high_byte = high_byte_operand(site.instruction);
        let result = (self.overwritten() - RegisterSet::gpr(Gpr::RSP)).gprs().next();
        let value = result
            .or(memory.spent())
            .filter(|_| high_byte.is_none())
            .unwrap_or_else(|| e.borrow_gpr());
        if site.effects.loads {
            memory.load_gpr(e, value, address, size);
        }
        put_register(&mut form, site.instruction, value.sized(width));
        if let Some(operand) = high_byte {
            let high = form.op_register(operand);
            if high == Register::AH && form.mnemonic() == Mnemonic::Cmpxchg {
                return e.refuse();
            }
            let low = Register::AL + (high as u32 - Register::AH as u32);
            form.set_op_register(operand, low);
            emit!(e, Code::Xchg_rm8_r8, low, high);
            site.execute(e, form);
            emit!(e, Code::Xchg_rm8_r8, low, high);
        } else {
            site.execute(e, form);
        }
        if site.effects.stores {
            memory.store(e, Value::General(value), address, size);
        }
    }

    fn through_vector(self, e: &mut Emitter, mut form: Instruction, width: usize) {
        let Self { site, address, size, memory } = self;
        let result = (self.overwritten() & RegisterSet::LOW_HALVES).vectors().next();
        let result = result.filter(|it| {
            self.may_clear_high_half(e, *it)
                && !site.effects.reads.overlaps(RegisterSet::vector(*it))
        });
        let value = result.unwrap_or_else(|| e.borrow_vector());
        if site.effects.loads {
            memory.load_vector(e, value, address, size);
        }
        put_register(&mut form, site.instruction, value.sized(width));
        site.execute(e, form);
        if site.effects.stores {
            memory.store(e, Value::Vector(value), address, size);
        }
    }

    fn byte_swap(self, e: &mut Emitter) {
        let Self { site: Site { instruction, effects, .. }, address, size, memory } = self;
        let value = e.borrow_gpr();
        if effects.loads {
            memory.load_gpr(e, value, address, size);
        } else {
            emit!(e, codes::mov(size), value.sized(size), instruction.op1_register());
        }
        if size == 8 {
            emit!(e, Code::Bswap_r64, value.full());
        } else {
            emit!(e, Code::Bswap_r32, value.sized(4));
        }
        if size == 2 {
            emit!(e, Code::VEX_Rorx_r32_rm32_imm8, value.sized(4), value.sized(4), 16);
        }
        if effects.loads {
            emit!(e, codes::mov(size), instruction.op0_register(), value.sized(size));
        } else {
            memory.store(e, Value::General(value), address, size);
        }
    }

    fn repeat_lanes(self, e: &mut Emitter, mut shuffle: Instruction) {
        let value = e.borrow_vector();
        self.memory.load_vector(e, value, self.address, self.size);
        let source = value.sized(shuffle.op0_register().size());
        shuffle.set_op1_register(source);
        shuffle.set_op2_register(source);
        self.site.execute(e, shuffle);
    }

    fn broadcast_half(self, e: &mut Emitter) {
        let destination = Vector(self.site.instruction.op0_register().number() as u8);
        let (xmm, ymm) = (destination.xmm(), destination.ymm());
        self.memory.load_vector(e, destination, self.address, 16);
        emit!(e, Code::VEX_Vinserti128_ymm_ymm_xmmm128_imm8, ymm, ymm, xmm, 1);
    }

    /// `cmpxchg8b` and `cmpxchg16b`, which change no flag but the zero flag.
    fn exchange_pair(self, e: &mut Emitter) {
        /// Where `lahf` leaves it.
        const ZERO_FLAG: i32 = 14;
        let (half, memory) = (self.size / 2, self.memory);
        e.pool.flags_live = true;
        e.borrow_flags();
        let Some(&Loan::Flags(flags)) = e.loans.last() else { return e.refuse() };
        let [low, high, is_equal] = [(); 3].map(|()| e.borrow_gpr());
        let halves = [(low, 0, Gpr::RAX, Gpr::RBX), (high, half, Gpr::RDX, Gpr::RCX)];
        emit!(e, Code::Bts_rm32_imm8, flags.sized(4), ZERO_FLAG);
        for (found, offset, expected, _) in halves {
            memory.load_gpr(e, found, self.address.plus(offset), half);
            emit!(e, Code::Mov_r32_rm32, is_equal.sized(4), flags.sized(4));
            emit!(e, Code::Btr_rm32_imm8, is_equal.sized(4), ZERO_FLAG);
            emit!(e, codes::cmp(half), found.sized(half), expected.sized(half));
            emit!(e, Code::Cmovne_r32_rm32, flags.sized(4), is_equal.sized(4));
        }
        emit!(e, Code::Bt_rm32_imm8, flags.sized(4), ZERO_FLAG);
        for (found, _, expected, new) in halves {
            emit!(e, Code::Cmovae_r64_rm64, expected.full(), found.full());
            emit!(e, Code::Cmovb_r64_rm64, found.full(), new.full());
        }
        e.pool.give_back(is_equal);
        for (found, offset, ..) in halves {
            memory.store(e, Value::General(found), self.address.plus(offset), half);
        }
    }

    /// For x87, MMX and control-word operands, which no general or vector register can stand in for. Each
    /// block of the staging page that gets eight bytes or fewer has a nonce in its other half.
    fn through_staging(self, e: &mut Emitter) {
        /// The area of `fnsave`.
        const LARGEST_OPERAND: usize = 108;
        let Self { site, address, size, memory } = self;
        if size == 0 || size > LARGEST_OPERAND {
            return e.refuse();
        }
        let (area, staged) =
            (thread!(staging.operand), thread!(staging.operand).plus(STAGED_OPERAND));
        for block in (0..STAGED_OPERAND + size).step_by(16) {
            e.scoped(|e| {
                let (bytes, piece) = (e.borrow_vector(), e.borrow_gpr());
                masks::fresh_vector(e, bytes, 16);
                let is_here =
                    |(offset, _): &(usize, usize)| (STAGED_OPERAND + offset) / 16 == block / 16;
                for (offset, size) in
                    codes::pieces(size).filter(is_here).filter(|_| site.effects.loads)
                {
                    memory.load_gpr(e, piece, address.plus(offset), size);
                    let lane = ((STAGED_OPERAND + offset) % 16 / size) as i32;
                    emit!(
                        e,
                        codes::insert(size),
                        bytes.xmm(),
                        bytes.xmm(),
                        piece.widened(size),
                        lane
                    );
                }
                emit!(e, codes::vector_store(16), area.plus(block).data(), bytes.xmm());
            });
        }
        site.execute(e, staged.put_into(site.instruction));
        if site.effects.stores {
            copy_from_staging(e, memory, staged, address, size);
        }
    }
}

pub(super) fn copy_from_staging(
    e: &mut Emitter,
    memory: &dyn Memory,
    staged: Address,
    destination: Address,
    size: usize,
) {
    e.scoped(|e| {
        let value = e.borrow_gpr();
        for (offset, piece) in codes::pieces(size) {
            emit!(
                e,
                codes::mov_zero_extended(piece),
                value.widened(piece),
                staged.plus(offset).data()
            );
            memory.store(e, Value::General(value), destination.plus(offset), piece);
        }
    });
}

/// Whether the translation writes the instruction's operand with one store.
pub fn stores_in_one_piece(instruction: &Instruction) -> bool {
    instruction.is_stack_instruction()
        || is_plain_move(instruction)
        || !matches!(register_form(instruction), RegisterForm::None | RegisterForm::Pair)
}
