//! Builds the C programs in `programs/` and runs them under the analyzer.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Mutex;

use cfx_analyzer::{Observation, Session, Subject};
use cfx_formats::dependence::Dependence;
use cfx_formats::exposure::Exposure;
use cfx_formats::profile::{ModuleProfile, Site};
use cfx_formats::repeats::RepeatSite;
use cfx_formats::settings::Secrets;
use goblin::elf::Elf;
use tempfile::TempDir;

/// The file `key` in every run's folder. No byte is zero.
pub const KEY: &[u8; 64] = b"kq3VZr8pXw1LmB7tYc5NhD2sGf9JaE4uRo6TiK0xWn+Hb/MdSvCgPeUlAzFyOjQI";

/// Ends a program that spins.
const CPU_SECONDS: u64 = 30;

/// Builds `programs/NAME.c`, once for each compiler command.
pub fn build_with(name: &str, compiler: &str) -> PathBuf {
    static BUILT: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let program = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name} {compiler}"));
    let mut built = BUILT.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    if !built.contains(&program) {
        let mut words = compiler.split(' ');
        let status = Command::new(words.next().unwrap())
            .args(["-O1", "-Wall", "-Werror", "-pthread", "-D_GNU_SOURCE", "-I"])
            .arg(root.join("../include"))
            .arg(root.join(format!("tests/analysis/programs/{name}.c")))
            .args(words)
            .arg("-o")
            .arg(&program)
            .status();
        assert!(status.unwrap().success());
        built.push(program.clone());
    }
    program.canonicalize().unwrap()
}

pub struct Run {
    pub program: PathBuf,
    pub folder: TempDir,
    pub secrets: Secrets,
    pub suspects: Vec<String>,
    pub subject: Subject,
    pub is_reference: bool,
}

impl Run {
    pub fn of(name: &str) -> Self {
        Self::of_file(build_with(name, "cc"))
    }

    pub fn of_file(program: PathBuf) -> Self {
        let folder = tempfile::Builder::new().prefix("it's a \"run\" ").tempdir().unwrap();
        let key = folder.path().join("key");
        fs::write(&key, KEY).unwrap();
        let secrets = Secrets { files: vec![key], ..Secrets::default() };
        Self {
            program,
            folder,
            secrets,
            suspects: Vec::new(),
            subject: Subject::Original,
            is_reference: false,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn session(&self) -> Session {
        let folder = self.path("session");
        let session =
            Session::create(&folder, &folder, &self.secrets, &self.suspects, self.subject).unwrap();
        if self.is_reference {
            session.use_reference().unwrap();
        }
        session
    }

    pub fn command(&self, session: &Session, arguments: &[&str]) -> Command {
        let mut command = session.command(&self.program);
        let limit = libc::rlimit { rlim_cur: CPU_SECONDS, rlim_max: CPU_SECONDS };
        // SAFETY: the child makes one system call, with a valid pointer.
        unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_CPU, &limit))) };
        command.args(arguments).current_dir(self.folder.path());
        command
    }

    /// The program must succeed, and the analyzer must print nothing.
    pub fn observe(&self, arguments: &[&str]) -> Seen {
        let session = self.session();
        let output = self.command(&session, arguments).output().unwrap();
        let seen = self.finish(session, output);
        assert!(seen.output.status.success() && seen.output.stderr.is_empty(), "{:?}", seen.output);
        seen
    }

    pub fn finish(&self, session: Session, output: Output) -> Seen {
        let observation = session.finish(Path::new("/")).unwrap();
        let file = fs::read(&self.program).unwrap();
        let elf = Elf::parse(&file).unwrap();
        let labels = (elf.syms.iter())
            .map(|symbol| (elf.strtab[symbol.st_name].to_owned(), symbol.st_value))
            .collect();
        let functions = (elf.syms.iter().filter(|symbol| symbol.is_function()))
            .map(|it| (it.st_value..it.st_value + it.st_size, elf.strtab[it.st_name].to_owned()))
            .collect();
        Seen { observation, output, program: self.program.clone(), labels, functions }
    }
}

pub struct Seen {
    pub observation: Observation,
    pub output: Output,
    program: PathBuf,
    labels: BTreeMap<String, u64>,
    functions: Vec<(Range<u64>, String)>,
}

impl Seen {
    /// The program's own.
    pub fn profile(&self) -> &ModuleProfile {
        self.observation.profile.modules.iter().find(|module| module.path == self.program).unwrap()
    }

    pub fn dependence(&self, label: &str) -> Dependence {
        self.profile().dependences[&self.labels[label]]
    }

    pub fn exposure(&self, label: &str) -> &Exposure {
        let mut sites = self.observation.exposures.sites.iter();
        sites.find(|it| it.module == self.program && it.address == self.labels[label]).expect(label)
    }

    /// The address itself where there is no label.
    pub fn label_at(&self, address: u64) -> String {
        let label = self.labels.iter().find(|(_, at)| **at == address);
        label.map_or_else(|| format!("{address:#x}"), |(name, _)| name.clone())
    }

    pub fn function_at(&self, address: u64) -> &str {
        self.functions.iter().find(|(code, _)| code.contains(&address)).map_or("?", |it| &it.1)
    }

    fn site_at(&self, address: u64) -> Option<Site> {
        let modules = &self.observation.profile.modules;
        modules.iter().find(|module| module.path == self.program)?.sites.get(&address).copied()
    }

    pub fn address(&self, label: &str) -> u64 {
        self.labels[label]
    }

    /// What the instruction at a label did.
    pub fn site(&self, label: &str) -> Site {
        self.site_at(self.labels[label]).unwrap_or_default()
    }

    pub fn repeats_at(&self, label: &str) -> u64 {
        self.sum_at(label, |site| site.repeating_stores)
    }

    pub fn unmasked_at(&self, label: &str) -> u64 {
        self.sum_at(label, |site| site.unmasked_stores)
    }

    fn sum_at(&self, label: &str, count: fn(&RepeatSite) -> u64) -> u64 {
        let sites = self.observation.repeats.sites.iter();
        let here = sites.filter(|it| it.module == self.program && it.address == self.labels[label]);
        here.map(count).sum()
    }

    /// Checks the program's `SECRET` and `PUBLIC` probes, of which `count` must have run.
    #[track_caller]
    pub fn assert_probes(&self, count: usize) {
        let (mut ran, mut wrong) = (0, Vec::new());
        for (label, &address) in &self.labels {
            let ["probe", expected, line, _] = label.split('_').collect::<Vec<_>>()[..] else {
                continue;
            };
            let Some(site) = self.site_at(address) else { continue };
            ran += 1;
            if site.secret_loads != if expected == "secret" { site.executions } else { 0 } {
                wrong.push(format!("line {line} is not always {expected}"));
            }
        }
        assert_eq!((ran, wrong), (count, Vec::new()));
    }
}
