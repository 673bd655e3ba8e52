//! Compiles [`crate::merge::Merge::General`].

use iced_x86::Code;
use iced_x86::Register::{RAX, RCX, RDX};

use super::loan::{cell, origin_bits};
use super::{Compiler, Host};
use crate::registers::Cell;

const LOW_BITS: u64 = 0x7f7f_7f7f_7f7f_7f7f;

/// Multiplying by it gathers the top bits of all bytes in the highest byte.
const GATHERER: u64 = 0x0002_0408_1020_4081;

impl<H: Host> Compiler<'_, H> {
    pub(super) fn merge(&mut self, [output, other]: [Cell; 2], flags: u64) {
        let (give_up, [secret, done]) = (self.give_up(), self.labels());
        self.jump_if_origin(origin_bits(output.bit() | other.bit()), give_up);
        self.code.mov(RDX, cell(other));
        self.jump_if_secret(flags, secret);
        self.code.bind(done);
        if output != Cell::RSP {
            self.code.or(cell(output), RDX);
        }

        self.code.begin_rare_path(secret);
        self.code.mov(RDX, self.value(output));
        self.code.xor(RDX, self.value(other));
        // The top bit of each byte comes to say whether the byte is not zero.
        self.code.constant(RCX, LOW_BITS);
        self.code.mov(RAX, RDX);
        self.code.and(RAX, RCX);
        self.code.add(RAX, RCX);
        self.code.or(RDX, RAX);
        self.code.one(Code::Not_rm64, RCX);
        self.code.and(RDX, RCX);
        self.code.constant(RCX, GATHERER);
        self.code.two(Code::Imul_r64_rm64, RDX, RCX);
        self.code.shift_left(RDX, -56);
        self.code.or(RDX, cell(other));
        self.rejoin(done);
    }
}
