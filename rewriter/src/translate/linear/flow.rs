//! Calls, returns and indirect jumps within a run, which must all stay in linearized code.

use cfx_abi::linear::{CALL, Frame};
use cfx_abi::marker::{HAS_LINEAR_COPY, LINEAR_RETURN};
use iced_x86::{Code, ConditionCode, Instruction, Register};

use crate::assembler::Target;
use crate::code::registers::{Gpr, RegisterSet};
use crate::translate::Translator;
use crate::translate::address::Address;
use crate::treatment::Store;

/// A stack pointer that sinks further at once may be that of another stack.
const LARGEST_ALLOCATION: i32 = 16 << 10;

/// In each of these, `live` is what is live before the instruction.
impl Translator {
    pub fn burn_fuel(&mut self, live: RegisterSet) {
        self.between_instructions(live);
        self.scoped(|this| {
            this.borrow_flags();
            emit!(this, Code::Sub_rm32_imm8, state!(fuel).data(), 1);
            this.assembler.jump_if(ConditionCode::b, this.abandon());
        });
    }

    /// Comes before an instruction that moves the stack pointer by an unknown amount.
    pub fn note_stack(&mut self) {
        emit!(self, Code::Mov_rm64_r64, state!(end).data(), Register::RSP);
    }

    /// Comes after it, where `live` is live. Stores between the pointer and the floor go unlogged, so
    /// that stretch must be one stack.
    pub fn stay_on_stack(&mut self, live: RegisterSet) {
        self.between_instructions(live);
        self.scoped(|this| {
            this.borrow_flags();
            emit!(this, Code::Sub_rm64_r64, state!(end).data(), Register::RSP);
            emit!(this, Code::Cmp_rm64_imm32, state!(end).data(), LARGEST_ALLOCATION);
            this.assembler.jump_if(ConditionCode::g, this.abandon());
        });
    }

    /// Comes after a call, where `live` is live. `longjmp` can come back there when the run is over.
    pub fn leave_unless_running(&mut self, outside: Target, live: RegisterSet) {
        self.between_instructions(live);
        self.scoped(|this| {
            this.borrow_flags();
            emit!(this, Code::Cmp_rm32_imm8, state!(awaited).data(), 0);
            this.leave_if(ConditionCode::e, outside);
        });
    }

    /// Jumps to `target` if paths wait in this call of the function.
    pub fn jump_if_awaited(&mut self, target: Target, live: RegisterSet) {
        self.between_instructions(live);
        self.scoped(|this| {
            this.borrow_flags();
            emit!(this, Code::Cmp_rm32_imm32, state!(awaited).data(), CALL);
            this.leave_if(ConditionCode::b, target);
        });
    }

    /// Without a `target`, the branch is indirect.
    pub fn linear_jump(&mut self, branch: &Instruction, target: Option<Target>, live: RegisterSet) {
        if let Some(target) = target {
            return self.assembler.jump(target);
        }
        self.resolve_linear_copy(branch, live);
        emit!(self, Code::Jmp_rm64, thread!(staging.branch_target).data());
    }

    /// The return address's word must have been logged.
    pub fn linear_call(&mut self, branch: &Instruction, callee: Option<Target>, live: RegisterSet) {
        if callee.is_none() {
            self.resolve_linear_copy(branch, live);
        }
        self.between_instructions(live);
        self.scoped(|this| {
            this.borrow_flags();
            emit!(this, Code::Add_rm32_imm32, state!(awaited).data(), CALL);
        });
        self.clear_mask(Address::at(Gpr::RSP).minus(8), 8);
        match callee {
            Some(callee) => self.assembler.call(callee),
            None => emit!(self, Code::Call_rm64, thread!(staging.branch_target).data()),
        }
        self.assembler.bytes(&LINEAR_RETURN);
    }

    /// A tail call while paths wait. It comes back, with the stack as before a `ret`.
    pub fn call_in_place(
        &mut self,
        jump: &Instruction,
        callee: Option<Target>,
        [live, live_at_return]: [RegisterSet; 2],
    ) {
        let top = Address::at(Gpr::RSP);
        let with_frame = |this: &mut Self| {
            let [frame, address] = [(); 2].map(|()| this.borrow_gpr());
            emit!(this, Code::Mov_r64_rm64, frame.full(), state!(frame).data());
            (field!(frame, Frame, return_address).data(), address)
        };
        self.between_instructions(live);
        self.scoped(|this| {
            this.borrow_flags();
            this.log(top, top.plus(8));
            let (kept, address) = with_frame(this);
            this.load_gpr(address, top, 8);
            emit!(this, Code::Mov_rm64_r64, kept, address.full());
        });
        emit!(self, Code::Lea_r64_m, Register::RSP, top.plus(8).data());
        self.linear_call(jump, callee, live);
        self.between_instructions(live_at_return);
        self.scoped(|this| {
            let (kept, address) = with_frame(this);
            emit!(this, Code::Mov_r64_rm64, address.full(), kept);
            this.push_gpr(address, 8, Store::Public);
        });
    }

    /// Comes before a `ret` from a call in which no path waits.
    pub fn end_call(&mut self, live: RegisterSet) {
        self.between_instructions(live);
        self.scoped(|this| {
            this.borrow_flags();
            let address = this.borrow_gpr();
            this.load_gpr(address, Address::at(Gpr::RSP), 8);
            this.expect_marker(Address::at(address), LINEAR_RETURN);
            emit!(this, Code::Sub_rm32_imm32, state!(awaited).data(), CALL);
        });
    }

    pub fn bare_return(&mut self, live: RegisterSet) {
        self.between_instructions(live);
        self.scoped(|this| this.unmask_if_masked(Address::at(Gpr::RSP), 8));
        emit!(self, Code::Retnq);
    }

    fn resolve_linear_copy(&mut self, branch: &Instruction, live: RegisterSet) {
        self.before(branch, live);
        self.resolve_target(branch);
        self.scoped(|this| {
            this.borrow_flags();
            let (target, entry) = (thread!(staging.branch_target).data(), this.borrow_gpr());
            emit!(this, Code::Mov_r64_rm64, entry.full(), target);
            this.expect_marker(Address::at(entry).minus(8), HAS_LINEAR_COPY);
            emit!(this, Code::Movsxd_r64_rm32, entry.full(), Address::at(entry).minus(4).data());
            emit!(this, Code::Add_rm64_r64, target, entry.full());
        });
    }

    fn expect_marker(&mut self, code: Address, marker: [u8; 4]) {
        emit!(self, Code::Cmp_rm32_imm32, code.data(), u32::from_le_bytes(marker));
        self.assembler.jump_if(ConditionCode::ne, self.abandon());
    }
}
