//! Writes random functions in assembly: the patterns that the optimizer looks for, mixed with what could
//! make its plans wrong.

use std::fmt::Write;

use fastrand::Rng;

use crate::code::registers::Gpr;

/// These point into the window, now and then to the same bytes. `r15` is a small index, `r14` counts loops.
pub const POINTERS: [Gpr; 3] = [Gpr::RSI, Gpr::RDI, Gpr::RBP];
pub const INDEX: Gpr = Gpr(15);
const DATA: [u8; 10] = [0, 1, 2, 3, 8, 9, 10, 11, 12, 13];

pub struct Writer<'a> {
    pub text: String,
    random: &'a mut Rng,
    labels: usize,
    /// The registers that this function computes with. With all of them, none is free.
    data: Vec<u8>,
    vectors: u8,
    /// 32 for AVX code. SSE code may lose high halves that it does not name: see `code::liveness`.
    widest: usize,
}

macro_rules! line {
    ($writer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        writeln!($writer.text, "{line}").unwrap()
    }};
}

impl<'a> Writer<'a> {
    pub fn new(random: &'a mut Rng) -> Self {
        let text = ".intel_syntax noprefix\n.p2align 6\nconstants: .rept 8; .quad 0x9e3779b97f4a7c15; .endr\n";
        Self { text: text.into(), random, labels: 0, data: Vec::new(), vectors: 0, widest: 0 }
    }

    /// Writes `fN`, which may call a function of its own directly or through a pointer.
    pub fn function(&mut self, number: usize) {
        self.widest = self.pick([16, 32]);
        for (name, callee) in [(format!("g{number}"), None), (format!("f{number}"), Some(number))] {
            let is_crowded = self.random.bool();
            self.data =
                DATA.into_iter().filter(|it| *it < 3 || is_crowded || self.random.bool()).collect();
            self.vectors = self.random.choice([4, 10, 16]).unwrap();
            line!(self, ".type {name}, @function\n{name}:");
            for _ in 0..self.random.usize(2..9) {
                match (self.random.u8(..11), callee) {
                    (0, Some(callee)) => self.call(callee),
                    (1, _) => self.byte_loop(),
                    (2, _) => self.counted_loop(),
                    (3, _) => self.saved_registers(),
                    (4, _) => self.branch(),
                    (5, _) => self.store_series(),
                    (6, _) => self.stores_beside_a_dead_copy(),
                    _ => self.instructions(),
                }
            }
            if callee.is_some() {
                self.use_volatile_registers();
            }
            line!(self, "ret");
        }
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!(".L{}", self.labels)
    }

    fn pick<T>(&mut self, choices: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>) -> T {
        self.random.choice(choices).unwrap()
    }

    fn register(&mut self, size: usize) -> String {
        name(Gpr(self.pick(self.data.clone())), size)
    }

    fn pointer(&mut self) -> String {
        name(self.pick(POINTERS), 8)
    }

    fn vector(&mut self, size: usize) -> String {
        format!("{}mm{}", if size == 32 { 'y' } else { 'x' }, self.random.u8(..self.vectors))
    }

    fn memory(&mut self, size: usize) -> String {
        let step = if self.random.u8(..8) == 0 { 1 } else { size.min(8) };
        let offset = self.random.usize(..5) * step;
        let address = match self.random.u8(..8) {
            // Above the return addresses and whatever is pushed.
            0 | 1 => format!("rsp + {}", 0x80 + offset),
            2 => format!("{} + r15 * {} + {offset}", self.pointer(), self.pick([1, 4, 8])),
            _ => format!("{} + {offset}", self.pointer()),
        };
        format!("{} ptr [{address}]", width(size))
    }

    fn source(&mut self, size: usize) -> String {
        match self.random.u8(..10) {
            0 => format!("{} ptr [rip + constants + {}]", width(size), self.random.u8(..32)),
            _ => self.memory(size),
        }
    }

    fn instructions(&mut self) {
        (0..self.random.usize(1..12)).for_each(|_| self.instruction());
    }

    /// Leaves every flag defined that a later one reads.
    fn instruction(&mut self) {
        let size = self.pick([1, 2, 4, 4, 8, 8, 8]);
        let (wide, vector) = (size.max(4), self.pick([16, self.widest]));
        let v = if self.widest == 32 { "v" } else { "" };
        let operation = self.pick(["add", "adc", "sub", "sbb", "xor", "and", "or", "cmp"]);
        let condition = self.pick(["c", "z", "o", "s", "nc", "le"]);
        match self.random.u8(..30) {
            0..=4 => line!(self, "mov {}, {}", self.memory(size), self.register(size)),
            5..=7 => line!(self, "mov {}, {}", self.register(size), self.source(size)),
            8..=10 => line!(self, "{operation} {}, {}", self.register(size), self.register(size)),
            11..=13 => line!(self, "{operation} {}, {}", self.register(size), self.source(size)),
            14 | 15 => line!(self, "{operation} {}, {}", self.memory(size), self.register(size)),
            16 => line!(self, "{} {}, 5", self.pick([operation, "mov"]), self.memory(size)),
            17 => line!(
                self,
                "{} {}, {}",
                self.pick(["movzx", "movsx"]),
                self.register(wide),
                self.source(1)
            ),
            18 => line!(self, "cmov{condition} {}, {}", self.register(wide), self.source(wide)),
            19 => line!(self, "set{condition} {}", self.memory(1)),
            20 => line!(self, "mul {}; add rax, rdx", self.source(wide)),
            21 => {
                line!(self, "mulx {}, {}, {}", self.register(8), self.register(8), self.source(8))
            }
            22 => line!(self, "mov {}, {}", self.register(8), self.register(8)),
            23 => {
                let (pointer, change) = (self.pointer(), self.pick([-8, -1, 1, 4, 8]));
                match self.random.u8(..4) {
                    0 => line!(self, "add {pointer}, {change}"),
                    1 => line!(self, "{} {pointer}", self.pick(["inc", "dec"])),
                    2 => line!(self, "lea {pointer}, [{} + {change}]", self.pointer()),
                    _ => line!(self, "lea {pointer}, [{pointer} + {change}]"),
                }
            }
            24 => line!(self, "vmovdqu {}, {}", self.memory(vector), self.vector(vector)),
            25 => line!(self, "movups {}, {}", self.memory(16), self.vector(16)),
            26 => line!(self, "{v}movups {}, {}", self.vector(16), self.source(16)),
            27 => line!(
                self,
                "{v}{} {}, {}",
                self.pick(["movq", "pmovzxbw"]),
                self.vector(16),
                self.source(8)
            ),
            _ => {
                let (operation, result) =
                    (self.pick(["vpxor", "vpaddd", "vpsubb"]), self.vector(vector));
                line!(
                    self,
                    "{operation} {result}, {}, {}",
                    self.vector(vector),
                    self.source(vector)
                );
            }
        }
    }

    fn store_series(&mut self) {
        let (pointer, size) = (self.pointer(), self.pick([1, 1, 2, 4, 8]));
        let (count, start) = (self.random.usize(2..10), self.pick([0, 0, 0, 1, 4]));
        let is_descending = self.random.u8(..4) == 0;
        for position in 0..count {
            let offset = start + size * if is_descending { count - 1 - position } else { position };
            line!(self, "mov [{pointer} + {offset}], {}", self.register(size));
            match self.random.u8(..8) {
                0 => self.instruction(),
                1..=3 => {
                    line!(self, "xor {}, [{} + {offset}]", self.register(size), self.pointer())
                }
                _ => line!(self, "add {}, {}", self.register(4), self.register(4)),
            }
        }
    }

    /// The pointer's copy is free to be borrowed before the stores.
    fn stores_beside_a_dead_copy(&mut self) {
        let pointer = self.pointer();
        line!(self, "mov rcx, {pointer}; add rdx, {}", self.memory(8));
        (0..3).for_each(|word| line!(self, "mov [{pointer} + {}], rdx", 8 * word));
        line!(self, "xor ecx, ecx");
    }

    fn byte_loop(&mut self) {
        let (again, count, value) =
            (self.label(), self.random.usize(1..20), self.pick(self.data.clone()));
        let (byte, word, walks) = (name(Gpr(value), 1), name(Gpr(value), 4), self.random.bool());
        let index = if walks { "" } else { " + r14" };
        line!(self, "push r14; xor r14d, r14d\n{again}:");
        line!(self, "movzx {word}, byte ptr [{}{index}]", self.pointer());
        for _ in 0..self.random.usize(1..3) {
            match self.random.u8(..8) {
                0 => self.instruction(),
                1..=4 => line!(self, "xor {byte}, [{}{index}]", self.pointer()),
                _ => {}
            }
            let (operation, offset) =
                (self.pick(["mov", "mov", "xor"]), self.pick([0, 0, 0, 1, 32]));
            line!(self, "{operation} [{}{index} + {offset}], {byte}", self.pointer());
        }
        if walks {
            line!(self, "add rdi, 1; {} rsi; inc rbp", self.pick(["inc", "dec"]));
        }
        if self.random.u8(..4) == 0 {
            line!(self, "test {byte}, 7; jz {again}_end");
        }
        line!(self, "add r14, 1; cmp r14, {count}; {} {again}", self.pick(["jne", "jb"]));
        line!(self, "{again}_end: pop r14");
    }

    fn counted_loop(&mut self) {
        let again = self.label();
        line!(self, "push r14; mov r14d, {}\n{again}:", self.random.usize(1..4));
        self.instructions();
        line!(self, "dec r14; jnz {again}; pop r14");
    }

    fn branch(&mut self) {
        let past = self.label();
        line!(self, "j{} {past}", self.pick(["c", "z", "s", "nc", "mp"]));
        self.instructions();
        line!(self, "{past}:");
    }

    fn saved_registers(&mut self) {
        let count = self.random.usize(1..5);
        for _ in 0..count {
            line!(self, "push {}", self.register(8));
            if self.random.u8(..3) == 0 {
                self.instruction();
            }
        }
        self.instructions();
        (0..count).for_each(|_| line!(self, "pop {}", self.register(8)));
    }

    /// Flags cross no call, and high halves no indirect one: see `code::liveness`.
    /// A value that is kept across an indirect one is not first used by a push: see `code::volatile`.
    fn call(&mut self, callee: usize) {
        if self.random.bool() {
            return line!(self, "cmp eax, edx; call g{callee}; cmp eax, edx");
        }
        line!(self, "vzeroupper; lea rax, [rip + g{callee}]; call rax; cmp eax, edx; vzeroupper");
        for register in ["r10", "r11"] {
            line!(self, "{} {register}, rax", self.pick(["mov", "mov", "add"]));
        }
    }

    /// These and all high halves are dead at the return, so only this shows whether they survived.
    fn use_volatile_registers(&mut self) {
        for register in ["r10", "r11"] {
            if self.random.bool() {
                line!(self, "lea rax, [rax + {register}]");
            }
        }
        let kind = if self.widest == 32 { "ymm" } else { "xmm" };
        for number in 1..self.vectors {
            if self.random.u8(..8) > 0 {
                line!(self, "vpaddq {kind}0, {kind}0, {kind}{number}");
            }
        }
        line!(self, "vpxor {kind}0, {kind}0, {kind}1; vextracti128 xmm1, ymm0, 1");
    }
}

fn name(register: Gpr, size: usize) -> String {
    let name = format!("{:?}", register.sized(size)).to_lowercase();
    let is_numbered = register.0 >= 8 && size == 1;
    if is_numbered { name.replace('l', "b") } else { name }
}

fn width(size: usize) -> &'static str {
    match size {
        1 => "byte",
        2 => "word",
        4 => "dword",
        8 => "qword",
        16 => "xmmword",
        _ => "ymmword",
    }
}
