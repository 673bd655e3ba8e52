//! The instructions whose rules must taint no byte too many. Translated code moves values with them, so
//! any excess would make `verify` see secrets that the original program does not have.

use iced_x86::{Instruction, OpKind};

use crate::native::State;
use crate::trial::{count_register, names_its_pointer};

/// Each with or without the VEX form's `v`.
const MOVES: &str = "mov movzx movsx movsxd movnti xchg bswap movbe push pop lodsb lodsw lodsd lodsq
    stosb stosw stosd stosq movsb movsw movsq xor and or not andn pxor pand pandn por xorps xorpd andps
    andpd andnps andnpd orps orpd movd movq movss movsd movlps movhps movlpd movhpd movlhps movhlps
    movddup movsldup movshdup movdqa movdqu movaps movapd movups movupd lddqu movntdq movntdqa movntps
    movntpd pinsrb pinsrw pinsrd pinsrq pextrb pextrw pextrd pextrq insertps extractps inserti128
    extracti128 insertf128 extractf128 perm2i128 perm2f128 permq permpd pbroadcastb pbroadcastw
    pbroadcastd pbroadcastq broadcastss broadcastsd broadcasti128 broadcastf128 punpcklbw punpcklwd
    punpckldq punpcklqdq punpckhbw punpckhwd punpckhdq punpckhqdq unpcklps unpckhps unpcklpd unpckhpd
    pshufd pshuflw pshufhw shufps shufpd palignr psrldq pslldq pblendw pblendd blendps blendpd pmovzxbw
    pmovzxbd pmovzxbq pmovzxwd pmovzxwq pmovzxdq zeroupper zeroall";

/// By whole bytes.
const SHIFTS: &str = "rol ror rorx shl sal shr shlx shrx shld shrd";

/// Of a register with itself.
const ZEROING: &str = "sub psubb psubw psubd psubq pcmpeqb pcmpeqw pcmpeqd pcmpeqq";

pub fn is_exact(instruction: &Instruction, state: &State) -> bool {
    let name = format!("{:?}", instruction.mnemonic()).to_lowercase();
    let is_in = |list: &str| list.split_whitespace().any(|it| it == name.trim_start_matches('v'));
    let last = instruction.op_count().saturating_sub(1);
    // A pointer has zero bytes, which hide a flip from `and`.
    if names_its_pointer(instruction)
        || (0..=last).any(|operand| instruction.op_register(operand).is_mm())
    {
        return false;
    }
    if is_in(SHIFTS) {
        let count = match count_register(instruction) {
            Some(register) => state.registers.general[register.full_register().number()],
            None => instruction.immediate(last),
        };
        let is_undefined = name.ends_with('d') && instruction.memory_size().size() == 2;
        return count.is_multiple_of(8) && !is_undefined;
    }
    if is_in(ZEROING) {
        return instruction.op_kind(last) == OpKind::Register
            && instruction.op_register(last) == instruction.op_register(last - 1);
    }
    let is_undefined = name == "bswap" && instruction.op0_register().is_gpr16();
    is_in(MOVES) && !is_undefined
}
