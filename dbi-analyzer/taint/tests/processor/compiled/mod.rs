//! Tests compiled runs of rules against the interpreter.
//!
//! Both start from one taint and meet the same made-up values. The taint carries over from run to run, so
//! that offset pointers, masked registers and sizes arise as they do in programs.

mod runs;
mod world;

use cfx_taint::compile::{self, Assembler, Loan, ORIGINS, STATE};
use cfx_taint::{Cell, Registers, Rule};
use fastrand::Rng;
use iced_x86::Code;
use iced_x86::Register::{EDX, RAX, RBX, RDI, RSI, RSP};

use self::runs::Runs;
use self::world::{WORLD, World, WorldHost};

const CODE_SIZE: usize = 1 << 20;
const TRIALS_PER_RUN: usize = 8;

#[test]
fn compiled_rules_do_what_the_interpreter_does() {
    compare(1, 40_000);
}

#[test]
#[ignore = "takes two minutes"]
fn soak_compiled_rules_do_what_the_interpreter_does() {
    compare(2, 2_000_000);
}

#[test]
fn a_size_that_becomes_public_keeps_no_origin() {
    // and rbx, rax; test rbx, rbx; lea rdx, [rbx + 23]
    let code: [&[u8]; 3] = [&[0x48, 0x21, 0xc3], &[0x48, 0x85, 0xdb], &[0x48, 0x8d, 0x53, 23]];
    let (rules, request) = (code.map(Rule::in_hardened_code), Cell::general(3));
    let (mut rng, mut published) = (Rng::with_seed(3), 0);
    for _ in 0..1000 {
        let mut registers = Registers::default();
        registers.set(request, 0xff);
        World::new(&mut rng).interpret(&rules, 0, &mut registers);
        if registers.get(request) == 0 {
            assert_eq!(registers.lend().origins, 0);
            published += 1;
        }
    }
    assert!(published > 10);
}

fn compare(seed: u64, count: usize) {
    let mut rng = Rng::with_seed(seed);
    let (runs, mut page) = (Runs::new(), Executable::new());
    let mut registers = Registers::default();
    let (mut finished, mut given_up, mut with_origins, mut sighted) = (0, 0, 0, 0);
    for _ in 0..count {
        let (encodings, rules) = runs.pick(&mut rng);
        page.load(&rules.iter().collect::<Vec<_>>());
        let named = rules.iter().fold(0, |set, rule| set | rule.named_registers());
        for _ in 0..TRIALS_PER_RUN {
            stir(&mut registers, &mut rng);
            let (mut expected, mut actual) = (World::new(&mut rng), registers.clone());
            let (mut world, before) = (expected.clone(), registers.clone());
            expected.interpret(&rules, 0, &mut registers);
            let loan = actual.lend();
            if loan.refused & named != 0 {
                continue;
            }
            let origins = page.run(&mut actual, &mut world, loan);
            actual.take_back(origins);
            let stop = world.take_stop();
            world.interpret(&rules, stop.unwrap_or(rules.len()), &mut actual);
            assert!(
                actual == registers && world.effects() == expected.effects(),
                "{encodings:02x?}, given up at {stop:?}\nfrom {before:x?}\ncompiled {actual:x?}\n\
                 interpreted {registers:x?}\ncompiled {:x?}\ninterpreted {:x?}",
                world.effects(),
                expected.effects(),
            );
            let stack_origins = 0x1_0001 << RSP.number();
            assert_eq!(registers.lend().origins & stack_origins, 0, "{encodings:02x?}");
            *if stop.is_some() { &mut given_up } else { &mut finished } += 1;
            sighted += world.effects().1.len();
            with_origins += usize::from(stop.is_none() && origins & !loan.origins != 0);
        }
    }
    println!("{finished} trials finished, {with_origins} with new origins; {given_up} gave up");
    assert!(finished > 4 * count && with_origins > count / 4 && given_up > count / 4);
    assert!(sighted > count);
}

/// Keeps the taint from dying out, and from covering everything.
fn stir(registers: &mut Registers, rng: &mut Rng) {
    for _ in 0..rng.usize(..6) {
        let number = if rng.bool() { rng.usize(..4) } else { rng.usize(..16) };
        registers.forget_origins(1 << number);
        registers.set(Cell::general(number), world::some_taint(rng) & 0xff);
        registers.set(Cell::vector(rng.usize(..16)), world::some_taint(rng));
    }
    let is_secret = rng.u8(..4) == 0;
    match rng.u8(..3) {
        0 => registers.set_flags(is_secret, registers.get(Cell::OVERFLOW) != 0),
        1 => registers.set_flags(registers.get(Cell::STATUS) != 0, is_secret),
        _ => registers.set(Cell::X87, is_secret.into()),
    }
}

struct Executable(*mut u8);

impl Executable {
    fn new() -> Self {
        let access = libc::PROT_READ | libc::PROT_WRITE | libc::PROT_EXEC;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
        // SAFETY: this makes a new mapping.
        let start = unsafe { libc::mmap(std::ptr::null_mut(), CODE_SIZE, access, flags, -1, 0) };
        assert_ne!(start, libc::MAP_FAILED);
        Self(start.cast())
    }

    fn load(&mut self, rules: &[&Rule]) {
        let mut code = Assembler::default();
        code.push_all(&[RBX, STATE]);
        code.mov(STATE, RDI);
        code.mov(WORLD, RSI);
        code.mov(ORIGINS, EDX);
        let end = code.label();
        compile::compile(rules, &WorldHost { end, rules }, &mut code);
        code.bind(end);
        code.mov(RAX, RBX);
        code.pop_all(&[RBX, STATE]);
        code.none(Code::Retnq);
        let start = self.0 as u64;
        let starts = [start, start + code.section_lens()[0] as u64];
        let bytes = code.finish(starts).expect("every instruction can be encoded").concat();
        assert!(bytes.len() <= CODE_SIZE);
        // SAFETY: the mapping is large enough.
        unsafe { self.0.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    }

    /// Returns the origins.
    fn run(&self, registers: &mut Registers, world: &mut World, loan: Loan) -> u32 {
        // SAFETY: `load` has put such a function there, which touches only the registers and the world.
        let function: extern "C" fn(*mut Registers, &mut World, u32) -> u32 =
            unsafe { std::mem::transmute(self.0) };
        function(std::ptr::from_mut(registers).wrapping_byte_add(Loan::BIAS), world, loan.origins)
    }
}
