//! Refuses what cannot work hardened and does not show in one file alone: a library that is switched
//! into FIPS mode, and a program that cannot do without its JIT compiler.
//!
//! Each check runs as soon as its evidence is there. The rewriter refuses the files that never work.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::{Path, PathBuf};

use cfx_analyzer::Observation;
use cfx_formats::profile::ModuleProfile;
use cfx_formats::report::{ModuleReport, Verdict, Verification};
use goblin::elf::Elf;
use memchr::memmem;

use super::linking::Process;
use crate::system::root::Root;

const KERNEL_SWITCH: &str = "/proc/sys/crypto/fips_enabled";

#[derive(Debug, thiserror::Error)]
pub enum Refusal {
    #[error(
        "{library} runs in FIPS mode, because {cause}. A FIPS module vouches for its own code, and the \
         translated code is not that code; turn FIPS mode off, or leave this program unhardened"
    )]
    FipsMode { library: PathBuf, cause: String },
    #[error(
        "{0} is LuaJIT, which stops when it cannot compile, and code made at run time cannot be hardened; \
         run it with -joff, here and in production"
    )]
    LuaJit(PathBuf),
    #[error(
        "{program} needs its JIT compiler: it ran code that it made at run time, which cannot be hardened, \
         and without that it differs in {difference}; switch the JIT off in its settings, or move the \
         work on secrets into a separate native program"
    )]
    NeedsJit { program: PathBuf, difference: String },
}

/// Looks up a variable of the program's environment.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// A library whose FIPS module lies dormant until something switches it on.
struct Dormant {
    /// How its file's name starts.
    name: &'static str,
    /// Text that only a build with the module holds.
    mark: &'static str,
    /// A variable that switches it on, and the values that leave it off.
    variable: Option<(&'static str, &'static [&'static str])>,
    /// A file that switches it on by existing.
    file: Option<&'static str>,
    /// Functions that run only in FIPS mode, whatever chose it.
    functions: &'static [&'static str],
}

const DORMANT: [Dormant; 3] = [
    Dormant {
        name: "libgcrypt.so",
        mark: "LIBGCRYPT_FORCE_FIPS_MODE",
        variable: Some(("LIBGCRYPT_FORCE_FIPS_MODE", &[])),
        file: Some("/etc/gcrypt/fips_enabled"),
        functions: &[],
    },
    Dormant {
        name: "libgnutls.so",
        mark: "GNUTLS_FORCE_FIPS_MODE",
        variable: Some(("GNUTLS_FORCE_FIPS_MODE", &["", "0"])),
        file: None,
        functions: &[],
    },
    Dormant {
        name: "libsoftokn3.so",
        mark: "FC_GetFunctionList",
        // Not every build reads `NSS_FIPS`. One that does then calls the functions below.
        variable: None,
        file: None,
        functions: &["FC_GetFunctionList", "FC_GetInterface"],
    },
];

pub fn before_running(
    root: &Root,
    process: &Process,
    arguments: &[impl AsRef<OsStr>],
    environment: Environment<'_>,
) -> Result<(), Refusal> {
    let program = &process.program.path;
    // Other programs that embed LuaJIT may switch the compiler off themselves, so they get their trial.
    if is_named(program, "luajit") && !arguments.iter().any(|word| word.as_ref() == "-joff") {
        let mut files = process.objects().filter_map(|object| root.read(&object.path).ok());
        if files.any(|file| !code_of(&file, &["luaJIT_setmode"]).is_empty()) {
            return Err(Refusal::LuaJit(program.clone()));
        }
    }
    process.objects().try_for_each(|object| fips_mode(root, &object.path, None, environment))
}

/// Covers the libraries that the program opened itself.
pub fn after_analysis(
    root: &Root,
    seen: &Observation,
    environment: Environment<'_>,
) -> Result<(), Refusal> {
    let mut modules = seen.profile.modules.iter();
    modules.try_for_each(|module| fips_mode(root, &module.path, Some(module), environment))
}

/// A hardened program is refused executable memory. One that falls back, as users of PCRE2 do, passes.
pub fn after_trial(
    seen: &Observation,
    hardened: &[ModuleReport],
    verification: &Verification,
) -> Result<(), Refusal> {
    let is_hardened = |program: &&PathBuf| hardened.iter().any(|module| module.path == **program);
    match seen.generated_code.iter().find(is_hardened) {
        Some(program) if verification.verdict == Verdict::Differs => Err(Refusal::NeedsJit {
            program: program.clone(),
            difference: verification.output.different.join(", "),
        }),
        _ => Ok(()),
    }
}

fn fips_mode(
    root: &Root,
    library: &Path,
    profile: Option<&ModuleProfile>,
    environment: Environment<'_>,
) -> Result<(), Refusal> {
    let file = root.read(library).unwrap_or_default();
    if let Some(cause) = go_fips_switch(&file, environment) {
        return Err(Refusal::FipsMode { library: library.into(), cause });
    }
    let holds = |kind: &&Dormant| {
        is_named(library, kind.name) && memmem::find(&file, kind.mark.as_bytes()).is_some()
    };
    let Some(kind) = DORMANT.iter().find(holds) else { return Ok(()) };
    let has_run =
        |code: Range<u64>| profile.is_some_and(|it| it.sites.range(code).next().is_some());
    let is_set = |(name, off): &(&str, &[&str])| {
        environment(name).is_some_and(|value| !off.contains(&value.as_str()))
    };
    let cause = if let Some((name, _)) = kind.variable.filter(is_set) {
        format!("{name} is set")
    } else if let Some(file) = kind.file.filter(|file| root.canonical(Path::new(file)).is_ok()) {
        format!("{file} exists")
    } else if root.settings(Path::new(KERNEL_SWITCH)) == ["1"] {
        format!("{KERNEL_SWITCH} is 1")
    } else if code_of(&file, kind.functions).into_iter().any(has_run) {
        "the program or its database selects it".into()
    } else {
        return Ok(());
    };
    Err(Refusal::FipsMode { library: library.into(), cause })
}

/// Go has had a FIPS module in every program since 1.24. The last setting counts, and a build may have one.
fn go_fips_switch(file: &[u8], environment: Environment<'_>) -> Option<String> {
    const BUILT_IN: &[u8] = b"\nbuild\tDefaultGODEBUG=";
    memmem::find(file, b"go fips object v1\n")?;
    let line = memmem::find(file, BUILT_IN)
        .and_then(|at| file[at + BUILT_IN.len()..].split(|byte| *byte == b'\n').next());
    let built_in = line.map(|line| String::from_utf8_lossy(line).into_owned());
    let lists = [("GODEBUG has", environment("GODEBUG")), ("it was built with", built_in)];
    let (source, value) = lists.iter().find_map(|(source, list)| {
        Some((source, list.as_ref()?.rsplit(',').find_map(|it| it.strip_prefix("fips140="))?))
    })?;
    (!["", "off"].contains(&value)).then(|| format!("{source} fips140={value}"))
}

fn is_named(path: &Path, start: &str) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
}

/// Where those of the `functions` are that the ELF file exports.
fn code_of(file: &[u8], functions: &[&str]) -> Vec<Range<u64>> {
    let Ok(elf) = Elf::parse(file) else { return Vec::new() };
    let is_wanted = |name| elf.dynstrtab.get_at(name).is_some_and(|name| functions.contains(&name));
    let symbols = elf.dynsyms.iter().filter(|it| it.st_shndx != 0 && is_wanted(it.st_name));
    symbols.map(|it| it.st_value..it.st_value.saturating_add(it.st_size)).collect()
}
