//! The guest's nftables rules. Only numbers go into their text, also for protocols, since the
//! initramfs has no /etc/protocols.

use std::io;
use std::net::SocketAddrV4;

use cfx_formats::network::Protocol;

use super::resolver::{ADDRESS, MARK};
use crate::tool;

/// Packets for `from` may leave, and go to `to`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Passage {
    pub protocol: Protocol,
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
}

/// The resolver is not on port 53 itself, so that a workload can be.
pub fn install(open: &[(Protocol, u16)], resolver_port: u16) -> io::Result<()> {
    let accept =
        |(protocol, port): &(Protocol, u16)| format!("{} dport {port} accept\n", protocol.name());
    let accepted: String = open.iter().map(accept).collect();
    load(&format!(
        "flush ruleset
        table inet cfx {{
            set egress {{ type ipv4_addr . inet_proto . inet_service; }}
            chain input {{
                type filter hook input priority 0; policy drop;
                iif lo accept
                ct state established,related accept
                {accepted}
            }}
            chain translate {{
                type nat hook output priority -100;
                ip daddr {ADDRESS} udp dport 53 dnat ip to {ADDRESS}:{resolver_port}
            }}
            chain output {{
                type filter hook output priority 0; policy drop;
                oif lo accept
                ct state established,related accept
                meta mark {MARK} accept
                ip daddr . meta l4proto . th dport @egress accept
                meta l4proto 6 reject with tcp reset
                reject
            }}
        }}\n"
    ))
}

pub fn admit(passages: &[Passage]) -> io::Result<()> {
    let mut rules = String::new();
    for Passage { protocol, from, to } in passages {
        let number = if protocol.is_tcp() { libc::IPPROTO_TCP } else { libc::IPPROTO_UDP };
        rules +=
            &format!("add element inet cfx egress {{ {} . {number} . {} }}\n", to.ip(), to.port());
        if from != to {
            let (address, name, port) = (from.ip(), protocol.name(), from.port());
            rules += &format!(
                "add rule inet cfx translate ip daddr {address} {name} dport {port} dnat ip to {to}\n"
            );
        }
    }
    if rules.is_empty() { Ok(()) } else { load(&rules) }
}

/// In one transaction.
fn load(rules: &str) -> io::Result<()> {
    tool::run("/usr/sbin/nft", &["--file", "/proc/self/fd/0"], rules)
}
