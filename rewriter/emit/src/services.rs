//! Calls to the runtime.

use cfx_abi::thread::{SLOW_BUDGETS, Service};
use cfx_x86::assembler::Target;
use cfx_x86::registers::{Gpr, RegisterSet};
use iced_x86::{Code, ConditionCode, Register};

use crate::guards::{Probe, jump_if_any};
use crate::{Address, Emitter};

/// An instruction, as the runtime's reports of drift name it.
#[derive(Clone, Copy)]
pub struct DriftSite {
    /// Its position in the module's origins.
    pub number: u32,
    /// The address whose mask says that a deviation there has been recorded.
    pub flag: u64,
}

impl DriftSite {
    /// For the instruction at `index` in a listing whose translation starts at `base`.
    pub fn of(index: usize, base: u64) -> Self {
        Self { number: index as u32, flag: base + index as u64 }
    }
}

/// `clobbered` is a register that the service overwrites without reading it. The runtime keeps all
/// registers, the reserved ones included, so loans may be outstanding.
pub fn call_runtime(e: &mut Emitter, service: Service, clobbered: Option<Gpr>) {
    let resume = e.assembler.label();
    e.scoped(|e| {
        let register = clobbered.unwrap_or_else(|| e.borrow_gpr());
        e.assembler.load_address(register.0, Target::Label(resume));
        emit!(e, Code::Mov_rm64_r64, thread!(staging.resume).data(), register.full());
    });
    emit!(e, Code::Mov_rm64_imm32, thread!(staging.service).data(), service as i32);
    let gate = if e.has_avx512 { thread!(block.avx512_gate) } else { thread!(block.gate) };
    emit!(e, Code::Jmp_rm64, gate.data());
    e.assembler.bind(resume);
}

/// Reports that a channel was not closed at `site`, unless that is known, and goes on.
pub fn report_deviation(e: &mut Emitter, site: DriftSite) {
    let flag = Address::new(Register::RIP, Register::None, 1, site.flag as i64);
    let reported = e.assembler.label();
    jump_if_any(e, &[Probe::whole(flag.shadow(), 1)], Target::Label(reported));
    emit!(e, Code::Mov_rm32_imm32, thread!(staging.drift_site).data(), site.number);
    call_runtime(e, Service::Deviation, None);
    e.assembler.bind(reported);
}

/// The way into the runtime for [`count_slow_code`], which starts the site's instruction again.
pub fn sample_slow_code(e: &mut Emitter) {
    e.prepare_between(RegisterSet::NONE, RegisterSet::ALL);
    call_runtime(e, Service::Drift, None);
}

/// Counts instructions that run in slow code. Comes first in the translation of `site`, and destroys the
/// flags. `sample` must lead to [`sample_slow_code`].
pub fn count_slow_code(
    e: &mut Emitter,
    instructions: usize,
    site: DriftSite,
    sample: impl FnOnce(&mut Emitter),
) {
    let code = if instructions < 128 { Code::Sub_rm32_imm8 } else { Code::Sub_rm32_imm32 };
    let budget = thread!(block.slow_budgets).plus(4 * (site.number as usize % SLOW_BUDGETS));
    emit!(e, code, budget.data(), instructions as u32);
    let is_due = e.aside(|e| {
        emit!(e, Code::Mov_rm32_imm32, thread!(staging.drift_site).data(), site.number);
        sample(e);
    });
    e.assembler.jump_if(ConditionCode::s, is_due);
}
