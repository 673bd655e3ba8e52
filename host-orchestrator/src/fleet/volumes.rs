//! Gives a guest its volumes. They belong to its name, and outlast every launch.

use std::path::{Path, PathBuf};
use std::time::Duration;

use cfx_channel::keys;
use cfx_formats::pods::{self, ClaimedDisk};
use cfx_formats::production::Command;
use cfx_formats::volume::{KEY_BYTES, Volume, disk_mib};

use super::session::Session;
use super::state::VolumeRecord;
use super::{Error, Fleet};
use crate::hosts::{Host, Storage};

/// A guest writes about a fiftieth of a volume when it makes or grows it.
const MIB_EACH_SECOND: u32 = 100;

pub fn new_serial() -> Result<String, Error> {
    Ok(hex::encode(keys::random::<10>()?))
}

fn new(
    fleet: &Fleet,
    (guest, simulated): (&str, bool),
    path: &Path,
    size_mib: u32,
) -> Result<VolumeRecord, Error> {
    Ok(VolumeRecord {
        guest: guest.into(),
        path: path.into(),
        size_mib,
        serial: new_serial()?,
        pool: None,
        claimed_for: None,
        simulated,
        operator: fleet.key().public().0,
        salt: keys::random()?,
        formatted: false,
    })
}

/// Makes those that are new, and refuses those that this guest cannot have. The guest may still run.
pub fn provide(
    fleet: &Fleet,
    (guest, simulated): (&str, bool),
    host: &Host,
    wanted: &[(PathBuf, u32)],
) -> Result<Vec<VolumeRecord>, Error> {
    let known = fleet.state.volumes(Some(guest))?;
    let provide = |(path, size_mib): &(PathBuf, u32)| {
        let Some(volume) = known.iter().find(|it| it.path == *path) else {
            let blank = new(fleet, (guest, simulated), path, *size_mib)?;
            let volume = VolumeRecord { pool: host.pool()?, ..blank };
            return fleet.state.add_volume(&volume, |_| Ok(())).map(|()| volume);
        };
        let uri = volume.host();
        if uri != host.uri() {
            let remedy = match volume.claimed_for {
                Some(_) => "give this guest another name",
                None => "back it up, delete it and restore it to move it",
            };
            let place = uri.unwrap_or("this machine");
            return Err(unfit(guest, path, &format!("is on {place}; {remedy}")));
        }
        check(fleet, volume, simulated)?;
        match fleet.state.storage(volume).exists()? {
            true => Ok(volume.clone()),
            false => Err(unfit(
                guest,
                path,
                "is gone from its host; delete its record, and restore a backup",
            )),
        }
    };
    wanted.iter().map(provide).collect()
}

/// Records the volumes of an attested pod of the workload with the id `workload`. The cluster chooses a
/// pod's name, so the name alone must not get it a key.
pub fn claim(
    fleet: &Fleet,
    (guest, simulated): (&str, bool),
    workload: &str,
    wanted: &[(PathBuf, u32)],
    disks: &[ClaimedDisk],
) -> Result<(), Error> {
    let known = fleet.state.volumes(Some(guest))?;
    for (path, size_mib) in wanted {
        let (serial, refuse) = (pods::serial(path), |problem| Err(unfit(guest, path, problem)));
        let Some(disk) = disks.iter().find(|it| it.serial == serial) else {
            return refuse("has no disk in this pod; apply the latest manifests");
        };
        // A pod may be from an earlier export, with a smaller disk.
        let size_mib = disk.size_mib.min(*size_mib);
        let volume = match known.iter().find(|it| it.path == *path) {
            Some(it) if it.claimed_for.as_deref() != Some(workload) => {
                return refuse("belongs to a guest that is no pod of this workload");
            }
            Some(it) => VolumeRecord { size_mib: size_mib.max(it.size_mib), ..it.clone() },
            None if disk.blank => {
                let blank = new(fleet, (guest, simulated), path, size_mib)?;
                VolumeRecord { serial, claimed_for: Some(workload.into()), ..blank }
            }
            None => {
                return refuse(
                    "holds data, and has no record in this state's volumes/; restore that, or delete the \
                     pod's claim",
                );
            }
        };
        fleet.state.save_volume(&volume)?;
    }
    Ok(())
}

/// Gives each its wanted size, unless it is larger. No guest may have them open.
pub fn grow(
    fleet: &Fleet,
    volumes: Vec<VolumeRecord>,
    wanted: &[(PathBuf, u32)],
) -> Result<Vec<Storage>, Error> {
    let grow = |(volume, &(_, size_mib)): (VolumeRecord, _)| {
        let storage = fleet.state.storage(&volume);
        if size_mib > volume.size_mib {
            storage.grow(disk_mib(size_mib))?;
            fleet.state.save_volume(&VolumeRecord { size_mib, ..volume })?;
        }
        Ok(storage)
    };
    volumes.into_iter().zip(wanted).map(grow).collect()
}

/// Sends the keys for the release that the session has staged. Returns how long mounting may take.
pub fn unlock(
    fleet: &Fleet,
    (guest, simulated): (&str, bool),
    paths: &[PathBuf],
    session: &mut Session,
) -> Result<Duration, Error> {
    let (known, mut patience) = (fleet.state.volumes(Some(guest))?, Duration::ZERO);
    for path in paths {
        let record = known.iter().find(|it| it.path == *path);
        let record =
            record.ok_or_else(|| unfit(guest, path, "has no record in this state's volumes/"))?;
        check(fleet, record, simulated)?;
        let (key, serial) = (key(fleet, record)?, record.serial.clone());
        let volume = Volume { serial, path: path.clone(), size_mib: record.size_mib };
        patience += Duration::from_secs((record.size_mib / MIB_EACH_SECOND).into());
        if !record.formatted {
            session.allow_more_time(patience);
            session.order(&Command::FormatVolume(volume.clone()), &key[..])?;
            fleet.state.save_volume(&VolumeRecord { formatted: true, ..record.clone() })?;
        }
        session.order(&Command::AddVolume(volume), &key[..])?;
    }
    Ok(patience)
}

/// Whether a guest of this kind can get its key.
fn check(fleet: &Fleet, volume: &VolumeRecord, simulated: bool) -> Result<(), Error> {
    if volume.simulated != simulated {
        let kind = if volume.simulated { "a simulated" } else { "an SEV-SNP" };
        let problem = format!(
            "was made for {kind} guest, and serves no other kind; give this guest another name"
        );
        return Err(unfit(&volume.guest, &volume.path, &problem));
    }
    key(fleet, volume).map(drop)
}

pub fn key(fleet: &Fleet, volume: &VolumeRecord) -> Result<[u8; KEY_BYTES], Error> {
    let operator = fleet.keys.find(Some(volume.operator))?;
    let half =
        |index| operator.derive("volumes", &[&volume.salt, &[volume.simulated.into(), index]]);
    let halves = [half(0), half(1)];
    Ok(std::array::from_fn(|index| halves.as_flattened()[index]))
}

fn unfit(guest: &str, path: &Path, problem: &str) -> Error {
    Error::Volume { guest: guest.into(), path: path.into(), problem: problem.into() }
}
