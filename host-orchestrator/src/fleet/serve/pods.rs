//! Admits the guests of pods, and stops their workloads when they leave.
//!
//! An announcement proves nothing. It only has `serve` connect back to the address that it came from, and
//! ask for a report, which must show a launch that the operator has exported.

use std::io::Write;
use std::net::{IpAddr, SocketAddrV4, TcpStream};
use std::time::Duration;

use cfx_formats::document::Document;
use cfx_formats::enrollment::{Health, PublishedPort};
use cfx_formats::pods::{Admission, Announcement, ClaimedDisk};
use cfx_formats::production::Held;

use super::agenda::Care;
use super::{Server, first_line};
use crate::fleet::state::{self, GuestRecord, Observation};
use crate::fleet::{Error, Fleet, volumes};
use crate::hosts::{Handle, Relayed};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pod {
    pub name: String,
    workload: String,
    pub agent: Relayed,
    disks: Vec<ClaimedDisk>,
    is_leaving: bool,
}

pub fn answer(server: &Server, fleet: &Fleet, mut client: &TcpStream) -> Result<(), Error> {
    let Announcement { name, workload, port, boot, disks, leaving } =
        Announcement::from_json(&first_line(client)?)?;
    state::check_name(&name)?;
    let IpAddr::V4(address) = client.peer_addr()?.ip().to_canonical() else {
        return Err(Error::Unfit("a pod needs an IPv4 address".into()));
    };
    let agent = Relayed { address: SocketAddrV4::new(address, port), boot };
    let recorded =
        fleet.state.find_guest(&name)?.filter(|guest| guest.handle.relayed() == Some(&agent));
    let is_new = recorded.is_none() && !leaving && fleet.state.offer(&workload)?.is_some();
    if is_new || recorded.is_some() && leaving {
        server.agenda.announce(Pod { name, workload, agent, disks, is_leaving: leaving });
    }
    let health = recorded.map(|guest| guest.observed.health).or(is_new.then_some(Health::Starting));
    Ok(client.write_all(&Admission { health }.to_json_line()?)?)
}

pub fn tend(server: &Server, fleet: &Fleet, pod: &Pod, care: &mut Care) -> Result<(), Error> {
    if pod.is_leaving { dismiss(server, fleet, pod) } else { admit(server, fleet, pod, care) }
}

/// Only the pod knows the number of its boot, so nobody else can ask for this.
fn dismiss(server: &Server, fleet: &Fleet, pod: &Pod) -> Result<(), Error> {
    let _lock = fleet.state.wait_for_guest(&pod.name)?;
    let recorded = fleet.state.find_guest(&pod.name)?;
    let Some(guest) = recorded.filter(|it| it.handle.relayed() == Some(&pod.agent)) else {
        return Ok(());
    };
    // It ends in any case.
    let stopped = fleet.stop_workload(&guest);
    fleet.state.forget_guest(&pod.name)?;
    stopped.map(|_| server.tell(fleet, format_args!("stopped the pod {}", pod.name)))
}

fn admit(server: &Server, fleet: &Fleet, pod: &Pod, care: &mut Care) -> Result<(), Error> {
    let (Some(offer), true) = (fleet.state.offer(&pod.workload)?, care.attempt()) else {
        return Ok(());
    };
    let name = &pod.name;
    let Some(_lock) = fleet.state.try_guest(name)? else { return Ok(()) };
    match fleet.state.find_guest(name)? {
        Some(known) if known.handle.relayed() == Some(&pod.agent) => return Ok(()),
        Some(known) if known.handle.is_pod() && known.workload == offer.workload => {}
        None if !fleet.state.handle_file(name).exists() => {}
        _ => return Err(Error::Unfit("another guest has that name".into())),
    }
    let at_pod = |port: &PublishedPort| PublishedPort {
        host: port.guest,
        address: *pod.agent.address.ip(),
        ..*port
    };
    let ports = offer.launch.shape.ports.iter().map(at_pod).collect();
    let handle = Handle::of_pod(pod.agent.clone(), ports, offer.simulated);
    let mut guest = GuestRecord::new(name, &offer.workload, handle, offer.launch);
    // No command of the workload's runs for a stranger.
    let mut session = fleet.reach(&guest)?;
    let (condition, deployment) = (session.condition()?, server.deployment(fleet, offer.revision)?);
    let volumes = &guest.launch.shape.volumes;
    volumes::claim(fleet, (name, offer.simulated), &pod.workload, volumes, &pod.disks)?;
    let wanted =
        Held { release: deployment.revision.signed.id(), values: deployment.values.clone() };
    if condition.running.as_ref() == Some(&wanted) {
        (guest.revision, guest.values) = (Some(offer.revision), Some(wanted.values));
        guest.observed = Observation::reported(&condition, 0);
        fleet.state.save_guest(&guest)?;
    } else {
        deployment.install(fleet, &mut guest, &mut session, Duration::ZERO)?;
    }
    server.tell(fleet, format_args!("admitted the pod {name} at {}", pod.agent.address));
    Ok(())
}
