//! What a host's DHCP server offers. libvirt does not let us choose the addresses at which passt gives the
//! host's loopback and its name server, so the agent asks, and translates the usual ones into them.
//!
//! The host relays all traffic, so a false offer gains it nothing.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;
use std::{fs, io};

use cfx_formats::network::{ASKING_CARD, PRIVATE_DNS, PRIVATE_GATEWAY};
use socket2::SockRef;

use super::resolver::MARK;

pub const CLIENT_PORT: u16 = 68;
const SERVER_PORT: u16 = 67;
const TRIES: u32 = 60;
const PATIENCE: Duration = Duration::from_secs(1);

// From RFC 2131 and RFC 2132.
const SHORTEST_MESSAGE: usize = 300;
const REQUEST_ON_ETHERNET: [u8; 3] = [1, 1, 6];
const CARD_OFFSET: usize = 28;
const COOKIE_OFFSET: usize = 236;
const COOKIE: [u8; 4] = [99, 130, 83, 99];
const PAD: u8 = 0;
const ROUTER: u8 = 3;
const NAME_SERVER: u8 = 6;
const END: u8 = 255;
const DISCOVER: [u8; 8] = [53, 1, 1, 55, 2, ROUTER, NAME_SERVER, END];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    gateway: Option<Ipv4Addr>,
    name_server: Option<Ipv4Addr>,
}

impl Offer {
    pub fn is_needed() -> io::Result<bool> {
        Ok(fs::read_to_string("/sys/class/net/eth0/address")?.trim() == ASKING_CARD)
    }

    /// The guest keeps its own address, so it takes no lease.
    pub fn ask() -> io::Result<Self> {
        let card = hex::decode(ASKING_CARD.replace(':', "")).map_err(io::Error::other)?;
        let mut discover = Vec::from(REQUEST_ON_ETHERNET);
        for (offset, part) in
            [(CARD_OFFSET, card), (COOKIE_OFFSET, [&COOKIE[..], &DISCOVER].concat())]
        {
            discover.resize(offset, PAD);
            discover.extend(part);
        }
        discover.resize(SHORTEST_MESSAGE, PAD);

        let (socket, mut reply) =
            (UdpSocket::bind((Ipv4Addr::UNSPECIFIED, CLIENT_PORT))?, [0; 1500]);
        SockRef::from(&socket).set_mark(MARK)?;
        socket.set_broadcast(true)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        for _ in 0..TRIES {
            socket.send_to(&discover, (Ipv4Addr::BROADCAST, SERVER_PORT))?;
            if let Some(offer) =
                socket.recv(&mut reply).ok().and_then(|it| Self::parse(&reply[..it]))
            {
                return Ok(offer);
            }
        }
        Err(io::ErrorKind::TimedOut.into())
    }

    fn parse(reply: &[u8]) -> Option<Self> {
        let (mut offer, mut options) =
            (Self::default(), reply.get(COOKIE_OFFSET..)?.strip_prefix(&COOKIE)?);
        loop {
            options = match options {
                [] | [END, ..] => return Some(offer),
                [PAD, rest @ ..] => rest,
                [code, length, rest @ ..] => {
                    let (value, rest) = rest.split_at_checked((*length).into())?;
                    let first = value.first_chunk::<4>().map(|it| Ipv4Addr::from(*it));
                    match *code {
                        ROUTER => offer.gateway = first,
                        NAME_SERVER => offer.name_server = first,
                        _ => {}
                    }
                    rest
                }
                [_] => return None,
            };
        }
    }

    /// Where a packet for `address` has to go.
    pub fn translate(self, address: Ipv4Addr) -> Ipv4Addr {
        match address {
            PRIVATE_GATEWAY => self.gateway.unwrap_or(address),
            PRIVATE_DNS => self.name_server.unwrap_or(address),
            other => other,
        }
    }
}
