//! An image that is ready to run: who runs in it, with what environment, and what a command means.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use cfx_formats::agent::{Process, User};
use cfx_formats::workload::{CommandLine, Workload};

use super::{Error, accounts};
use crate::oci::{Image, RunConfig};
use crate::system::root::Root;
use crate::system::stop_signal;

const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The kernel's own limits.
const DEEPEST_SCRIPT: usize = 5;
const LONGEST_FIRST_LINE: u64 = 256;

pub struct Container {
    pub image: Image,
    pub run: RunConfig,
    /// Where this machine can read the image's files.
    pub folder: PathBuf,
    pub root: Root,
    pub user: User,
    pub environment: BTreeMap<String, String>,
    pub stop_signal: i32,
}

/// The image's way of running, with the workload's changes.
pub fn overridden(image: &RunConfig, workload: &Workload) -> RunConfig {
    let mut run = image.clone();
    if let Some(command) = &workload.command {
        (run.entrypoint, run.cmd) = (command.words(), Vec::new());
    }
    run.cmd = workload.args.clone().unwrap_or(run.cmd);
    run.user = workload.user.clone().unwrap_or(run.user);
    if let Some(folder) = &workload.workdir {
        run.working_dir = folder.0.to_string_lossy().into_owned();
    }
    for (name, value) in &workload.env {
        let assignment = format!("{}=", name.0);
        run.env.retain(|earlier| !earlier.starts_with(&assignment));
        run.env.push(assignment + value);
    }
    run
}

impl Container {
    /// Unpacks the image into the new folder `folder`.
    pub fn new(mut image: Image, run: RunConfig, folder: PathBuf) -> Result<Self, Error> {
        let needed = run.volumes.keys().chain([&run.working_dir]);
        needed
            .into_iter()
            .try_for_each(|path| image.tree.ensure_folder(Path::new(path)))
            .and_then(|()| image.tree.materialize(&folder))
            .map_err(|cause| Error::Image { name: image.id.clone(), cause })?;
        let root = Root::new(&folder, Path::new(&run.working_dir));
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| {
            String::from_utf8_lossy(&root.read(Path::new(path)).unwrap_or_default()).into_owned()
        });
        let (user, home) = accounts::look_up(&run.user, &passwd, &group)?;
        let environment = [("PATH", USUAL_PATH), ("HOME", &home)]
            .into_iter()
            .chain(run.env.iter().filter_map(|assignment| assignment.split_once('=')))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        let stop_signal = stop_signal::number(&run.stop_signal)
            .ok_or_else(|| Error::StopSignal(run.stop_signal.clone()))?;
        Ok(Self { image, run, folder, root, user, environment, stop_signal })
    }

    /// The folders that last: those that the workload names, and those that the image declares.
    pub fn volumes(&self, workload: &Workload) -> Vec<PathBuf> {
        let declared =
            self.run.volumes.keys().map(|path| Path::new("/").join(path).components().collect());
        let mut paths = BTreeSet::<PathBuf>::from_iter(declared);
        for volume in &workload.volumes {
            match volume.keep {
                true => paths.insert(volume.path.0.clone()),
                false => paths.remove(&volume.path.0),
            };
        }
        paths.into_iter().collect()
    }

    /// The workload's own command, if it has one.
    pub fn command(&self) -> Option<CommandLine> {
        let words = [&self.run.entrypoint[..], &self.run.cmd].concat();
        (!words.is_empty()).then_some(CommandLine::Words(words))
    }

    /// Finds the program, and for a script its interpreter: the analyzer starts only ELF files.
    pub fn process(&self, command: &CommandLine) -> Result<Process, Error> {
        let mut arguments = command.words();
        let name = arguments.first().ok_or(Error::NoCommand)?;
        let search_path = self.environment.get("PATH").map_or("", String::as_str);
        let found = self.root.find_program(Path::new(name), search_path.as_ref());
        let mut executable =
            found.filter(|it| self.root.is_executable(it)).ok_or_else(|| match &arguments[..] {
                [shell, option, script] if shell == "/bin/sh" && option == "-c" => {
                    Error::NoShell(script.clone())
                }
                _ => Error::NoProgram(name.clone()),
            })?;
        for _ in 0..DEEPEST_SCRIPT {
            let Some(first_words) = self.interpreter(&executable) else { break };
            let interpreter = self.root.absolute(Path::new(&first_words[0]));
            if !self.root.is_executable(&interpreter) {
                let interpreter = first_words[0].escape_debug().to_string();
                return Err(Error::NoInterpreter { script: executable, interpreter });
            }
            arguments[0] = executable.to_string_lossy().into_owned();
            arguments.splice(..0, first_words);
            executable = interpreter;
        }
        let (environment, user) = (self.environment.clone(), self.user.clone());
        let directory = self.root.absolute(Path::new(""));
        Ok(Process { executable, arguments, environment, directory, user })
    }

    /// The one or two words of a `#!` line.
    fn interpreter(&self, file: &Path) -> Option<Vec<String>> {
        const BLANKS: [char; 2] = [' ', '\t'];
        let mut start = Vec::new();
        self.root.open(file).ok()?.take(LONGEST_FIRST_LINE).read_to_end(&mut start).ok()?;
        let start = String::from_utf8_lossy(start.strip_prefix(b"#!")?);
        let line = start.split('\n').next()?.trim_matches(BLANKS);
        Some(line.splitn(2, BLANKS).map(|word| word.trim_matches(BLANKS).to_owned()).collect())
    }
}
