//! The runs behind a verdict or a cost: one command line, given to the original and to the hardened program.

use std::collections::BTreeSet;
use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, io};

use cfx_analyzer::{Observation, Session, Subject};
use cfx_formats::cost::Reading;
use cfx_formats::manifest::{Exercising, Invocation};
use cfx_formats::report::{Comparison, ModuleReport};
use cfx_formats::settings::{Channels, Masking, Secrets};

use super::files::named_files;
use super::files::stale_sockets::NewSockets;
use super::files::written_files::Watch;
use super::outcome::{Attempt, Outcome, compare};
use super::running::input::Input;
use super::running::pass::{self, Pass, Problem};
use super::running::usage::Usage;
use super::secrets;
use crate::pipeline::stage::{Baseline, RUNS_TO_CONFIRM, Stage, Tried};
use crate::pipeline::verdict::origins;
use crate::system::interrupt::{self, Interrupted};
use crate::system::root::Root;
use crate::terminal::failure::Failure;
use crate::terminal::progress::{self, Step};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);
/// How much longer than the original a hardened or analysed run may take.
const SLOWDOWN_ALLOWED: u32 = 30;
/// How much longer than the first verification a run of a later round may take, and the least that it gets.
const LATER_SLOWDOWN_ALLOWED: u32 = 10;
const LEAST_LATER_LIMIT: Duration = Duration::from_secs(60);
/// File times move in ticks of up to 10 ms, and a rewritten file has to get a new one.
const FILE_CLOCK_TICK: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the command {0}")]
    Failed(Problem),
    #[error("the command worked once, but cfx has to repeat it, and then it {0}")]
    NotRepeatable(Problem),
    #[error("the command works, but under the analyzer it {0}")]
    FailedUnderAnalysis(Problem),
    #[error("the secret descriptor {0} is not open for reading; redirect the secret to it")]
    ClosedDescriptor(u32),
    #[error("cannot prepare a run: {0}")]
    Io(#[from] io::Error),
    #[error(transparent)]
    Pass(#[from] pass::Error),
    #[error(transparent)]
    Analyzer(#[from] cfx_analyzer::Error),
    #[error(transparent)]
    Interrupted(#[from] Interrupted),
}

pub struct Trial<'a> {
    pub invocation: &'a Invocation,
    exercising: Option<&'a Exercising>,
    pub secrets: &'a Secrets,
    /// The user's limit.
    timeout: Option<Duration>,
    /// Those that the analysis is for.
    channels: Channels,
    first_verification: Option<Duration>,
    inputs: Vec<Input>,
    watch: Watch,
    originals: Vec<Outcome>,
}

/// The hardened files of one program.
pub struct Shipped<'a> {
    /// Absolute, and free of symbolic links.
    pub folder: &'a Path,
    pub launcher: &'a Path,
    pub modules: &'a [ModuleReport],
}

/// Runs of the original and of the hardened program in turn.
pub struct Race {
    /// The original's first. They count only if no output is different.
    pub pairs: Vec<[Usage; 2]>,
    pub output: Comparison,
    pub is_server: bool,
}

impl<'a> Trial<'a> {
    pub fn new(
        invocation: &'a Invocation,
        exercising: Option<&'a Exercising>,
        secrets: &'a Secrets,
        timeout_seconds: Option<u64>,
    ) -> Result<Self, Error> {
        let named = named_files::named_paths(invocation);
        let named = named.iter().filter_map(|path| secrets::descriptor_at(path));
        let mut inputs = Vec::new();
        for number in named.chain([0]).chain(secrets.descriptors.clone()).collect::<BTreeSet<_>>() {
            match number.try_into().map_or(Ok(None), Input::inherited)? {
                Some(input) => inputs.push(input),
                None if secrets.descriptors.contains(&number) => {
                    return Err(Error::ClosedDescriptor(number));
                }
                None => {}
            }
        }
        let timeout = timeout_seconds.map(Duration::from_secs);
        let (watch, originals) = (Watch::new(invocation), Vec::new());
        Ok(Self {
            invocation,
            exercising,
            secrets,
            timeout,
            channels: Channels::default(),
            first_verification: None,
            inputs,
            watch,
            originals,
        })
    }

    pub fn standard_input(&mut self) -> Option<&mut Input> {
        self.inputs.iter_mut().find(|input| input.number == 0)
    }

    pub fn watch(&self) -> &Watch {
        &self.watch
    }

    /// What the command has read of its standard input, unless that may be secret.
    pub fn public_input(&mut self) -> Result<Vec<u8>, Error> {
        let bytes = self.standard_input().map_or(Ok(Vec::new()), |input| input.consumed())?;
        Ok(if secrets::is_secret_input(self.secrets, &bytes) { Vec::new() } else { bytes })
    }

    pub fn baseline(&mut self, root: &Root, masking: Masking) -> Result<Baseline, Failure> {
        let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
        // Whoever names one secret is taken to know the others.
        let is_unnamed = self.secrets.names().is_empty();
        let environment = env::vars_os().filter(|_| is_unnamed);
        let environment = environment.map(|(name, value)| (text(name), text(value)));
        self.channels = masking.channels;
        Baseline::take(self, root, environment, masking.mask_everything)
    }

    /// Runs the command under the analyzer, and no more unless that fails. `shipped` says what a
    /// hardened program consists of.
    pub fn observe_once(&mut self, shipped: Option<&Shipped>) -> Result<Observation, Error> {
        let step = Step::start("Analysing the command");
        let (program, subject) = match shipped {
            Some(shipped) => (shipped.folder.join(shipped.launcher), Subject::Hardened),
            None => (self.invocation.program.clone(), Subject::Original),
        };
        let mut observation = self.analyse(&program, subject, &[])?;
        if let Some(Shipped { folder, modules, .. }) = shipped {
            origins::attribute(&mut observation, modules, folder, folder);
        }
        step.finish();
        Ok(observation)
    }

    /// Each program goes first in every other pair, so that neither gains from what the other leaves
    /// in caches. The very first run is the original's: it shows that the command works at all.
    pub fn race(&mut self, launcher: &Path, warmups: u32, runs: u32) -> Result<Race, Error> {
        let step = Step::start("Running the original and the hardened program in turn");
        let (mut pairs, mut attempts) = (Vec::new(), Vec::new());
        for round in 0..warmups + runs {
            let earlier = (round % 2 == 0).then(|| self.run_original()).transpose()?;
            let attempt = self.run(Command::new(launcher), self.slow_timeout())?;
            let hardened = attempt.as_ref().map(|outcome| outcome.witnessed.usage);
            let hardened = hardened
                .inspect_err(|it| progress::line(format_args!("The hardened program {it}")))
                .ok();
            attempts.push(attempt);
            let Some(hardened) = hardened else { break };
            let original = earlier.map_or_else(|| self.run_original(), Ok)?;
            pairs.extend((round >= warmups).then_some([original, hardened]));
        }
        step.finish();
        let is_server = self.originals.iter().any(|it| !it.witnessed.has_results);
        Ok(Race { pairs, output: self.compare_all(&attempts)?, is_server })
    }

    /// The comparison of the attempt that differs most. Runs the original at least once more.
    fn compare_all(&mut self, hardened: &[Attempt]) -> Result<Comparison, Error> {
        let step = Step::start("Comparing with the original");
        loop {
            self.run_original()?;
            let each =
                hardened.iter().map(|attempt| compare(&self.originals, attempt, &self.watch));
            let output = each.max_by_key(|it| it.different.len()).unwrap_or_default();
            if output.different.is_empty() || self.originals.len() >= RUNS_TO_CONFIRM {
                step.finish();
                return Ok(output);
            }
        }
    }

    fn analyse(
        &mut self,
        program: &Path,
        subject: Subject,
        suspects: &[String],
    ) -> Result<Observation, Error> {
        match self.observe(program, subject, suspects) {
            // A command that fails anyway, or cannot be repeated, is not the analyzer's fault.
            Err(error @ Error::FailedUnderAnalysis(_)) => self.run_original().and(Err(error)),
            result => result,
        }
    }

    fn run_original(&mut self) -> Result<Usage, Error> {
        let outcome = self
            .run(Command::new(&self.invocation.program), self.timeout.unwrap_or(DEFAULT_TIMEOUT))?;
        let is_first = self.originals.is_empty();
        let failure = if is_first { Error::Failed } else { Error::NotRepeatable };
        let outcome = outcome.map_err(failure)?;
        if is_first && outcome.witnessed.is_server && self.exercising.is_none() {
            progress::line(
                "The command left processes running, which were stopped; \
                 if it is a server, drive it with --exercise",
            );
        }
        let usage = outcome.witnessed.usage;
        self.originals.push(outcome);
        Ok(usage)
    }

    fn observe(
        &mut self,
        program: &Path,
        subject: Subject,
        suspects: &[String],
    ) -> Result<Observation, Error> {
        let scratch = tempfile::Builder::new().prefix("cfx-analysis-").tempdir()?;
        // The program may drop its privileges, and still has to reach the session.
        fs::set_permissions(scratch.path(), Permissions::from_mode(0o711))?;
        let folder = scratch.path().canonicalize()?.join("session");
        let session = Session::create(&folder, &folder, self.secrets, suspects, subject)?;
        session.prepare_for(self.channels)?;
        self.run(session.command(program), self.slow_timeout())?
            .map_err(Error::FailedUnderAnalysis)?;
        Ok(session.finish(Path::new("/"))?)
    }

    fn run(&mut self, mut command: Command, limit: Duration) -> Result<Attempt, Error> {
        let Invocation { name, arguments, working_folder, library_path, .. } = self.invocation;
        command.args(arguments.iter().map(|argument| &argument.0));
        command.current_dir(working_folder).env("PWD", working_folder);
        command.envs(library_path.iter().map(|path| ("LD_LIBRARY_PATH", path)));
        self.watch.clear_created()?;
        interrupt::sleep(FILE_CLOCK_TICK)?;
        let snapshot = self.watch.snapshot();
        let sockets = NewSockets::expect(self.invocation, self.exercising, self.secrets);
        let pass = Pass { exercising: self.exercising, limit };
        let witnessed = pass.run(&command, &name.0, &mut self.inputs);
        drop(sockets);
        let files = self.watch.written_since(&snapshot);
        match witnessed {
            Ok(witnessed) => Ok(Ok(Outcome { witnessed, files })),
            Err(pass::Error::Misbehaved(problem)) => Ok(Err(problem)),
            Err(error) => Err(error.into()),
        }
    }

    fn slow_timeout(&self) -> Duration {
        let limit = self.timeout.unwrap_or(DEFAULT_TIMEOUT).saturating_mul(SLOWDOWN_ALLOWED);
        match (self.timeout, self.first_verification) {
            (None, Some(first)) => (first * LATER_SLOWDOWN_ALLOWED).clamp(LEAST_LATER_LIMIT, limit),
            _ => limit,
        }
    }
}

impl Stage for Trial<'_> {
    type Hardened<'a> = Shipped<'a>;
    type Run = Attempt;

    fn observe_original(&mut self, suspects: &[String]) -> Result<Observation, Failure> {
        let step = Step::start("Running the original");
        self.run_original()?;
        step.finish();
        let step = Step::start("Analysing the original");
        let observation = self.analyse(&self.invocation.program, Subject::Original, suspects)?;
        step.finish();
        Ok(observation)
    }

    fn repeat_original(&mut self) -> Result<(), Failure> {
        Ok(self.run_original().map(drop)?)
    }

    fn run_hardened(&mut self, shipped: &Shipped) -> Tried<Attempt> {
        let step = Step::start("Running the hardened program");
        let launcher = shipped.folder.join(shipped.launcher);
        let attempt = self.run(Command::new(launcher), self.slow_timeout())?;
        step.finish();
        if let Err(problem) = &attempt {
            progress::line(format_args!("The hardened program {problem}"));
            return Ok(Err(self.compare(&attempt).0.different.concat()));
        }
        Ok(Ok(attempt))
    }

    fn observe_hardened(&mut self, shipped: &Shipped, _: &mut Attempt) -> Tried<Observation> {
        let Shipped { folder, launcher, modules } = shipped;
        let step = Step::start("Watching the hardened program's memory blocks");
        let started = Instant::now();
        let observed = self.observe(&folder.join(launcher), Subject::Hardened, &[]);
        self.first_verification.get_or_insert(started.elapsed());
        let mut after = match observed {
            Err(Error::FailedUnderAnalysis(problem)) => return Ok(Err(format!("it {problem}"))),
            observed => observed?,
        };
        step.finish();
        origins::attribute(&mut after, modules, folder, folder);
        Ok(Ok(after))
    }

    /// The original runs last, so any file that the command overwrites ends up as the original writes it.
    fn tidy_up(&mut self) -> Result<(), Failure> {
        self.repeat_original()
    }

    fn compare(&self, attempt: &Attempt) -> (Comparison, usize) {
        (compare(&self.originals, attempt, &self.watch), self.originals.len())
    }

    fn cost(&self, attempt: &Attempt) -> Vec<Reading> {
        let (Some(Outcome { witnessed, .. }), Ok(hardened)) = (self.originals.last(), attempt)
        else {
            return Vec::new();
        };
        Usage::readings(witnessed.usage, hardened.witnessed.usage, !witnessed.has_results)
    }
}
