//! Recognizes code that cannot work once it is translated, whatever it is asked to do.
//!
//! These marks only save the wait for an analysis, except for FIPS modules: their checks read the
//! original bytes, and so would pass.

use memchr::memmem;

use super::module::Module;
use crate::Error;

/// The start of a symbol that the runtime defines. Each of these makes code even to interpret.
const JIT_SYMBOLS: [(&str, &str); 6] = [
    ("JLI_Launch", "Java"),
    ("gHotSpotVMStructs", "Java"),
    ("J9_CreateJavaVM", "Java"),
    ("_ZN2v87Isolate10Initialize", "V8 (Node.js)"),
    ("coreclr_initialize", ".NET"),
    ("hostfxr_main", ".NET"),
];

/// Only the FIPS builds of these libraries define them, and those test themselves whenever loaded.
const FIPS_SYMBOLS: [(&str, &str); 3] = [
    ("BORINGSSL_bcm_text_hash", BORINGCRYPTO),
    ("BORINGSSL_integrity_test", BORINGCRYPTO),
    ("wolfCrypt_GetCoreHash_fips", "wolfCrypt FIPS"),
];
const BORINGCRYPTO: &str = "the FIPS build of BoringSSL or AWS-LC";

pub fn refusal(module: &Module<'_>) -> Option<Error> {
    let marked = |marks: &[(&str, &'static str)]| {
        let mark_of = |name: &str| marks.iter().find(|(start, _)| name.starts_with(start));
        defined_symbols(module).find_map(mark_of).map(|(_, what)| *what)
    };
    if let Some(runtime) = marked(&JIT_SYMBOLS) {
        Some(Error::NeedsJit(runtime))
    } else if has_string(module, "hostfxr_main_startupinfo") {
        // The program that users start only looks the runtime up.
        Some(Error::NeedsJit(".NET"))
    } else if let Some(library) = marked(&FIPS_SYMBOLS) {
        Some(Error::FipsModule(library))
    } else if has_string(module, "FIPS integrity test") {
        Some(Error::FipsModule("a cryptographic library's FIPS build"))
    } else if has_string(module, "module-mac")
        && defined_symbols(module).any(|name| name == "OSSL_provider_init")
    {
        Some(Error::FipsModule("OpenSSL's FIPS provider"))
    } else {
        None
    }
}

fn defined_symbols<'a>(module: &Module<'a>) -> impl Iterator<Item = &'a str> {
    let defined = module.symbols().filter(|(symbol, _)| symbol.st_shndx != 0);
    defined.map(|(_, name)| name)
}

/// Whether `text` is a whole C string in the file.
fn has_string(module: &Module<'_>, text: &str) -> bool {
    let string = format!("\0{text}\0");
    memmem::find(&module.file[..module.loaded_length()], string.as_bytes()).is_some()
}

pub fn is_launcher(module: &Module<'_>) -> bool {
    let last = module.segments().last().and_then(|segment| module.bytes_at(segment.p_vaddr));
    last.is_some_and(|content| content.ends_with(&cfx_abi::manifest::MAGIC.to_le_bytes()))
}
