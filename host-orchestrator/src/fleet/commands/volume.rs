//! `cfxctl volume list`, `backup`, `restore` and `delete`

use std::fs;
use std::io;
use std::path::Path;

use cfx_formats::document::Document;
use cfx_formats::production::Command;
use cfx_formats::volume::{ListedVolume, VolumeList, disk_mib};
use serde::{Deserialize, Serialize};

use super::arguments::Volume;
use crate::fleet::state::{self, State, VolumeRecord, files};
use crate::fleet::{Error, Fleet, volumes};
use crate::hosts::Host;
use crate::system::janitor::Scratch;
use crate::terminal;
use crate::terminal::progress::Step;

/// `backup.json`. Beside it is `SERIAL.img` for each volume.
#[derive(Serialize, Deserialize)]
struct Backup {
    volumes: Vec<VolumeRecord>,
}

impl Document for Backup {
    const KIND: &'static str = "backup";
    const VERSION: u32 = 1;
}

const BACKUP: &str = "backup.json";

pub fn run(command: &Volume) -> Result<(), Error> {
    let (done, output, volumes) = match command {
        Volume::List(output) => ("", output, State::of_user_or_empty()?.volumes(None)?),
        Volume::Backup { name, out, output } => (", backed up", output, backup(name, out)?),
        Volume::Restore { name, from, connect, output } => {
            (", restored", output, restore(name, from, connect.as_deref())?)
        }
        Volume::Delete { name, path, forget, output } => (
            if *forget { ", forgotten" } else { ", deleted" },
            output,
            vec![delete(name, path, *forget)?],
        ),
    };
    let list = |volume: VolumeRecord| {
        let host = volume.host().map(str::to_owned);
        let VolumeRecord { guest, path, size_mib, simulated, .. } = volume;
        ListedVolume { guest, path, size_mib, host, simulated }
    };
    let volumes = Vec::from_iter(volumes.into_iter().map(list));
    let line = |ListedVolume { guest, path, size_mib, host, simulated }: &ListedVolume| {
        let host = host.as_ref().map(|uri| format!(", on {uri}")).unwrap_or_default();
        let label = terminal::simulation_label(*simulated);
        format!("{guest}: {}, {size_mib} MiB{host}{done}{label}\n", path.display())
    };
    let text = if volumes.is_empty() {
        "No volumes.\n".into()
    } else {
        volumes.iter().map(line).collect::<String>()
    };
    Ok(terminal::print(&VolumeList { volumes }, &text, output.json)?)
}

fn volumes_of(state: &State, name: &str) -> Result<Vec<VolumeRecord>, Error> {
    state::check_name(name)?;
    let volumes = state.volumes(Some(name))?;
    if volumes.is_empty() {
        return Err(Error::Unfit(format!("{name} has no volume; `cfxctl volume list` lists them")));
    }
    Ok(volumes)
}

/// The guest's record, unless nothing of that name can be using a volume.
fn running(state: &State, name: &str) -> Result<Option<state::GuestRecord>, Error> {
    match state.find_guest(name)? {
        Some(guest) => Ok(guest.handle.is_up()?.then_some(guest)),
        None if state.handle_file(name).exists() => Err(Error::Strays(vec![name.into()])),
        None => Ok(None),
    }
}

/// It never replaces an earlier backup, which may be the only good one.
fn backup(name: &str, out: &Path) -> Result<Vec<VolumeRecord>, Error> {
    if volumes_of(&State::of_user_or_empty()?, name)?.iter().any(|it| it.claimed_for.is_some()) {
        return Err(Error::Unfit(format!(
            "{name} is a pod, whose data only its cluster has; take a snapshot of its claim, and keep a \
             copy of this state's volumes/"
        )));
    }
    let out = std::path::absolute(out)
        .map_err(Error::at(out))?
        .components()
        .collect::<std::path::PathBuf>();
    if !files::entries(&out)?.is_empty() {
        return Err(Error::Unfit(format!("{} is not empty; name a new folder", out.display())));
    }
    let (fleet, parent) = (Fleet::of_user()?, out.with_file_name(""));
    fs::create_dir_all(&parent).map_err(Error::at(&parent))?;
    let draft = Scratch::adopt(&files::draft_folder(&parent)?)?;
    let _lock = fleet.state.wait_for_guest(name)?;
    let volumes = volumes_of(&fleet.state, name)?;

    let step = Step::start(format_args!("{name}: copying its volumes"));
    let mut session = running(&fleet.state, name)?.map(|guest| fleet.reach(&guest)).transpose()?;
    session.iter_mut().try_for_each(|it| it.order(&Command::Freeze, io::empty()))?;
    for volume in &volumes {
        fleet.state.storage(volume).copy_to(&draft.path().join(image_name(volume)))?;
    }
    // If the session has lasted, then so has the freeze.
    session.map(|mut session| session.condition()).transpose()?;
    step.finish();
    let backup = Backup { volumes };
    files::write(&draft.path().join(BACKUP), &backup.to_json()?)?;
    files::rename(draft.path(), &out)?;
    fleet.state.note(format_args!("backed up the volumes of {name} to {}", out.display()))?;
    Ok(backup.volumes)
}

fn image_name(volume: &VolumeRecord) -> String {
    format!("{}.img", volume.serial)
}

fn restore(name: &str, from: &Path, connect: Option<&str>) -> Result<Vec<VolumeRecord>, Error> {
    state::check_name(name)?;
    let (backup, fleet) = (files::read_document::<Backup>(&from.join(BACKUP))?, Fleet::of_user()?);
    let _lock = fleet.state.wait_for_guest(name)?;
    let (present, pool) = (fleet.state.volumes(Some(name))?, Host::open(connect)?.pool()?);
    let image = |volume: &VolumeRecord| from.join(image_name(volume));
    for volume in &backup.volumes {
        if present.iter().any(|it| it.path == volume.path) {
            let problem =
                "exists, and no restore replaces one; delete it, or restore under another name"
                    .into();
            return Err(Error::Volume { guest: name.into(), path: volume.path.clone(), problem });
        }
        volumes::key(&fleet, volume)?;
        let bytes = fs::metadata(image(volume)).map_err(Error::at(&image(volume)))?.len();
        if bytes < disk_mib(volume.size_mib) << 20 {
            return Err(Error::Unfit(format!("{} is cut short", image(volume).display())));
        }
    }
    let step = Step::start(format_args!("{name}: restoring its volumes"));
    let restore = |old: &VolumeRecord| {
        let (guest, serial, pool) = (name.into(), volumes::new_serial()?, pool.clone());
        let new = VolumeRecord { guest, serial, pool, ..old.clone() };
        fleet.state.add_volume(&new, |storage| storage.fill_from(&image(old))).map(|()| new)
    };
    let restored = backup.volumes.iter().map(restore).collect::<Result<_, Error>>()?;
    step.finish();
    fleet.state.note(format_args!("restored the volumes of {name} from {}", from.display()))?;
    Ok(restored)
}

fn delete(name: &str, path: &Path, forget: bool) -> Result<VolumeRecord, Error> {
    volumes_of(&State::of_user_or_empty()?, name)?;
    let state = State::of_user()?;
    let _lock = state.wait_for_guest(name)?;
    let refuse = |problem: String| Error::Volume { guest: name.into(), path: path.into(), problem };
    let volume = volumes_of(&state, name)?.into_iter().find(|it| it.path == path);
    let volume =
        volume.ok_or_else(|| refuse("does not exist; `cfxctl volume list` lists them".into()))?;
    // A guest that is only down would be relaunched with an empty one.
    let is_used = match state.find_guest(name)? {
        Some(guest) => guest.launch.shape.volumes.iter().any(|(used, _)| used == path),
        None => running(&state, name)?.is_some(),
    };
    if is_used {
        return Err(refuse(match volume.claimed_for {
            Some(_) => "is in use; first scale its StatefulSet down".into(),
            None => format!("is in use; first run: cfxctl stop {name}"),
        }));
    }
    if !forget && volume.claimed_for.is_some() {
        return Err(refuse("is in a pod's claim; delete that, and then pass --forget".into()));
    } else if forget && volume.host().is_none() {
        return Err(refuse("is on this machine, so it needs no --forget".into()));
    } else if !forget {
        state.storage(&volume).delete()?;
    }
    state.forget_volume(&volume)?;
    state.note(format_args!("deleted the volume {} of {name}", path.display())).map(|()| volume)
}
