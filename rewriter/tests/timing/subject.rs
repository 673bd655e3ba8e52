//! Builds a static program, makes up its profile and hardens it.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_abi::cpuid::Features;
use cfx_abi::drift::{COUNTS_END, Event, MAGIC, SLOTS_END, SLOTS_START};
use cfx_formats::closing::Closing;
use cfx_formats::dependence::{Dependence, SecretBranch};
use cfx_formats::profile::{ModuleProfile, Site, sha256_hex};
use cfx_formats::settings::Masking;
use cfx_rewriter::{LauncherModule, LauncherSpec, launcher, rewrite};
use goblin::elf::Elf;
use iced_x86::{Decoder, DecoderOptions, Mnemonic};
use tempfile::TempDir;

pub struct Subject {
    folder: TempDir,
}

pub struct Hardened {
    folder: PathBuf,
    closings: Vec<Closing>,
}

impl Subject {
    pub fn build(source: &str, command: &str) -> Self {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        fs::write(folder.path().join("program.c"), source).unwrap();
        shell(folder.path(), &format!("{command} program.c -o program"));
        Self { folder }
    }

    pub fn run_original(&self, case: &str) -> String {
        shell(self.folder.path(), &format!("./program {case}"))
    }

    /// `longest_loop` answers for each branch in the subject, with `None` for a public one.
    pub fn harden(
        &self,
        masking: &Masking,
        mut longest_loop: impl FnMut() -> Option<u64>,
    ) -> Hardened {
        let (folder, original) = (self.folder.path(), self.folder.path().join("program"));
        let file = fs::read(&original).unwrap();
        let elf = Elf::parse(&file).unwrap();
        let mut profile = ModuleProfile { sha256: sha256_hex(&file), ..ModuleProfile::default() };
        for section in elf.section_headers.iter().filter(|section| section.is_executable()) {
            let is_subject = &elf.shdr_strtab[section.sh_name] == "subject";
            let code = &file[section.file_range().unwrap()];
            for instruction in Decoder::with_ip(64, code, section.sh_addr, DecoderOptions::NONE) {
                profile
                    .sites
                    .insert(instruction.ip(), Site { executions: 1000, ..Site::default() });
                let longest =
                    (is_subject && instruction.is_jcc_short_or_near()).then(&mut longest_loop);
                let branch = longest.flatten().map(|longest| SecretBranch {
                    longest_taken: longest,
                    longest_not_taken: longest,
                    ..SecretBranch::default()
                });
                let divides =
                    is_subject && matches!(instruction.mnemonic(), Mnemonic::Div | Mnemonic::Idiv);
                let dependence =
                    Dependence { branch, slow_operands: divides.into(), ..Dependence::default() };
                profile.dependences.insert(instruction.ip(), dependence);
            }
        }
        let hardened = rewrite(&file, Some(&profile), masking).unwrap();
        fs::write(folder.join("module"), hardened.elf).unwrap();
        let spec = LauncherSpec {
            store: folder.into(),
            program: 0,
            drift_log: Some(folder.join("drift.log")),
            interpreter: None,
            sources: Default::default(),
            cpu_features: Features::of_this_processor().0,
            modules: vec![LauncherModule {
                original_paths: vec![original],
                file_name: "module".into(),
                launcher: None,
            }],
        };
        // Another test's child could keep a file that this process wrote open, and so unable to run.
        fs::write(folder.join("launcher"), launcher(&spec).unwrap()).unwrap();
        shell(folder, "install launcher hardened");
        Hardened { folder: folder.into(), closings: hardened.statistics.closings }
    }
}

impl Hardened {
    pub fn run(&self, case: &str) -> String {
        let mut log = MAGIC.to_le_bytes().to_vec();
        log.resize(COUNTS_END, 0);
        fs::write(self.folder.join("drift.log"), log).unwrap();
        shell(&self.folder, &format!("./hardened {case}"))
    }

    /// That of the last run.
    pub fn drift(&self) -> Vec<u32> {
        let log = fs::read(self.folder.join("drift.log")).unwrap();
        let words =
            log[SLOTS_START..SLOTS_END].as_chunks().0.iter().copied().map(u64::from_le_bytes);
        words
            .filter_map(Event::from_word)
            .filter(|it| it.is_deviation)
            .map(|it| it.address)
            .collect()
    }

    pub fn closed_by(&self, method: &str) -> usize {
        self.closings.iter().filter(|it| it.is_closed && it.detail.contains(method)).count()
    }
}

/// A command that fails leaves a copy of its folder.
fn shell(folder: &Path, line: &str) -> String {
    let script =
        format!("ulimit -t 60; {line} || {{ echo status $?; cp -r . \"$PWD.failed\"; exit 1; }}");
    let output = Command::new("sh").args(["-c", &script]).current_dir(folder).output().unwrap();
    assert!(output.status.success(), "{line} in {}.failed: {output:?}", folder.display());
    String::from_utf8(output.stdout).unwrap()
}
