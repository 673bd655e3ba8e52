//! Runs a workload in staging guests. Each pass gets a new guest, so that none sees what another left.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::Path;

use cfx_analyzer::{Observation, Session, Subject};
use cfx_formats::agent::{ANALYSIS_FOLDER, Request};
use cfx_formats::settings::Channels;
use cfx_formats::workload::Action;

use super::Error;
use super::container::Container;
use super::exercise::{Pass, Passed};
use super::file::WorkloadFile;
use super::launch::{Launcher, Loaded};
use crate::guest::{self, Agent};
use crate::hosts::{Host, HostOptions};
use crate::system::janitor::Scratch;
use crate::terminal::progress::Step;

pub struct Staging<'a> {
    pub launcher: Launcher<'a>,
}

impl<'a> Staging<'a> {
    /// `scratch` is an absolute path that need not exist yet.
    pub fn new(
        workload: &'a WorkloadFile,
        options: &HostOptions,
        scratch: &Path,
    ) -> Result<Self, Error> {
        if needs_ports_here(workload) {
            Host::open(options.connect.as_deref())?.check_ports_in_reach()?;
        }
        Ok(Self { launcher: Launcher::new(workload, options, scratch)? })
    }

    pub fn is_simulated(&self) -> bool {
        self.launcher.mode.is_simulated()
    }

    /// Runs the workload as production would.
    pub fn rehearse(&self, title: &str, container: &Container) -> Result<Passed, Error> {
        let scratch = Scratch::temporary().map_err(guest::Error::Prepare)?;
        self.pass(title, container, scratch.path(), None)
    }

    /// Runs the workload under the analyzer.
    pub fn observe(
        &self,
        title: &str,
        container: &Container,
        suspects: &[String],
        (subject, channels): (Subject, Channels),
    ) -> Result<(Passed, Observation), Error> {
        let scratch = Scratch::temporary().map_err(guest::Error::Prepare)?;
        let folder = scratch.path().join("analysis");
        let secrets = self.launcher.workload.settings.secret_sources();
        let session =
            Session::create(&folder, Path::new(ANALYSIS_FOLDER), &secrets, suspects, subject)?;
        session.prepare_for(channels)?;
        let passed = self.pass(title, container, scratch.path(), Some((&session, &folder)))?;
        Ok((passed, session.finish(&container.folder)?))
    }

    fn pass(
        &self,
        title: &str,
        container: &Container,
        scratch: &Path,
        analysis: Option<(&Session, &Path)>,
    ) -> Result<Passed, Error> {
        let Launcher { workload, host, mode, .. } = &self.launcher;
        let place = host.uri().map(|uri| format!(" on {uri}")).unwrap_or_default();
        let step =
            Step::start(format_args!("{title} in a staging guest{place} ({})", mode.label()));
        let mut loaded = self.launcher.boot(container, scratch)?;
        let local = needs_ports_here(workload).then(|| loaded.guest.handle().local_ports());
        let local = local.transpose()?;
        let ports = local.as_ref().map_or(&[][..], |local| &local.ports);
        let drive = |Loaded { agent, .. }: &mut Loaded| {
            let (session, folder) = analysis.unzip();
            if let Some(folder) = folder {
                agent.order(&Request::LoadAnalysis, |out| pack(folder, out))?;
            }
            let passed = Pass { workload, container, ports, agent, session }.run(&step)?;
            folder.into_iter().try_for_each(|folder| fetch(agent, folder))?;
            Ok(passed)
        };
        let passed = drive(&mut loaded).map_err(|error| loaded.with_console(error))?;
        step.finish();
        Ok(passed)
    }
}

/// Whether an exercise on this machine may connect to the guest.
fn needs_ports_here(workload: &WorkloadFile) -> bool {
    let mut actions = workload.settings.exercises.iter().map(|exercise| &exercise.action);
    !workload.settings.ports.is_empty()
        && actions.any(|action| matches!(action, Action::Host(_) | Action::Port(_)))
}

/// The analyzer's journal is a huge sparse file, and travels as one.
fn pack(folder: &Path, out: &mut dyn Write) -> io::Result<()> {
    let mut archive = tar::Builder::new(out);
    archive.sparse(true);
    archive.append_dir_all(".", folder)?;
    archive.finish()
}

fn fetch(agent: &mut Agent, folder: &Path) -> Result<(), Error> {
    let mut archive = tempfile::tempfile().map_err(Error::Transfer)?;
    agent.ask(&Request::FetchAnalysis, &mut archive)?;
    replace_files(archive, folder).map_err(Error::Transfer)
}

/// The workload could write to the guest's copy, so only regular files that we sent are taken back.
fn replace_files(mut archive: File, folder: &Path) -> io::Result<()> {
    archive.rewind()?;
    for entry in tar::Archive::new(io::BufReader::new(archive)).entries()? {
        let mut entry = entry?;
        let kind = entry.header().entry_type();
        let ours = folder.join(entry.path()?.file_name().unwrap_or_default());
        if (kind.is_file() || kind.is_gnu_sparse()) && ours.is_file() {
            fs::remove_file(&ours)?;
            entry.unpack(ours)?;
        }
    }
    Ok(())
}
