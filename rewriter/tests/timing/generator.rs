//! Writes random C programs of nested branches, loops, jumps and calls.

use fastrand::Rng;

/// More than any loop of a program iterates, with those around it.
pub const LONGEST_LOOP: u64 = 6;

const FUNCTIONS: usize = 4;
const VARIABLES: [&str; 5] = ["a", "b", "c", "d", "e"];

pub fn program(random: &mut Rng) -> String {
    let mut writer = Writer { random, function: 0, labels: 0 };
    let functions: String = (0..FUNCTIONS).map(|number| writer.function(number)).collect();
    include_str!("frame.c")
        .replace("FUNCTIONS", &functions)
        .replace("LAST", &format!("f{}", FUNCTIONS - 1))
}

struct Writer<'a> {
    random: &'a mut Rng,
    /// It calls only those with lower numbers.
    function: usize,
    labels: usize,
}

impl Writer<'_> {
    fn pick(&mut self, choices: &[&'static str]) -> &'static str {
        choices[self.random.usize(..choices.len())]
    }

    fn function(&mut self, number: usize) -> String {
        self.function = number;
        let body = self.block(3, 0, 5);
        let ending = self.ending();
        let kind = self.pick(&["__attribute__((noipa))", "static __attribute__((noinline))"]);
        format!(
            "{kind} SUBJECT u64 f{number}(u64 a, u64 b, u64 *p) {{\n u32 c = a >> 7; u8 d = b >> 9; u16 e = a ^ b;\n\
             u64 t[4] = {{a, b, 3, 4}}; lanes v = wide;\n{body}wide += v; p[0] ^= t[1] + t[3];\n{ending}}}\n"
        )
    }

    fn ending(&mut self) -> String {
        match self.random.usize(..2 * self.function + 1) {
            callee if callee < self.function => format!("return f{callee}(a + c, b ^ d, p);\n"),
            _ => format!("return {};\n", self.value(2)),
        }
    }

    fn place(&mut self) -> String {
        let index = self.random.usize(..4);
        match self.random.usize(..12) {
            0 => format!("words[{index}]"),
            1 => format!("bytes[{} & 31]", self.pick(&VARIABLES)),
            2 => format!("*(loose *)(bytes + {})", self.random.usize(..24)),
            3 => format!("p[{index}]"),
            4 => format!("t[{index}]"),
            _ => self.pick(&VARIABLES).into(),
        }
    }

    fn value(&mut self, depth: usize) -> String {
        match self.random.usize(..6) {
            0 => format!("{}ul", self.random.u32(..)),
            1..=3 if depth > 0 => {
                let (left, right) = (self.value(depth - 1), self.value(depth - 1));
                format!("((u64){left} {} {right})", self.pick(&["+", "-", "^", "*", "|", ">> 5 ^"]))
            }
            _ => self.place(),
        }
    }

    fn condition(&mut self) -> String {
        let (left, right) = (self.value(1), self.value(0));
        match self.random.usize(..8) {
            0 => format!("({} && {})", self.condition(), self.condition()),
            1 => format!("({} || {})", self.condition(), self.condition()),
            2 | 3 => format!("({left} >> {} & 1)", self.random.usize(..8)),
            4 => format!("((signed char){left} < (signed char){right})"),
            _ => format!("(({left} & 3) {} ({right} & 3))", self.pick(&["==", "!=", "<", ">="])),
        }
    }

    fn block(&mut self, depth: usize, loops: usize, most: usize) -> String {
        (0..self.random.usize(1..=most)).map(|_| self.statement(depth, loops) + "\n").collect()
    }

    fn statement(&mut self, depth: usize, loops: usize) -> String {
        let (condition, target, value) = (self.condition(), self.place(), self.value(2));
        let inner = |this: &mut Self, loops| this.block(depth - 1, loops, 3);
        match self.random.usize(if depth > 0 { 0 } else { 12 }..24) {
            0..=3 => format!("if {condition} {{\n{}}}", inner(self, loops)),
            4 | 5 => format!(
                "if {condition} {{\n{}}} else {{\n{}}}",
                inner(self, loops),
                inner(self, loops)
            ),
            6 => format!(
                "if ((a & 3) > (b & 3)) {{\n{}}} else if ((a & 3) < (b & 3)) {{\n{}}}",
                inner(self, loops),
                inner(self, loops)
            ),
            7 | 8 if loops < 2 => {
                format!("for (int i = {value} % 3; i > 0; i--) {{\n{}}}", inner(self, loops + 1))
            }
            9 if loops < 2 => {
                let body = inner(self, loops + 1);
                format!("{{ int i = 0; do {{\n{body}}} while (++i < 2 && {condition}); }}")
            }
            10 | 11 => {
                self.labels += 1;
                let label = format!("inside{}", self.labels);
                let (skipped, rest, other) =
                    (inner(self, loops), inner(self, loops), self.condition());
                format!("if {condition} goto {label};\nif {other} {{\n{skipped}{label}:\n{rest}}}")
            }
            12 if loops > 0 => format!("if {condition} {};", self.pick(&["break", "continue"])),
            13 => format!("if {condition} {}", self.ending()),
            14 | 15 if self.function > 0 && loops < 2 => {
                let (callee, memory) =
                    (self.random.usize(..self.function), self.pick(&["p", "t", "words"]));
                format!("{{ u64 r = f{callee}({value}, b, {memory}); {target} += r; }}")
            }
            16 => {
                let (kind, operator) =
                    (self.pick(&["u8", "u16", "u32", "u64"]), self.pick(&["/", "%"]));
                format!(
                    "if (({kind})(b & 0x303)) {target} = ({kind}){value} {operator} ({kind})(b & 0x303);"
                )
            }
            17 => format!("v = v * 3 + (lanes){{{value}, c}};"),
            18 => self
                .pick(&["*(struct all *)p = *(struct all *)t;", "fill(bytes + 3, d, 19);"])
                .into(),
            19 | 20 => {
                let [x, y, z] = [(); 3].map(|()| self.pick(&VARIABLES));
                format!(
                    "if ({x} & 4) {z} += 3; else if (({y} & 3) < 2) {z} = 1 - {x}; else if ({y} & 8) {z} *= {x} ^ {y} >> 3;"
                )
            }
            _ => format!("{target} {}= {value};", self.pick(&["", "+", "^"])),
        }
    }
}
