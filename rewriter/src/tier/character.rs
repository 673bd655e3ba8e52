//! What kind of code a module or a function is, which says how far secrets are likely to reach in it.

use cfx_formats::profile::Site;
use cfx_x86::avx512::is_evex;
use cfx_x86::classes::{is_floating_point, is_plain_move};
use cfx_x86::registers::RegisterSet;
use iced_x86::{CpuidFeature, Instruction, Mnemonic};

use crate::facts::Facts;
use crate::program::{Index, Indices};

/// Of a module.
#[derive(Clone, Copy)]
pub struct Character {
    /// In other code the secrets are mostly text and lengths, and a tag too many on a length soon reaches every
    /// pointer.
    pub is_cryptographic: bool,
    /// If not, some register nearly always has a tag where arithmetic runs.
    pub has_few_secrets: bool,
    /// Then most callers have just stored some tags. A load of all sixteen would wait until those stores have
    /// retired, which takes longer than a short function does.
    pub has_many_secrets: bool,
}

impl Character {
    pub fn of(facts: &Facts<'_, '_>) -> Self {
        let sum = |count: fn(&Site) -> u64| -> f64 {
            facts.profile.sites.values().map(|site| count(site) as f64).sum()
        };
        // It is no number without a profile, and so neither few nor many.
        let share = sum(|it| it.secret_loads.max(it.secret_stores)) / sum(|it| it.executions);
        let code = facts.program.instructions.swept;
        let telling = code.iter().filter(|it| is_of_cryptography(facts.program.instruction(*it)));
        // Debian's libraries of cryptography have 6 to 60 in a thousand, and its servers and interpreters under 4.
        let is_cryptographic = 200 * telling.count() >= code.len() || share > 0.1;
        Self {
            is_cryptographic,
            has_few_secrets: share < 0.005,
            has_many_secrets: is_cryptographic && share > 0.025,
        }
    }
}

fn is_of_cryptography(instruction: &Instruction) -> bool {
    use CpuidFeature::{AES, PCLMULQDQ, SHA, VAES, VPCLMULQDQ};
    use Mnemonic as M;
    let is_extension = |it: &CpuidFeature| matches!(it, AES | VAES | PCLMULQDQ | VPCLMULQDQ | SHA);
    instruction.cpuid_features().iter().any(is_extension)
        || matches!(
            instruction.mnemonic(),
            M::Adc | M::Adcx | M::Adox | M::Mul | M::Mulx | M::Rol | M::Ror | M::Rorx
        )
}

/// Whether it is mostly what ciphers and big numbers are made of. Such code is slowest in the baseline, and
/// is likely to meet secrets on a path that the analysis did not take.
pub fn is_arithmetic(facts: &Facts<'_, '_>, code: Indices) -> bool {
    let computing = code.iter().filter(|index| computes(facts, *index)).count();
    let is_function = facts.program.functions.starts_at(facts.program.address(code.start));
    is_function && computing >= 4 && 4 * computing >= code.len()
}

/// The same for a stretch of code within a function, such as an encoder's loop.
pub fn is_computation(facts: &Facts<'_, '_>, code: Indices) -> bool {
    let computing = code.iter().filter(|index| computes(facts, *index)).count();
    computing >= 8 && 3 * computing >= code.len()
}

fn computes(facts: &Facts<'_, '_>, index: Index) -> bool {
    use Mnemonic as M;
    let (instruction, effects) = (facts.program.instruction(index), facts.effects(index));
    let is_vector = effects.changes.overlaps(RegisterSet::VECTORS)
        && effects.reads.overlaps(RegisterSet::VECTORS);
    match instruction.mnemonic() {
        _ if is_evex(instruction) => facts.has_avx512,
        M::Adc
        | M::Sbb
        | M::Adcx
        | M::Adox
        | M::Mul
        | M::Mulx
        | M::Imul
        | M::Rol
        | M::Ror
        | M::Rorx
        | M::Shl
        | M::Shr
        | M::Sar
        | M::Shld
        | M::Shrd
        | M::And
        | M::Andn
        | M::Or
        | M::Not
        | M::Neg
        | M::Bswap => true,
        M::Xor | M::Add | M::Sub => {
            !effects.stores
                && instruction.try_immediate(1).is_err()
                && instruction.op0_register() != instruction.op1_register()
        }
        _ => is_vector && !is_plain_move(instruction) && !is_floating_point(instruction),
    }
}
