//! What an original instruction can do with a secret, as against the code that its translation adds.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, OpAccess, Register};

pub struct Abilities {
    pub loads: bool,
    pub stores: bool,
    pub branches: bool,
    /// Those that can make an address secret, as in `SecretAccess::secret_registers`.
    pub address_registers: u16,
}

impl Abilities {
    pub fn of(instruction: &Instruction) -> Self {
        use FlowControl::{ConditionalBranch, IndirectBranch, IndirectCall};
        use OpAccess::{CondRead, CondWrite, Read, Write};
        let mut factory = InstructionInfoFactory::new();
        let operands = factory.info(instruction).used_memory();
        let flow = instruction.flow_control();
        let registers = operands.iter().flat_map(|it| [it.base(), it.index()]);
        let registers = registers.filter(|it| it.is_gpr() && it.full_register() != Register::RSP);
        Self {
            loads: flow != FlowControl::Return
                && operands.iter().any(|it| !matches!(it.access(), Write | CondWrite)),
            // A return address is never secret.
            stores: flow == FlowControl::Next
                && operands.iter().any(|it| !matches!(it.access(), Read | CondRead)),
            branches: matches!(flow, ConditionalBranch | IndirectBranch | IndirectCall),
            address_registers: registers.fold(0, |set, it| set | 1 << it.full_register().number()),
        }
    }
}
