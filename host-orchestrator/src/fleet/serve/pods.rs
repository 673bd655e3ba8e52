//! Admits the guests of pods.
//!
//! An announcement proves nothing. It only has `serve` connect back to the address that it came from, and
//! ask for a report, which must show a launch that the operator has exported.

use std::io::Write;
use std::net::{IpAddr, SocketAddrV4, TcpStream};
use std::time::Duration;

use cfx_formats::document::Document;
use cfx_formats::enrollment::{Health, PublishedPort};
use cfx_formats::pods::{Admission, Announcement};
use cfx_formats::production::Held;

use super::agenda::Care;
use super::{Server, first_line};
use crate::fleet::state::{self, GuestRecord, Observation};
use crate::fleet::{Error, Fleet};
use crate::hosts::{Handle, Relayed};

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Pod {
    pub name: String,
    workload: String,
    pub agent: Relayed,
}

pub fn answer(server: &Server, fleet: &Fleet, mut client: &TcpStream) -> Result<(), Error> {
    let Announcement { name, workload, port, boot } =
        Announcement::from_json(&first_line(client)?)?;
    state::check_name(&name)?;
    let IpAddr::V4(address) = client.peer_addr()?.ip().to_canonical() else {
        return Err(Error::Unfit("a pod needs an IPv4 address".into()));
    };
    let agent = Relayed { address: SocketAddrV4::new(address, port), boot };
    let recorded =
        fleet.state.find_guest(&name)?.filter(|guest| guest.handle.relayed() == Some(&agent));
    let health = match recorded {
        Some(guest) => Some(guest.observed.health),
        None if fleet.state.offer(&workload)?.is_some() => {
            server.agenda.announce(Pod { name, workload, agent });
            Some(Health::Starting)
        }
        None => None,
    };
    Ok(client.write_all(&Admission { health }.to_json_line()?)?)
}

pub fn admit(server: &Server, fleet: &Fleet, pod: &Pod, care: &mut Care) -> Result<(), Error> {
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
