//! The translation of each class of instruction: first its tags, and then its values.

mod avx512;
pub mod branch;
pub mod general;
pub mod operand;
mod partial;
pub mod stack;
mod string;
mod thread_local;
mod xsave;

use cfx_abi::marker;
use cfx_abi::thread::Service;
use cfx_x86::assembler::Target;
use cfx_x86::avx512::{is_avx512, is_evex};
use cfx_x86::classes::Class;
use cfx_x86::codes;
use cfx_x86::effects::Effects;
use cfx_x86::registers::{Gpr, RegisterSet, Vector};
use iced_x86::{Code, Mnemonic, Register};

use crate::guards::{Probe, jump_if_any};
use crate::memory::claims;
use crate::reserved::{self, RESERVED};
use crate::services::call_runtime;
use crate::tags::loads::{self, Loaded};
use crate::tags::rules::Kind;
use crate::tags::{Secrecy, Slot, Slots, dynamic, store_known};
use crate::{Address, Emitter, Expect, Site, address};

/// Whether its translation goes by what is known of tags, and leaves the reserved registers resident.
/// Before any other, all tags must be stored and those registers be at home.
pub fn takes_knowledge(class: Class, bytes: &[u8]) -> bool {
    match class {
        Class::Unchanged
        | Class::MemoryOperand
        | Class::Stack
        | Class::Atomic
        | Class::CacheControl => true,
        Class::Inert => bytes != marker::CLASSIFY && bytes != marker::DECLASSIFY,
        _ => false,
    }
}

/// An instruction with no translation becomes a stop with a message, and the answer is false.
pub fn translate(e: &mut Emitter, site: &Site<'_>) -> bool {
    let is_translated = attempt(e, |e| by_class(e, site));
    if !is_translated {
        e.prepare_between(RegisterSet::NONE, RegisterSet::ALL);
        call_runtime(e, Service::Untranslated, Some(Gpr::RCX));
    }
    is_translated
}

/// Takes back all that `body` has emitted if it fails, and answers whether it did not.
pub fn attempt(e: &mut Emitter, body: impl FnOnce(&mut Emitter)) -> bool {
    let (checkpoint, known) = (e.assembler.checkpoint(), e.known);
    body(e);
    let has_failed = e.assembler.failed;
    if has_failed {
        e.assembler.rewind(checkpoint);
        e.known = known;
    }
    !has_failed
}

/// Follows the instruction's tags, and has `values` do its work. That is told whether the operand is known
/// to have no mask.
pub fn with_tags(e: &mut Emitter, site: &Site<'_>, values: impl FnOnce(&mut Emitter, bool)) {
    let expect = follow_tags(e, site);
    prepare(e, site);
    e.pool.is_operand_claimed = site.flow.loads && needs_claim(site, expect);
    reserved::with_named(e, site, |e| {
        values(e, site.flow.loads && expect == Expect::NoMask || expect == Expect::Unmasked)
    });
    finish(e, site);
}

/// Whether the operand is claimed apart from its load. Optimized loads of secrets save that, at the price that
/// a fault finds their destination changed.
fn needs_claim(site: &Site<'_>, expect: Expect) -> bool {
    let size = site.instruction.memory_size().size();
    // What an opmask leaves out may be at any address.
    site.instruction.op_mask() == Register::None
        && (expect != Expect::Secret
            || site.may_be_caught
            || size > 0 && !claims::is_one_access(size))
}

fn prepare(e: &mut Emitter, site: &Site<'_>) {
    e.prepare(&site.effects, site.live_after);
    e.pool.busy = site.busy;
}

/// Tells `verify` that a register is public.
fn announce(e: &mut Emitter, register: Gpr) {
    e.assembler.bytes(&[marker::PUBLIC_PREFIX]);
    emit!(e, Code::Lea_r64_m, register.full(), Address::at(register).data());
}

fn finish(e: &mut Emitter, site: &Site<'_>) {
    match (site.flow.announced, e.known.secrecy(site.flow.needles)) {
        (Some(register), Secrecy::Public) => announce(e, register),
        (Some(register), Secrecy::Unknown) => {
            e.prepare_between(RegisterSet::gpr(register), site.live_after);
            e.pool.busy = site.busy;
            let probes = loads::probes(e, site.flow.needles);
            e.fork(|e, secret| jump_if_any(e, &probes, secret), |e| announce(e, register), |_| {});
        }
        _ => {}
    }
    if !site.is_optimized {
        store_known(e, Slots::live(site.tags_needed));
        e.known = e.known.forgotten();
    }
}

fn by_class(e: &mut Emitter, site: &Site<'_>) {
    let (instruction, class) = (site.instruction, Class::of(site.instruction, &site.effects));
    debug_assert!(
        takes_knowledge(class, site.bytes) || class == Class::Branch || e.resident.is_empty()
    );
    site.flow.announced_before.gprs().for_each(|register| announce(e, register));
    prepare(e, site);
    match class {
        Class::Untranslatable => e.refuse(),
        _ if is_avx512(instruction) && !e.has_avx512 => e.refuse(),
        Class::Inert => inert(e, site),
        Class::Unchanged => unchanged(e, site),
        Class::SystemCall => service(e, site, Service::SystemCall, Some(Gpr::RCX)),
        Class::Cpuid => service(e, site, Service::Cpuid, Some(Gpr::RDX)),
        Class::Pause => service(e, site, Service::Pause, None),
        Class::SegmentBase => with_tags(e, site, |e, _| segment_base(e, site)),
        Class::Branch => branch::translate(e, site),
        Class::Stack => with_tags(e, site, |e, is_unmasked| stack::translate(e, site, is_unmasked)),
        Class::MemoryOperand | Class::Partial if is_evex(instruction) => {
            with_tags(e, site, |e, is_unmasked| avx512::translate(e, site, is_unmasked))
        }
        Class::MemoryOperand if thread_local::is_public_load(e, site) => {
            thread_local::translate(e, site);
            finish(e, site);
        }
        Class::MemoryOperand | Class::Atomic => {
            with_tags(e, site, |e, is_unmasked| operand::translate(e, site, is_unmasked))
        }
        Class::String => string::translate(e, site),
        Class::SaveState => xsave::save(e, site),
        Class::RestoreState => xsave::restore(e, site),
        Class::Partial if site.effects.stores => with_tags(e, site, |e, _| partial::store(e, site)),
        Class::Partial => {
            e.known.set(site.flow.spoiled, Secrecy::Secret);
            reserved::with_named(e, site, |e| partial::load(e, site));
            finish(e, site);
        }
        Class::CacheControl => e.scoped(|e| {
            let address = address::of_operand(e, instruction);
            site.execute(e, address.put_into(instruction));
        }),
    }
}

/// Returns what the instruction's load came to.
fn follow_tags(e: &mut Emitter, site: &Site<'_>) -> Expect {
    let (flow, needed) = (site.flow, Slots::live(site.tags_needed) | Slot::OPERAND);
    e.known.set(flow.spoiled, Secrecy::Secret);
    // A signal handler or a landing pad may read what a faulting load was to overwrite.
    let may_fault = !site.instruction.is_stack_instruction();
    let kept = if may_fault { site.live_after & RegisterSet::GPRS } else { RegisterSet::NONE };
    e.prepare_between(site.effects.reads & RegisterSet::GPRS, site.live_before() | kept);
    e.pool.busy = site.busy;
    let expect = e.known.expectation(flow, site.expect);
    let copied_to = match (flow.kind, flow.outputs.first()) {
        (Kind::Copy { size }, Some(output)) if flow.loads && expect == Expect::Anything => {
            Some((output.lanes.slot, dynamic::size_of_copy(output.lanes.slot, size)))
        }
        _ => None,
    };
    if Class::of(site.instruction, &site.effects) == Class::Atomic {
        e.scoped(|e| claim_for_atomic(e, site, expect));
    }
    if flow.loads {
        let has_use =
            flow.stored.is_some() || flow.outputs.iter().any(|it| needed.has(it.lanes.slot));
        e.scoped(|e| match (expect, site.exit) {
            (Expect::NoMask | Expect::NoTag, Some(exit)) => {
                let loaded = loaded_operand(e, site);
                loads::guard(e, loaded, expect == Expect::NoTag, exit);
            }
            (Expect::NoMask | Expect::NoTag, None) => unreachable!("a guard needs an exit"),
            (Expect::Anything, _) if has_use => {
                let (slot, width) = copied_to.unwrap_or((Slot::OPERAND, Slot::OPERAND.size()));
                let loaded = loaded_operand(e, site);
                loads::store_tags(e, loaded, (slot.address(), width));
            }
            (Expect::Anything | Expect::Secret, _) if needs_claim(site, expect) => {
                let Loaded { address, size, .. } = loaded_operand(e, site);
                claims::for_reading(e, address, size);
            }
            _ => {}
        });
        e.known.load(flow, expect);
    }
    match copied_to {
        Some(_) => e.known.compute(flow),
        None => dynamic::compute(e, flow, needed),
    }
    expect
}

/// One that meets a mask or a tag takes several steps, between which it must not wait for a page.
fn claim_for_atomic(e: &mut Emitter, site: &Site<'_>, expect: Expect) {
    let Loaded { address, size, .. } = loaded_operand(e, site);
    let claim = |e: &mut Emitter| {
        let done = e.assembler.label();
        claims::try_for_writing(e, address, size, Target::Label(done));
        e.assembler.bind(done);
    };
    let registers = (site.flow.inputs() | site.flow.address) - Slot::OPERAND;
    if expect == Expect::Secret || e.known.secrecy(registers) == Secrecy::Secret {
        return claim(e);
    }
    let probes = [loads::probes(e, registers), Probe::of_mask(address, size)].concat();
    e.fork(|e, masked| jump_if_any(e, &probes, masked), |_| {}, claim);
}

/// May take registers until the scope ends.
fn loaded_operand(e: &mut Emitter, site: &Site<'_>) -> Loaded {
    let instruction = site.instruction;
    let operand_size = instruction.memory_size().size();
    let (address, size) = match instruction.mnemonic() {
        Mnemonic::Leave => (Address::at(Gpr::RBP), 8),
        Mnemonic::Xlatb => (operand::table_byte(e, instruction), 1),
        _ if instruction.stack_pointer_increment() > 0 => {
            (Address::of_stack(e), instruction.stack_pointer_increment() as usize)
        }
        _ => {
            let written = address::of_operand(e, instruction);
            let effects = Effects { stores: false, ..site.effects };
            (address::of_access(e, &Site { effects, ..*site }, written), operand_size)
        }
    };
    Loaded {
        address,
        size,
        steered_by: site.flow.address,
        may_be_pointer: site.flow.may_load_pointer,
    }
}

fn unchanged(e: &mut Emitter, site: &Site<'_>) {
    let as_written = |e: &mut Emitter| match site.instruction.is_ip_rel_memory_operand() {
        true => e.assembler.emit(Ok(*site.instruction)),
        false => e.assembler.bytes(site.bytes),
    };
    let zeroed = match site.instruction.mnemonic() {
        Mnemonic::Vzeroupper => RegisterSet::HIGH_HALVES,
        Mnemonic::Vzeroall => RegisterSet::VECTORS,
        // Tags are cheaper to compute where the flags are dead.
        _ if e.pool.flags_live
            && !site.live_after.overlaps(RegisterSet::FLAGS)
            && site.flow.spoiled.is_empty() =>
        {
            reserved::with_named(e, site, as_written);
            e.prepare_between(RegisterSet::NONE, site.live_after);
            dynamic::compute(e, site.flow, Slots::live(site.tags_needed));
            return finish(e, site);
        }
        _ => return with_tags(e, site, |e, _| as_written(e)),
    };
    as_written(e);
    if zeroed == RegisterSet::VECTORS || reserved::may_have_high_halves(e) {
        e.known.compute(site.flow);
        e.prepare_between(RegisterSet::NONE, site.live_after - zeroed);
        e.scoped(|e| {
            let scratch: Vector = e.borrow_vector();
            reserved::clear_halves(e, zeroed & RESERVED, scratch);
        });
    }
    finish(e, site);
}

/// Markers stay, for the verifier. In the baseline anything else shrinks to one byte, which keeps functions
/// apart.
fn inert(e: &mut Emitter, site: &Site<'_>) {
    let service = match site.bytes {
        bytes if bytes == marker::CLASSIFY => Service::Classify,
        bytes if bytes == marker::DECLASSIFY => return e.assembler.bytes(bytes),
        _ if site.is_optimized => return,
        _ => return emit!(e, Code::Nopd),
    };
    e.assembler.bytes(site.bytes);
    call_runtime(e, service, None);
}

/// The tags of the results are stored first, since a new thread or a signal's frame takes them along.
fn service(e: &mut Emitter, site: &Site<'_>, service: Service, clobbered: Option<Gpr>) {
    e.known.compute(site.flow);
    store_known(e, Slots::REGISTERS);
    e.known = e.known.forgotten();
    call_runtime(e, service, clobbered);
}

/// The real FS base belongs to the runtime, and the program's GS base is always zero.
fn segment_base(e: &mut Emitter, site: &Site<'_>) {
    let register: Register = site.instruction.op0_register();
    let thread_pointer = thread!(block.thread_pointer).data();
    match site.instruction.code() {
        Code::Rdfsbase_r32 | Code::Rdfsbase_r64 => {
            emit!(e, codes::mov(register.size()), register, thread_pointer)
        }
        Code::Wrfsbase_r64 => emit!(e, Code::Mov_rm64_r64, thread_pointer, register),
        Code::Rdgsbase_r32 | Code::Rdgsbase_r64 => {
            emit!(e, Code::Mov_r32_imm32, register.full_register32(), 0)
        }
        _ => e.refuse(),
    }
}
