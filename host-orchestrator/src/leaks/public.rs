//! Which findings `--public` marks.

use std::cell::Cell;

use cfx_formats::finding::Frame;
use cfx_formats::tolerance::Pattern;

pub struct Marks(Vec<Mark>);

struct Mark {
    pattern: Pattern,
    /// Of `MODULE+0xADDRESS`. The name is then the module's.
    address: Option<u64>,
    name: String,
    wildcards: Option<glob::Pattern>,
    has_matched: Cell<bool>,
}

impl Marks {
    pub fn new(patterns: &[Pattern]) -> Self {
        Self(patterns.iter().map(Mark::new).collect())
    }

    /// A pattern that marks the instruction `at` when it is reached through `callers`.
    pub fn covering(&self, at: &Frame, callers: &[Frame]) -> Option<&Pattern> {
        let mut covering = None;
        // Each is tried, so that none is taken for unused because another came first.
        for mark in &self.0 {
            if mark.covers_module(at) || [at].into_iter().chain(callers).any(|it| mark.covers(it)) {
                mark.has_matched.set(true);
                covering = covering.or(Some(&mark.pattern));
            }
        }
        covering
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter(|mark| !mark.has_matched.get()).map(|mark| {
            format!(
                "the public pattern `{}` matches no finding; it takes a function, a module with \
                 `.so` or `/` in its name, or MODULE+0xADDRESS",
                mark.pattern.as_str()
            )
        })
    }
}

impl Mark {
    fn new(pattern: &Pattern) -> Self {
        let text = pattern.as_str();
        let placed = text.rsplit_once("+0x").and_then(|(module, digits)| {
            Some((module, Some(u64::from_str_radix(digits, 16).ok()?)))
        });
        let (name, address) = placed.unwrap_or((text, None));
        let (wildcards, has_matched) = (glob::Pattern::new(name).ok(), Cell::new(false));
        Self { pattern: pattern.clone(), address, name: name.into(), wildcards, has_matched }
    }

    fn covers(&self, frame: &Frame) -> bool {
        if let Some(address) = self.address {
            return address == frame.address && self.names_module(frame);
        }
        let mut names = frame.function_name().into_iter().chain(frame.inlined.iter().cloned());
        names.any(|name| {
            let name = source_name(&name);
            self.names(name) || name.split_once('(').is_some_and(|(bare, _)| self.names(bare))
        }) || frame.symbol.as_ref() == Some(&self.name)
    }

    /// Only a module's own instructions, or libc would cover all that `main` calls. A plain word is
    /// never a module, or the function `sign` would cover the whole program `sign`.
    fn covers_module(&self, at: &Frame) -> bool {
        let is_module = self.name.contains('/') || self.name.contains(".so");
        self.address.is_none() && is_module && self.names_module(at)
    }

    /// `libc.so.6` and `libc.so` both name `/lib/libc.so.6`, and `./sign` any file called `sign`.
    fn names_module(&self, frame: &Frame) -> bool {
        let file = frame.module_name();
        let versionless = file.match_indices('.').map(|(end, _)| &file[..end]);
        let mut versionless = versionless.filter(|name| name.contains(".so"));
        self.names(&frame.module.to_string_lossy())
            || self.names(&file)
            || self.name.strip_prefix("./") == Some(&file)
            || versionless.any(|name| self.names(name))
    }

    fn names(&self, name: &str) -> bool {
        self.name == name || self.wildcards.as_ref().is_some_and(|it| it.matches(name))
    }
}

/// Without what compilers and linkers add to a symbol: `.part.0`, ` [clone .cold]` or `@@VERSION`.
pub fn source_name(symbol: &str) -> &str {
    let symbol = symbol.split_once(" [clone ").map_or(symbol, |(name, _)| name);
    let is_demangled = symbol.contains(['(', ':']);
    symbol.split(['.', '@']).next().filter(|it| !is_demangled && !it.is_empty()).unwrap_or(symbol)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_names_a_function_on_the_stack_or_the_instructions_own_module() {
        let frame = |module: &str, address, symbol: Option<&str>| Frame {
            module: module.into(),
            address,
            function: Some(0x100),
            symbol: symbol.map(String::from),
            ..Frame::default()
        };
        let at = Frame { inlined: vec!["carry".into()], ..frame("/lib/libm.so.6.1", 0x120, None) };
        let callers = [
            frame("/bin/sign", 0x130, Some("encode.part.0")),
            frame("/bin/sign", 0x140, Some("Key::operator[](int) [clone .cold]")),
            frame("/lib/libc.so.6", 0x150, Some("start@@GLIBC_2.34")),
        ];
        let covers = |text: &str| {
            let marks = Marks::new(&[text.parse().unwrap()]);
            let is_covered = marks.covering(&at, &callers).is_some();
            assert_eq!(marks.warnings().count(), usize::from(!is_covered));
            is_covered
        };
        for text in ["carry", "sub_100", "encode", "encode.part.0", "enc*", "Key::operator[]"] {
            assert!(covers(text), "{text}");
        }
        for text in ["start", "libm.so", "libm.so.6", "/lib/libm*", "sign+0x130", "libm*+0x120"] {
            assert!(covers(text), "{text}");
        }
        for text in ["enc", "libc.so.6", "sign", "./sign", "libm", "sign+0x120", "sign+0xg", "["] {
            assert!(!covers(text), "{text}");
        }
    }
}
