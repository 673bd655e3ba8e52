//! The folder from which programs run under analysis.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::mem::offset_of;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use cfx_formats::settings::{Channels, Secrets};
use cfx_journal::CODE_CACHE_BASE;
use cfx_journal::records::Header;

use crate::{Error, Observation, journal_file};

const DYNAMORIO: &str = "libdynamorio.so";
const CLIENT: &str = "libcfx_client.so";

/// DynamoRIO keeps paths in buffers of 512 bytes.
pub(crate) const LONGEST_FOLDER: usize = 480;

const DYNAMORIO_OPTIONS: &str = concat!(
    "-code_api -disable_rseq -no_enable_reset -stderr_mask 0xc",
    // The client sees each block once, as a straight run of instructions.
    " -disable_traces -max_elide_jmp 0 -max_elide_call 0",
    " -no_vm_base_near_app",
);

/// What is being run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Subject {
    Original,
    /// A launcher that cfx made. Its profile lists only the instructions that met secrets.
    Hardened,
}

/// How to start a program: exec `executable` with the program's own arguments, and these variables
/// added to its environment.
#[derive(Clone, Debug)]
pub struct Launch {
    pub executable: PathBuf,
    pub environment: Vec<(OsString, OsString)>,
}

/// A folder with DynamoRIO, the client and the journal of any number of commands. These are plain
/// files that every user may use, so the folder can be bind-mounted into a container.
#[derive(Clone, Debug)]
pub struct Session {
    journal: PathBuf,
    dynamorio: PathBuf,
    options: OsString,
    source_names: Vec<String>,
}

impl Session {
    /// Fills `folder`, creating it if need be. The program will find it at `seen_as`.
    ///
    /// `suspects` are variables that stay public: the observation only says which of them were read.
    pub fn create(
        folder: &Path,
        seen_as: &Path,
        secrets: &Secrets,
        suspects: &[String],
        subject: Subject,
    ) -> Result<Self, Error> {
        let options = options(seen_as).ok_or_else(|| Error::UnusableFolder(seen_as.into()))?;
        let sources = journal_file::sources(secrets, suspects)?;
        fs::create_dir_all(folder).map_err(Error::at(folder))?;
        set_mode(folder, 0o755)?;
        for (name, bytes) in [
            (DYNAMORIO, &include_bytes!(env!("CFX_DYNAMORIO"))[..]),
            (CLIENT, include_bytes!(env!("CFX_CLIENT"))),
        ] {
            let path = folder.join(name);
            write_executable(&path, bytes).map_err(Error::at(&path))?;
            set_mode(&path, 0o755)?;
        }
        let journal = folder.join(cfx_journal::FILE_NAME);
        journal_file::create(&journal, &sources, secrets.randomness, subject)
            .map_err(Error::at(&journal))?;
        set_mode(&journal, 0o666)?;
        let source_names = secrets.names();
        Ok(Self { journal, dynamorio: seen_as.join(DYNAMORIO), options, source_names })
    }

    /// Makes the commands run on the interpreter of rules alone, which is several times slower. The
    /// results must be the same. Call it before the first command starts.
    pub fn use_reference(&self) -> Result<(), Error> {
        self.set(offset_of!(Header, reference))
    }

    /// Shows the commands only code that these channels can be closed in. Call it before the first one starts.
    pub fn prepare_for(&self, channels: Channels) -> Result<(), Error> {
        if channels.allow_avx512() { Ok(()) } else { self.set(offset_of!(Header, hides_avx512)) }
    }

    fn set(&self, option: usize) -> Result<(), Error> {
        journal_file::set(&self.journal, option).map_err(Error::at(&self.journal))
    }

    /// `program` is the path of an ELF file. It is not looked up in `PATH`.
    pub fn launch(&self, program: &Path) -> Launch {
        let environment = vec![
            ("DYNAMORIO_EXE_PATH".into(), program.into()),
            ("DYNAMORIO_OPTIONS".into(), self.options.clone()),
        ];
        Launch { executable: self.dynamorio.clone(), environment }
    }

    /// [`Self::launch`] as a command that is ready for its arguments.
    pub fn command(&self, program: &Path) -> Command {
        let Launch { executable, environment } = self.launch(program);
        let mut command = Command::new(executable);
        command.arg0(program).envs(environment);
        command
    }

    /// What every process has done so far. `root` is where we find the program's `/`.
    pub fn finish(self, root: &Path) -> Result<Observation, Error> {
        let words = journal_file::read(&self.journal)?;
        let journal = cfx_journal::Journal::open(&words).ok_or_else(journal_file::damaged)?;
        Observation::from_journal(journal, &self.source_names, root)
    }
}

fn options(folder: &Path) -> Option<OsString> {
    let bytes = folder.as_os_str().as_encoded_bytes();
    if folder.is_relative() || bytes.len() >= LONGEST_FOLDER || bytes.contains(&b';') {
        return None;
    }
    // DynamoRIO knows three kinds of quotes and no escapes.
    let quote = char::from(*b"\"'`".iter().find(|quote| !bytes.contains(quote))?);
    let mut options = OsString::from(format!(
        "{DYNAMORIO_OPTIONS} -vm_base {CODE_CACHE_BASE:#x} -client_lib {quote}"
    ));
    options.push(folder.join(CLIENT));
    options.push(format!(";0;{quote}"));
    Some(options)
}

/// A file cannot be executed while it is open for writing, and a child that another thread forks
/// meanwhile keeps it open until its own `exec`. The lock lasts as long as any such copy.
fn write_executable(path: &Path, bytes: &[u8]) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(bytes)?;
    file.lock()?;
    drop(file);
    File::open(path)?.lock_shared()
}

fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).map_err(Error::at(path))
}
