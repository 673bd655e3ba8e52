//! `cfxctl enroll vm NAME --workload FILE`

use std::path::Path;
use std::time::Duration;

use super::arguments::EnrollVm;
use super::status;
use crate::fleet::deploy::{Deployment, with_console};
use crate::fleet::launch::Launch;
use crate::fleet::revision::{Revision, short};
use crate::fleet::state::files::read_document;
use crate::fleet::state::{self, GuestRecord, State};
use crate::fleet::{Error, Fleet};
use crate::hosts::{Handle, Host, HostOptions, Link, Mode};
use crate::system::interrupt;
use crate::system::janitor::Scratch;
use crate::terminal::progress::Step;
use crate::workload::file::WorkloadFile;
use crate::workload::release;

pub fn enroll(options: &EnrollVm) -> Result<(), Error> {
    let name = &options.name;
    state::check_name(name)?;
    let (workload, link) = (WorkloadFile::load(&options.workload)?, options.link.link()?);
    let adopted = match (&options.adopt, State::of_user_or_empty()?.handle_file(name)) {
        (Some(file), _) => Some(read_document::<Handle>(file)?),
        // Unless it turns out to be recorded, the database has been lost and the guest has not.
        (None, file) => {
            read_document::<Handle>(&file).ok().filter(|handle| handle.is_up().unwrap_or(false))
        }
    };

    let connect = adopted.as_ref().map_or(options.host.connect.as_deref(), Handle::uri);
    let choice = HostOptions { connect: connect.map(str::to_owned), ..options.host.clone() };
    let (host, mode) = choice.choose(&workload)?;
    let release = options.release.clone().unwrap_or_else(|| workload.default_release());
    release::require(&workload, &release)?;

    let fleet = Fleet::of_workload(&workload.path)?;
    let request = Request { name, workload: &workload, release: &release, link, adopted };
    let admitted = admit(&fleet, request, (host, mode));
    fleet.state.tidy(&workload.path);
    Ok(status::print(&status::describe(&fleet.state, vec![admitted?])?, options.json)?)
}

struct Request<'a> {
    name: &'a str,
    workload: &'a WorkloadFile,
    release: &'a Path,
    link: Option<Link>,
    adopted: Option<Handle>,
}

fn admit(
    fleet: &Fleet,
    request: Request,
    (host, mode): (Host, Mode),
) -> Result<GuestRecord, Error> {
    let Request { name, workload, release, link, adopted } = request;
    let _shared = fleet.state.share_workload(&workload.path)?;
    let _lock =
        fleet.state.try_guest(name)?.ok_or_else(|| Error::Busy(format!("the guest {name}")))?;
    if fleet.state.unfinished_rollout(&workload.path)?.is_some() {
        return Err(Error::Unfinished(workload.path.clone()));
    }
    let recorded = fleet.state.find_guest(name)?;
    if recorded.as_ref().map_or(Ok(false), |guest| guest.handle.is_up())? {
        return Err(Error::Running(name.into()));
    }
    let deployment = Deployment::prepare(fleet, Revision::publish(fleet, workload, release)?)?;
    let simulated = mode.is_simulated();
    deployment.check_origin(simulated)?;
    let launch = Launch::expected(fleet, &deployment.revision, &mode, link)?;
    let verb = if adopted.is_some() { "adopting" } else { "launching" };
    let step = Step::start(format_args!("{name}: {verb} and attesting ({})", mode.label()));
    let install = |mut handle: Handle| {
        // The operator says whether simulated evidence will do, and a file from elsewhere does not.
        handle.simulated = simulated;
        let mut guest = GuestRecord::new(name, &workload.path, handle, launch.clone());
        let installed = deployment.greet(fleet, &guest).and_then(|mut session| {
            step.finish();
            deployment.install(fleet, &mut guest, &mut session, Duration::ZERO)
        });
        installed.map_err(|error| with_console(&guest.handle, error))?;
        let (path, id) = (workload.path.display(), deployment.revision.signed.id());
        fleet.state.note(format_args!("enrolled {name} for {path} with release {}", short(&id)))?;
        Ok::<_, Error>(guest)
    };

    if let Some(handle) = adopted {
        return install(handle);
    }
    let (files, site) =
        (deployment.revision.boot_files()?, launch.site(fleet, name, (host, mode))?);
    recorded.map_or(Ok(()), |guest| guest.handle.destroy())?;
    fleet.state.forget_guest(name)?;
    let started = launch.start(fleet, name, site, files, &[]);
    let folder = Scratch::adopt(&fleet.state.guest_folder(name));
    let (started, folder) = (started?, folder?);
    let admitted =
        install(started.handle().clone()).and_then(|guest| Ok(interrupt::check().map(|()| guest)?));
    let guest = admitted.inspect_err(|_| drop(fleet.state.forget_guest(name)))?;
    folder.keep();
    started.keep();
    Ok(guest)
}
