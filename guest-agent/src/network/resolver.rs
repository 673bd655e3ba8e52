//! The container's name server. It knows only the names of `egress`, and opens the firewall for an
//! address before it gives that address out.
//!
//! It asks its own questions upstream, so no byte of the workload's choice leaves in a query.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{Ipv4Addr, SocketAddrV4, UdpSocket};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::Duration;
use std::{io, thread};

use cfx_channel::keys;
use cfx_formats::network::Protocol;
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Name, Packet, PacketFlag, Question, RCODE, ResourceRecord, TYPE};
use socket2::{Domain, Socket, Type};

use super::firewall::{self, Passage};

pub const ADDRESS: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 11);
/// On the agent's own packets. Setting one takes a capability that the container lacks.
pub const MARK: u32 = 1;

const THREADS: usize = 4;
const PATIENCE: Duration = Duration::from_secs(4);
const LONGEST_TTL: u32 = 60;
/// As many as fit a datagram of 512 bytes beside the longest name.
const MOST_ADDRESSES: usize = 14;
/// The host can make up addresses without end.
const MOST_PASSAGES: usize = 1 << 16;

#[derive(Default)]
pub struct Names {
    pub server: Option<SocketAddrV4>,
    pub fixed: BTreeMap<String, Ipv4Addr>,
    /// The names that are looked up, with the ports to open at their addresses.
    pub forwarded: BTreeMap<String, Vec<(Protocol, u16)>>,
    pub admitted: Mutex<BTreeSet<Passage>>,
}

pub struct Resolver {
    pub port: u16,
    names: Arc<RwLock<Names>>,
}

impl Resolver {
    pub fn start() -> io::Result<Self> {
        let (socket, names) = (UdpSocket::bind((ADDRESS, 0))?, Arc::<RwLock<Names>>::default());
        for _ in 0..THREADS {
            let (socket, names) = (socket.try_clone()?, Arc::clone(&names));
            thread::Builder::new().spawn(move || {
                let mut query = [0; 512];
                loop {
                    let Ok((length, client)) = socket.recv_from(&mut query) else { continue };
                    let names = names.read().unwrap_or_else(PoisonError::into_inner);
                    // A client that gets no answer asks again.
                    let _ = names.answer(&query[..length]).map(|it| socket.send_to(&it, client));
                }
            })?;
        }
        Ok(Self { port: socket.local_addr()?.port(), names })
    }

    /// No question is answered while `next` changes the firewall.
    pub fn replace(&self, next: impl FnOnce() -> io::Result<Names>) -> io::Result<()> {
        let mut names = self.names.write().unwrap_or_else(PoisonError::into_inner);
        *names = Names::default();
        next().map(|next| *names = next)
    }
}

impl Names {
    pub fn first_address(&self, name: &str) -> io::Result<Ipv4Addr> {
        let found = self.look_up(name)?.first().map(|(address, _)| *address);
        found.ok_or_else(|| io::Error::other("it has no IPv4 address"))
    }

    fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let query = Packet::parse(query).ok()?;
        let question = query.questions.first()?;
        let name = question.qname.to_string().to_ascii_lowercase();
        let mut reply = Packet::new_reply(query.id());
        reply.set_flags(PacketFlag::RECURSION_DESIRED | PacketFlag::RECURSION_AVAILABLE);
        reply.questions.push(question.clone());
        if !self.fixed.contains_key(&name) && !self.forwarded.contains_key(&name) {
            *reply.rcode_mut() = RCODE::NameError;
        } else if question.qtype == TYPE::A.into() {
            match self.look_up(&name).and_then(|found| self.admit(&name, &found).map(|()| found)) {
                Ok(found) => reply.answers.extend(found.into_iter().map(|(address, ttl)| {
                    ResourceRecord::new(
                        question.qname.clone(),
                        CLASS::IN,
                        ttl,
                        RData::A(address.into()),
                    )
                })),
                Err(_) => *reply.rcode_mut() = RCODE::ServerFailure,
            }
        }
        reply.build_bytes_vec_compressed().ok()
    }

    /// Each address, with the seconds for which it holds.
    fn look_up(&self, name: &str) -> io::Result<Vec<(Ipv4Addr, u32)>> {
        if let Some(address) = self.fixed.get(name) {
            return Ok(vec![(*address, LONGEST_TTL)]);
        }
        let server = self.server.ok_or_else(|| io::Error::other("there is no name server"))?;
        let mut query =
            Packet::new_query(u16::from_ne_bytes(keys::random().map_err(io::Error::other)?));
        query.set_flags(PacketFlag::RECURSION_DESIRED);
        let name = Name::new_unchecked(name);
        query.questions.push(Question::new(name, TYPE::A.into(), CLASS::IN.into(), false));

        let socket = Socket::new(Domain::IPV4, Type::DGRAM, None)?;
        socket.set_mark(MARK)?;
        let (socket, mut bytes) = (UdpSocket::from(socket), [0; 4096]);
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(server)?;
        socket.send(&query.build_bytes_vec().map_err(io::Error::other)?)?;
        let length = socket.recv(&mut bytes)?;
        let reply = Packet::parse(&bytes[..length]).map_err(io::Error::other)?;
        if reply.id() != query.id() || !matches!(reply.rcode(), RCODE::NoError | RCODE::NameError) {
            return Err(io::Error::other("the name server fails"));
        }
        let address = |record: &ResourceRecord| match &record.rdata {
            RData::A(found) => Some((found.address.into(), record.ttl.min(LONGEST_TTL))),
            _ => None,
        };
        Ok(reply.answers.iter().filter_map(address).take(MOST_ADDRESSES).collect())
    }

    /// An address stays open for as long as the release runs, since programs keep what they have learnt.
    fn admit(&self, name: &str, found: &[(Ipv4Addr, u32)]) -> io::Result<()> {
        let mut admitted = self.admitted.lock().unwrap_or_else(PoisonError::into_inner);
        let mut new = Vec::new();
        for &(protocol, port) in self.forwarded.get(name).into_iter().flatten() {
            let targets = found.iter().map(|(address, _)| SocketAddrV4::new(*address, port));
            let passages = targets.map(|to| Passage { protocol, from: to, to });
            new.extend(passages.filter(|passage| !admitted.contains(passage)));
        }
        if admitted.len() + new.len() > MOST_PASSAGES {
            return Err(io::ErrorKind::QuotaExceeded.into());
        }
        firewall::admit(&new).map(|()| admitted.extend(new))
    }
}
