//! Writes random functions in assembly: the patterns that the optimizer looks for, mixed with what could
//! make its plans wrong. They keep to no calling convention: every register and flag carries a value into
//! a call and out of it.

use std::fmt::Write;

use cfx_x86::registers::Gpr;
use fastrand::Rng;

use crate::checker::machine::WINDOW;

/// These point near [`BUFFERS`], now and then to the same bytes. `r15` is a small index, `r14` counts loops.
pub const POINTERS: [Gpr; 3] = [Gpr::RSI, Gpr::RDI, Gpr::RBP];
pub const INDEX: Gpr = Gpr(15);
const DATA: [u8; 10] = [0, 1, 2, 3, 8, 9, 10, 11, 12, 13];

/// The symbol `buffers`, and the thread pointer.
pub const BUFFERS: u64 = WINDOW + 0xa00;

/// From RSP, this is above the return addresses and whatever is pushed.
const CALLERS_FRAME: usize = 0x180;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Vectors {
    Sse,
    NarrowAvx,
    Avx,
}

pub struct Writer<'a> {
    pub text: String,
    random: &'a mut Rng,
    labels: usize,
    /// The registers that this function computes with. With all of them, none is free.
    data: Vec<u8>,
    pointers: Vec<Gpr>,
    vectors: Vec<u8>,
    encoding: Vectors,
    /// The number of the function that this one may call.
    callee: Option<usize>,
}

macro_rules! line {
    ($writer:expr, $($format:tt)*) => {{
        let line = format!($($format)*);
        writeln!($writer.text, "{line}").unwrap()
    }};
}

impl<'a> Writer<'a> {
    pub fn new(random: &'a mut Rng) -> Self {
        let text = ".intel_syntax noprefix\n.section .rodata\n.p2align 6\n\
            constants: .rept 8; .quad 0x9e3779b97f4a7c15; .endr\n.text\n";
        Self {
            text: text.into(),
            random,
            labels: 0,
            data: Vec::new(),
            pointers: POINTERS.into(),
            vectors: Vec::new(),
            encoding: Vectors::Sse,
            callee: None,
        }
    }

    /// Writes `fN`, and `gN` for it to call or jump to.
    pub fn function(&mut self, number: usize) {
        for (name, callee) in [(format!("g{number}"), None), (format!("f{number}"), Some(number))] {
            let is_crowded = self.random.bool();
            self.data =
                DATA.into_iter().filter(|it| *it < 3 || is_crowded || self.random.bool()).collect();
            self.vectors = self.pick([0..4, 0..12, 10..14, 12..16, 0..16]).collect();
            self.encoding = self.pick([Vectors::Sse, Vectors::NarrowAvx, Vectors::Avx]);
            self.callee = callee;
            line!(self, ".type {name}, @function\n{name}:");
            (0..self.random.usize(2..8)).for_each(|_| self.statement(2));
            match (self.random.u8(..8), callee) {
                (0, Some(callee)) => line!(self, "jmp g{callee}"),
                (1, Some(callee)) => line!(self, "j{} g{callee}; ret", self.condition()),
                _ => line!(self, "ret"),
            }
        }
    }

    /// `depth` is how far statements may still nest.
    fn statement(&mut self, depth: usize) {
        match (self.random.u8(..25), self.callee) {
            (0 | 1, Some(callee)) => self.call(callee),
            (2, _) if depth == 2 => self.byte_loop(),
            (15, _) if depth == 2 => self.lane_loop(),
            (3 | 4, _) if depth > 0 => self.counted_loop(depth - 1),
            (5 | 6, _) if depth > 0 => self.saved_registers(depth - 1),
            (7 | 8, _) if depth > 0 => self.branch(depth - 1),
            (9, _) if depth == 2 => self.frame(),
            (10 | 11, _) => self.store_series(),
            (12, _) => self.stores_beside_a_dead_copy(),
            (13, _) => self.carry_chain(),
            (14, _) => self.barrier(),
            (16..19, _) => self.fields(),
            _ => (0..self.random.usize(1..10)).for_each(|_| self.instruction()),
        }
    }

    fn label(&mut self) -> String {
        self.labels += 1;
        format!(".L{}", self.labels)
    }

    fn pick<T>(&mut self, choices: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>) -> T {
        self.random.choice(choices).unwrap()
    }

    fn condition(&mut self) -> &'static str {
        self.pick(["c", "z", "o", "s", "nc", "le", "p"])
    }

    fn register(&mut self, size: usize) -> String {
        name(Gpr(self.pick(self.data.clone())), size)
    }

    fn pointer(&mut self) -> String {
        name(self.pick(self.pointers.clone()), 8)
    }

    fn vector(&mut self, size: usize) -> String {
        format!("{}mm{}", if size == 32 { 'y' } else { 'x' }, self.pick(self.vectors.clone()))
    }

    fn memory(&mut self, size: usize) -> String {
        let step = if self.random.u8(..8) == 0 { 1 } else { size.min(8) };
        let offset = self.random.usize(..5) * step;
        let address = match self.random.u8(..16) {
            0..4 => format!("[rsp + {}]", CALLERS_FRAME + offset),
            4 | 5 => format!("[{} + r15 * {} + {offset}]", self.pointer(), self.pick([1, 4, 8])),
            6 => format!("[rip + buffers + {offset}]"),
            7 => format!("fs:[{offset}]"),
            _ => format!("[{} + {offset}]", self.pointer()),
        };
        format!("{} ptr {address}", width(size))
    }

    fn source(&mut self, size: usize) -> String {
        match self.random.u8(..10) {
            0 => format!("{} ptr [rip + constants + {}]", width(size), self.random.u8(..32)),
            _ => self.memory(size),
        }
    }

    /// Leaves every flag defined but the adjust flag.
    fn instruction(&mut self) {
        let size = self.pick([1, 2, 4, 4, 8, 8, 8]);
        let (wide, condition) = (size.max(4), self.condition());
        let operation = self.pick(["add", "adc", "sub", "sbb", "xor", "and", "or", "cmp"]);
        match self.random.u8(..38) {
            0..=4 => line!(self, "mov {}, {}", self.memory(size), self.register(size)),
            5..=7 => line!(self, "mov {}, {}", self.register(size), self.source(size)),
            8..=10 => line!(self, "{operation} {}, {}", self.register(size), self.register(size)),
            11..=13 => line!(self, "{operation} {}, {}", self.register(size), self.source(size)),
            14 | 15 => line!(self, "{operation} {}, {}", self.memory(size), self.register(size)),
            16 => line!(self, "{} {}, 5", self.pick([operation, "mov"]), self.memory(size)),
            17 => {
                let extension = self.pick(["movzx", "movsx"]);
                line!(self, "{extension} {}, {}", self.register(wide), self.source(1));
            }
            18 => line!(self, "cmov{condition} {}, {}", self.register(wide), self.source(wide)),
            19 => line!(self, "set{condition} {}", self.memory(1)),
            20 => line!(self, "mul {}; add rax, rdx", self.source(wide)),
            21 => {
                line!(self, "mulx {}, {}, {}", self.register(8), self.register(8), self.source(8))
            }
            22 => line!(self, "mov {}, {}", self.register(size), self.register(size)),
            23 => self.pointer_step(),
            24..=28 => self.in_registers(size),
            29 | 30 => self.rare_access(size),
            _ => self.with_vectors(),
        }
    }

    fn pointer_step(&mut self) {
        let (pointer, change) = (self.pointer(), self.pick([-8, -1, 1, 4, 8]));
        match self.random.u8(..4) {
            0 => line!(self, "add {pointer}, {change}"),
            1 => line!(self, "{} {pointer}", self.pick(["inc", "dec"])),
            2 => line!(self, "lea {pointer}, [{} + {change}]", self.pointer()),
            _ => line!(self, "lea {pointer}, [{pointer} + {change}]"),
        }
    }

    /// Most change only part of a register or of the flags, or forget what those held.
    fn in_registers(&mut self, size: usize) {
        let (wide, condition) = (size.max(4), self.condition());
        let [one, whole] = [self.register(size), self.register(wide)];
        match self.random.u8(..13) {
            0 => line!(self, "xor {one}, {one}"),
            1 => line!(self, "mov {one}, 7"),
            2 => line!(self, "{} {one}", self.pick(["inc", "dec", "not", "neg"])),
            3 => line!(self, "{} {one}, 1", self.pick(["rol", "rcr", "shl", "sar"])),
            4 => line!(self, "and ecx, 1; {} {whole}, cl", self.pick(["shl", "ror"])),
            5 => line!(self, "set{condition} {}", self.register(1)),
            6 => line!(self, "cmov{condition} {whole}, {}", self.register(wide)),
            7 => line!(self, "{}", self.pick(["stc", "clc", "cmc", "cqo", "cdqe", "nop"])),
            8 => line!(self, "xchg {one}, {}", self.register(size)),
            9 => line!(self, "lea {whole}, [{} + {} * 2]", self.register(8), self.register(8)),
            10 => line!(self, "{} {whole}, {}", self.pick(["adcx", "adox"]), self.register(wide)),
            11 => line!(self, "movzx {whole}, {}", self.register(1)),
            _ => line!(
                self,
                "{}",
                self.pick(["mov ah, dl", "add dl, ch", "movzx ecx, ah", "bswap eax"])
            ),
        }
    }

    fn rare_access(&mut self, size: usize) {
        match self.random.u8(..9) {
            0 => line!(self, "xchg {}, {}", self.memory(size), self.register(size)),
            1 => {
                let operation = self.pick(["lock xadd", "lock cmpxchg", "xadd"]);
                line!(self, "{operation} {}, {}", self.memory(size), self.register(size));
            }
            2 => line!(self, "{} {}", self.pick(["inc", "not", "neg"]), self.memory(size)),
            3 => line!(self, "push {}; pop {}", self.source(8), self.memory(8)),
            4 => line!(self, "mov [{} + 3], dh", self.pointer()),
            5 => line!(self, "fild {}; fistp {}", self.source(4), self.memory(8)),
            // The registers keep their values when they are marked empty.
            6 => line!(
                self,
                "movq mm0, {}; emms; movq {}, mm0; emms",
                self.source(8),
                self.memory(8)
            ),
            // A look-up, whose index may be secret.
            _ => {
                let (index, table) = (Gpr(self.pick(self.data.clone())), self.pointer());
                line!(self, "movzx {}, {}", name(index, 4), self.register(1));
                line!(self, "mov {}, [{table} + {}]", self.register(size), name(index, 8));
            }
        }
    }

    fn with_vectors(&mut self) {
        let size = if self.encoding == Vectors::Avx { self.pick([16, 32, 32]) } else { 16 };
        // AVX code has an SSE instruction now and then, which keeps a high half.
        let is_sse = self.encoding == Vectors::Sse || size == 16 && self.random.u8(..4) == 0;
        let (v, one, low) = (if is_sse { "" } else { "v" }, self.vector(size), self.vector(16));
        let first = if is_sse { one.clone() } else { format!("{one}, {}", self.vector(size)) };
        let aligned = format!("[rip + buffers + {}]", 32 * self.random.u8(..3));
        let operation = self.pick(["pxor", "paddd", "psubb", "punpcklqdq"]);
        match self.random.u8(..16) {
            0..=2 => line!(self, "{v}movdqu {}, {one}", self.memory(size)),
            3 | 4 => line!(self, "{v}movups {one}, {}", self.source(size)),
            5 => line!(self, "{v}movaps {aligned}, {one}"),
            6 => line!(self, "{v}{} {low}, {}", self.pick(["movq", "pmovzxbw"]), self.source(8)),
            7 => line!(self, "{v}movq {}, {low}", self.memory(8)),
            8 => line!(self, "{v}movq {low}, {}", self.register(8)),
            9 => line!(self, "{v}pextrd {}, {low}, {}", self.register(4), self.random.u8(..4)),
            10 => line!(self, "{v}movdqa {one}, {}", self.vector(size)),
            11 | 12 => line!(self, "{v}{operation} {first}, {}", self.vector(size)),
            13 if size == 32 => match self.random.u8(..3) {
                0 => line!(self, "vextracti128 {low}, {one}, 1"),
                1 => line!(self, "vinserti128 {first}, {}, 1", self.source(16)),
                _ => line!(self, "{}", self.pick(["vzeroupper", "vzeroupper", "vzeroall"])),
            },
            _ if is_sse => line!(self, "{operation} {one}, {aligned}"),
            _ => line!(self, "v{operation} {first}, {}", self.source(size)),
        }
    }

    /// What optimized code leaves to the baseline's translation, or to the runtime's care of the stack.
    fn barrier(&mut self) {
        let (size, count) = (self.pick(["b", "d", "q"]), self.random.u8(1..12));
        match self.random.u8(..5) {
            0 => line!(
                self,
                "push rsi; push rdi; mov ecx, {count}; rep movs{size}; pop rdi; pop rsi"
            ),
            1 => line!(self, "push rdi; mov ecx, {count}; rep stos{size}; pop rdi"),
            2 => {
                line!(self, "cmp {}, {}; pushfq", self.register(8), self.register(8));
                self.instruction();
                line!(self, "popfq");
            }
            // A selector is an address, and this one is public.
            3 => {
                let [selector, value] = [(); 2].map(|()| self.vector(16));
                line!(self, "vpcmpeqd {selector}, {selector}, {selector}");
                line!(self, "vpsrlq {selector}, {selector}, 32");
                line!(self, "vpmaskmovd {}, {selector}, {value}", self.memory(16));
            }
            _ => line!(
                self,
                "vpmaskmovd {}, {}, {}",
                self.vector(16),
                self.vector(16),
                self.source(16)
            ),
        }
    }

    fn store_series(&mut self) {
        let (pointer, size) = (self.pointer(), self.pick([1, 2, 4, 8, 8, 8]));
        let (count, start) = (self.random.usize(2..8), self.pick([0, 0, 0, 1, 4]));
        let (is_descending, period) = (self.random.u8(..4) == 0, self.pick([2, 8, 8, 8]));
        for position in 0..count {
            let position = if is_descending { count - 1 - position } else { position };
            let offset = start + size * (position % period);
            line!(self, "mov [{pointer} + {offset}], {}", self.register(size));
            match self.random.u8(..8) {
                0 => self.instruction(),
                1..=3 => {
                    line!(self, "xor {}, [{} + {offset}]", self.register(size), self.pointer())
                }
                _ => line!(self, "add {}, {}", self.register(size), self.register(size)),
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

    /// Moves through a copy of a pointer, under flags that may be set far from where they are read.
    fn fields(&mut self) {
        let (base, past) = (self.pick(self.data.clone()), self.label());
        let (all, pointer) = (self.data.clone(), self.pointer());
        self.data.retain(|it| *it != base);
        let (base, size) = (name(Gpr(base), 8), self.pick([1, 4, 8]));
        line!(self, "mov {base}, {pointer}");
        let operation = self.pick(["cmp", "test", "and", "xor", "add", "sub", "adc"]);
        match self.random.u8(..4) {
            0 => {}
            1 => line!(self, "{operation} {}, {}", self.register(size), self.random.i8(..)),
            _ => line!(self, "{operation} {}, {}", self.register(size), self.register(size)),
        }
        for _ in 0..self.random.usize(1..6) {
            let size = self.pick([1, 4, 8, 8]);
            let field = format!("{} ptr [{base} + {}]", width(size), size * self.random.usize(..6));
            match self.random.u8(..8) {
                0 => line!(
                    self,
                    "j{} {past}_{1}; jmp {past}\n{past}_{1}:",
                    self.condition(),
                    self.text.len()
                ),
                1 | 2 => line!(self, "mov {field}, 3"),
                3 | 4 => line!(self, "mov {field}, {}", self.register(size)),
                _ => line!(self, "mov {}, {field}", self.register(size)),
            }
        }
        line!(self, "{past}: set{} {}", self.condition(), self.register(1));
        self.data = all;
    }

    /// Moves between the additions find the flags live.
    fn carry_chain(&mut self) {
        for word in 0..self.random.usize(2..5) {
            let (sum, operation) = (self.register(8), if word == 0 { "add" } else { "adc" });
            line!(self, "mov {sum}, {}; {operation} {sum}, {}", self.source(8), self.register(8));
            line!(self, "mov {}, {sum}", self.memory(8));
        }
    }

    fn byte_loop(&mut self) {
        let (again, count, value) =
            (self.label(), self.random.usize(1..12), self.pick(self.data.clone()));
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

    /// Bytes pass through one register, in streams that go either way and may overlap.
    fn lane_loop(&mut self) {
        let (again, lane, rounds) =
            (self.label(), Gpr(self.pick(self.data.clone())), self.pick([1, 1, 2, 8]));
        let (byte, count) = (name(lane, 1), rounds * self.random.usize(1..3 + 18 / rounds));
        let mut streams = vec![format!("movzx {}, byte ptr @", name(lane, 4))];
        for _ in 0..self.random.usize(..3) {
            let operation = self.pick(["xor", "xor", "and", "or"]);
            streams.push(
                self.pick([format!("{operation} {byte}, @"), format!("{operation} @, {byte}")]),
            );
        }
        streams.push(format!("mov @, {byte}"));
        let place = |_| (self.pointer(), self.pick([0, 0, 0, 3, 8, 40]), self.random.u8(..4) == 0);
        let places = Vec::from_iter(streams.iter().map(place));
        line!(self, "push r14; push r15; xor r14d, r14d; mov r15d, {count}\n{again}:");
        for round in 0..rounds {
            for (stream, (pointer, offset, is_descending)) in streams.iter().zip(&places) {
                let index = if *is_descending {
                    format!("r15 - {round}")
                } else {
                    format!("r14 + {round}")
                };
                line!(
                    self,
                    "{}",
                    stream.replace('@', &format!("[{pointer} + {index} + {offset}]"))
                );
            }
        }
        let (up, down, lane) =
            (format!("add r14, {rounds}"), format!("sub r15, {rounds}"), name(lane, 8));
        match self.random.u8(..3) {
            0 => line!(self, "{up}; {down}"),
            1 => line!(self, "{down}; {up}; cmp r14, {count}"),
            _ => line!(self, "{down}; mov {lane}, r14; {up}; cmp {lane}, {}", count - rounds),
        }
        line!(self, "jne {again}; pop r15; pop r14");
    }

    fn counted_loop(&mut self, depth: usize) {
        let again = self.label();
        line!(self, "push r14; mov r14d, {}\n{again}:", self.random.usize(1..4));
        (0..self.random.usize(1..3)).for_each(|_| self.statement(depth));
        line!(self, "dec r14; jnz {again}; pop r14");
    }

    fn branch(&mut self, depth: usize) {
        let (otherwise, past, condition) = (self.label(), self.label(), self.condition());
        match self.random.u8(..8) {
            0 => line!(self, "jrcxz {otherwise}_0; jmp {otherwise}\n{otherwise}_0:"),
            1 => line!(
                self,
                "push rdi; lea rax, [rip + {otherwise}]; lea rdi, [rip + {otherwise}_0]\n\
                 cmov{condition} rax, rdi; pop rdi; jmp rax\n{otherwise}_0:"
            ),
            _ => line!(self, "j{condition} {otherwise}"),
        }
        self.statement(depth);
        if self.random.bool() {
            line!(self, "jmp {past}\n{otherwise}:");
            self.statement(depth);
        } else {
            line!(self, "{otherwise}:");
        }
        line!(self, "{past}:");
    }

    fn saved_registers(&mut self, depth: usize) {
        let count = self.random.usize(1..5);
        for _ in 0..count {
            line!(self, "push {}", self.register(8));
            if self.random.u8(..3) == 0 {
                self.instruction();
            }
        }
        self.statement(depth);
        (0..count).for_each(|_| line!(self, "pop {}", self.register(8)));
    }

    /// Aligns the stack, or takes its alignment away.
    fn frame(&mut self) {
        self.pointers.retain(|it| *it != Gpr::RBP);
        let change = self.pick(["and rsp, -32", "sub rsp, 24", "sub rsp, 4", "lea rsp, [rsp - 3]"]);
        line!(self, "push rbp; mov rbp, rsp; {change}");
        // The callee would take RBP for a pointer to the buffers.
        let callee = self.callee.take();
        self.saved_registers(1);
        if let Some(callee) = callee.filter(|_| self.random.bool()) {
            line!(self, "push rbp; mov rbp, rsi");
            self.call(callee);
            line!(self, "pop rbp");
        }
        line!(self, "leave");
        (self.pointers, self.callee) = (POINTERS.into(), callee);
    }

    fn call(&mut self, callee: usize) {
        match self.random.u8(..4) {
            0 => line!(self, "lea rax, [rip + g{callee}]; call rax"),
            1 => {
                let slot = self.memory(8);
                line!(self, "lea rax, [rip + g{callee}]; mov {slot}, rax; call {slot}");
            }
            _ => line!(self, "call g{callee}"),
        }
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
