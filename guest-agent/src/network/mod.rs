//! The guest's network. Its card stays down until there is a firewall, and the container, which shares
//! the network, has no capability with which to change or evade that.

mod firewall;
mod interface;
mod offer;
mod resolver;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::{fs, io};

use cfx_formats::network::{
    Firewall, HOST_NAME, Host, Interface, PRIVATE_DNS, Protocol, Route, Target,
};

use self::firewall::Passage;
pub use self::interface::raise_loopback;
use self::offer::Offer;
pub use self::resolver::ADDRESS as RESOLVER;
use self::resolver::{Names, Resolver};
use crate::context::Context;

/// The first address for names that lead elsewhere. The block is reserved for tests of networks.
const FIRST_STAND_IN: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);

pub struct Network {
    pub interface: Interface,
    /// Present once the card is up.
    offer: Option<Offer>,
    resolver: Resolver,
}

impl Network {
    pub fn closed() -> io::Result<Self> {
        Ok(Self { interface: Interface::PRIVATE, offer: None, resolver: Resolver::start()? })
    }

    /// Replaces the firewall. At no moment is there none.
    pub fn open(&mut self, wanted: &Firewall) -> io::Result<()> {
        self.resolver.replace(|| {
            let install = |open: &[_]| {
                firewall::install(open, self.resolver.port).cannot("set the firewall up")
            };
            if self.offer.is_none() && Offer::is_needed()? {
                // No container exists yet that could listen there.
                install(&[(Protocol::Udp, offer::CLIENT_PORT)])?;
                raise(self.interface)?;
                self.offer = Some(Offer::ask().cannot("learn the host's addresses by DHCP")?);
                self.interface.gateway.into_iter().try_for_each(interface::keep_greeting)?;
            }
            install(&wanted.open)?;
            if self.offer.is_none() {
                raise(self.interface)?;
            }
            Self::admit(self.interface, *self.offer.get_or_insert_default(), wanted)
        })
    }

    /// Opens the ways out whose addresses are fixed, and returns what the resolver is to answer.
    fn admit(interface: Interface, offer: Offer, wanted: &Firewall) -> io::Result<Names> {
        let mut targets = wanted.egress.iter().map(|route| &route.reached).chain(&wanted.dns);
        if interface.gateway.is_none() && targets.any(Target::is_host) {
            return Err(io::Error::other(format!(
                "{HOST_NAME} stands for the guest's gateway; enroll it with --gateway"
            )));
        }
        let mut names = Names {
            fixed: BTreeMap::from_iter(interface.gateway.map(|it| (HOST_NAME.to_owned(), it))),
            ..Names::default()
        };
        let locate = |names: &Names, target: &Target| -> io::Result<_> {
            let address = match &target.host {
                Host::Address(address) => *address,
                Host::Name(name) => names.first_address(name).cannot(format!("look {name} up"))?,
            };
            Ok(SocketAddrV4::new(offer.translate(address), target.port.get()))
        };
        let usual =
            if interface == Interface::PRIVATE { Some(PRIVATE_DNS) } else { interface.gateway };
        names.server = match &wanted.dns {
            Some(server) => Some(locate(&names, server)?),
            None => usual.map(|address| SocketAddrV4::new(offer.translate(address), 53)),
        };
        let mut stand_ins = BTreeMap::new();
        for (route, number) in wanted.egress.iter().zip(FIRST_STAND_IN.to_bits()..) {
            if let (Host::Name(name), true) = (&route.asked.host, route.asked != route.reached) {
                stand_ins.insert(name.clone(), Ipv4Addr::from_bits(number));
            }
        }
        let mut passages = Vec::new();
        for Route { asked, reached } in &wanted.egress {
            let from = match &asked.host {
                Host::Address(address) => *address,
                Host::Name(name) => match stand_ins.get(name).or(names.fixed.get(name)) {
                    Some(address) => *address,
                    None => {
                        let ports = names.forwarded.entry(name.clone()).or_default();
                        ports.push((asked.protocol, asked.port.get()));
                        continue;
                    }
                },
            };
            passages.push(Passage {
                protocol: asked.protocol,
                from: SocketAddrV4::new(from, asked.port.get()),
                to: locate(&names, reached)?,
            });
        }
        firewall::admit(&passages)?;
        names.fixed.extend(stand_ins);
        Ok(names)
    }
}

fn raise(interface: Interface) -> io::Result<()> {
    tune_connection_tracking()?;
    interface::raise(interface).cannot("give the guest its address")
}

/// With the kernel's defaults a small guest's table is full at a dozen connections a second. And a
/// client that has closed only its own side would be forgotten after a minute, and its answer dropped.
fn tune_connection_tracking() -> io::Result<()> {
    [
        ("max", "65536"),
        ("tcp_timeout_time_wait", "2"),
        ("tcp_timeout_close", "2"),
        ("tcp_timeout_close_wait", "7200"),
    ]
    .iter()
    .try_for_each(|(name, value)| {
        fs::write(format!("/proc/sys/net/netfilter/nf_conntrack_{name}"), value)
    })
}
