//! `cfxctl enroll vm NAME --workload FILE`

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use cfx_formats::document::Document;

use super::arguments::EnrollVm;
use super::status;
use crate::fleet::deploy::{Deployment, with_console};
use crate::fleet::launch::Launch;
use crate::fleet::revision::Revision;
use crate::fleet::state::{self, GuestRecord, Observation, State};
use crate::fleet::{Error, Fleet};
use crate::hosts::{Handle, HostOptions};
use crate::system::interrupt;
use crate::system::janitor::Scratch;
use crate::terminal::progress::Step;
use crate::workload::file::WorkloadFile;
use crate::workload::release;

pub fn enroll(options: &EnrollVm) -> Result<(), Error> {
    let name = &options.name;
    state::check_name(name)?;
    let workload = WorkloadFile::load(&options.workload)?;
    let adopted = match (&options.adopt, State::of_user_or_empty()?.handle_file(name)) {
        (Some(file), _) => Some(read_handle(file)?),
        // Unless it turns out to be recorded, the database has been lost and the guest has not.
        (None, file) => read_handle(&file).ok().filter(|handle| handle.is_up().unwrap_or(false)),
    };

    let connect = adopted.as_ref().map_or(options.host.connect.as_deref(), Handle::uri);
    let choice = HostOptions { connect: connect.map(str::to_owned), ..options.host.clone() };
    let (host, mode) = choice.choose(&workload)?;
    let release = options.release.clone().unwrap_or_else(|| workload.default_release());
    release::require(&workload, &release)?;

    let fleet = Fleet::of_user()?;
    let _shared = fleet.state.share_workload(&workload.path)?;
    let _lock =
        fleet.state.try_guest(name)?.ok_or_else(|| Error::Busy(format!("the guest {name}")))?;
    if fleet.state.unfinished_rollout(&workload.path)?.is_some() {
        return Err(Error::Unfinished(workload.path));
    }
    let recorded = fleet.state.find_guest(name)?;
    if recorded.as_ref().map_or(Ok(false), |guest| guest.handle.is_up())? {
        return Err(Error::Running(name.clone()));
    }
    let deployment = Deployment::prepare(&fleet, Revision::publish(&fleet, &workload, &release)?)?;
    deployment.check_origin(mode.is_simulated())?;
    let launch = Launch::expected(&fleet, &deployment.revision, &mode)?;
    let record = |mut handle: Handle| {
        // The operator says whether simulated evidence will do, and a file from elsewhere does not.
        handle.simulated = mode.is_simulated();
        let (name, workload, launch) = (name.clone(), workload.path.clone(), launch.clone());
        GuestRecord {
            name,
            workload,
            revision: None,
            handle,
            launch,
            observed: Observation::starting(),
        }
    };
    let admit = |mut guest: GuestRecord, step: Step| {
        let installed = deployment.greet(&guest).and_then(|session| {
            step.finish();
            deployment.install(&mut guest, session, Duration::ZERO)
        });
        installed.map_err(|error| with_console(&guest.handle, error))?;
        Ok::<_, Error>(guest)
    };

    let verb = if adopted.is_some() { "adopting" } else { "launching" };
    let step = Step::start(format_args!("{name}: {verb} and attesting ({})", mode.label()));
    let guest = match adopted {
        Some(handle) => admit(record(handle), step)?,
        None => {
            recorded.map_or(Ok(()), |guest| guest.handle.destroy())?;
            fleet.state.forget_guest(name)?;
            let files = deployment.revision.boot_files()?;
            let started = launch.start(&fleet, name, (&host, &mode), files, &[]);
            let folder = Scratch::adopt(&fleet.state.guest_folder(name));
            let (started, folder) = (started?, folder?);
            let admitted = admit(record(started.handle().clone()), step);
            let admitted = admitted.and_then(|guest| Ok(interrupt::check().map(|()| guest)?));
            let guest = admitted.inspect_err(|_| drop(fleet.state.forget_guest(name)))?;
            folder.keep();
            started.keep();
            guest
        }
    };
    Ok(status::print(&status::describe(&fleet.state, vec![guest])?, options.json)?)
}

fn read_handle(file: &Path) -> Result<Handle, Error> {
    Ok(Handle::from_reader(File::open(file).map_err(Error::at(file))?)?)
}
