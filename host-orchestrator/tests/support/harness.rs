//! A scratch folder with two keys and two messages, in which to build C programs and run cfxctl.

#[path = "deadline.rs"]
mod deadline;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use cfx_formats::document::Document;
use cfx_formats::repeats::Repeats;
use cfx_formats::report::{Report, Verdict, Verification};
use tempfile::TempDir;

use self::deadline::Deadline;

pub struct Sandbox {
    _deadline: Deadline,
    folder: TempDir,
}

impl Sandbox {
    pub fn new() -> Self {
        Self::with_prefix("cfx tést ")
    }

    pub fn with_prefix(prefix: &str) -> Self {
        let folder = tempfile::Builder::new().prefix(prefix).tempdir().unwrap();
        let sandbox = Self { _deadline: Deadline::over(folder.path()), folder };
        let mut random = fastrand::Rng::with_seed(1);
        for (name, length) in [("key1", 64), ("key2", 64), ("message1", 300), ("message2", 300)] {
            sandbox.write(name, (0..length).map(|_| random.u8(..)).collect::<Vec<_>>());
        }
        sandbox
    }

    pub fn with_mixer() -> Self {
        let sandbox = Self::new();
        sandbox.compile("programs/mixer");
        sandbox
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.path(name), contents).unwrap();
    }

    pub fn listing(&self, folder: &str) -> Vec<PathBuf> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut paths: Vec<_> = entries.map(|entry| entry.unwrap().path()).collect();
        paths.sort();
        paths
    }

    /// Builds `tests/local/SOURCE.c` as `./NAME`, where NAME is the last part of SOURCE.
    pub fn compile(&self, source: &str) {
        self.compile_with("cc", source, &format!("-o {}", source.rsplit('/').next().unwrap()));
    }

    pub fn compile_with(&self, compiler: &str, source: &str, flags: &str) {
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/local/{source}.c"));
        let text = fs::read_to_string(&source).unwrap();
        let own_flags = text.lines().next().unwrap().strip_prefix("// cc:").unwrap_or_default();
        let mut command = self.command(&format!("{compiler} -O2 -Wall -Wextra -Werror"));
        command.arg(source).args(shlex::split(&format!("{own_flags} {flags}")).unwrap());
        expect_status(0, command.output().unwrap());
    }

    /// A line split as a shell would, to run in the folder. The word `cfxctl` is the one under test.
    pub fn command(&self, line: &str) -> Command {
        let words = shlex::split(line).unwrap();
        let mut command = Command::new(match words[0].as_str() {
            "cfxctl" => env!("CARGO_BIN_EXE_cfxctl").into(),
            program if program.contains('/') => self.path(program),
            program => program.into(),
        });
        // Cargo points the loader at its own folders.
        command.env_remove("LD_LIBRARY_PATH").env("CFXCTL", env!("CARGO_BIN_EXE_cfxctl"));
        command.args(&words[1..]).current_dir(self.folder.path()).stdin(Stdio::null());
        command
    }

    #[track_caller]
    pub fn run(&self, status: i32, line: &str) -> Output {
        expect_status(status, self.command(line).output().unwrap())
    }

    /// For pipes and redirections. The script finds cfxctl in `$CFXCTL`.
    #[track_caller]
    pub fn shell(&self, status: i32, script: &str) -> Output {
        expect_status(status, self.command("bash -c").arg(script).output().unwrap())
    }

    /// Hardens into `out`.
    #[track_caller]
    pub fn harden(&self, arguments: &str) -> Report {
        let printed = self.run(0, &format!("cfxctl harden --json --out out {arguments}")).stdout;
        assert_eq!(printed, self.read("out/report.json"));
        self.report()
    }

    pub fn report(&self) -> Report {
        Report::from_json(&self.read("out/report.json")).unwrap()
    }

    #[track_caller]
    pub fn verify(&self, status: i32, arguments: &str) -> Verification {
        let output = self.run(status, &format!("cfxctl verify --json out {arguments}"));
        Verification::from_json(&output.stdout).unwrap()
    }

    #[track_caller]
    pub fn assert_same_output(&self, original: &str, hardened: &str, arguments: &str) {
        let expected = self.run(0, &format!("{original} {arguments}"));
        assert!(!expected.stdout.is_empty());
        assert_eq!(self.run(0, &format!("{hardened} {arguments}")), expected);
    }
}

#[track_caller]
pub fn expect_status(status: i32, output: Output) -> Output {
    let (stdout, stderr) = (text(&output.stdout), text(&output.stderr));
    let stdout: String = stdout.chars().take(6000).collect();
    assert_eq!(output.status.code(), Some(status), "{}\n{stdout}\n{stderr}", output.status);
    output
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

/// The original is the control: it has to fail the check that the hardened program passes.
#[track_caller]
pub fn assert_protected(verification: &Verification) {
    let Verification { verdict, before, after, output, .. } = verification;
    assert_eq!(*verdict, Verdict::Protected, "{after:#?}\n{output:#?}");
    assert!(output.not_comparable.is_empty(), "{output:#?}");
    assert!(before.repeating_blocks > 0 && before.leaks(), "{before:#?}");
    let after: &Repeats = after.as_ref().unwrap();
    assert!(after.secret_stores > 0, "{after:#?}");
    assert_eq!([after.unmasked_stores, after.repeating_stores], [0, 0], "{after:#?}");
}
