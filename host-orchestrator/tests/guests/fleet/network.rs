//! What a guest can reach, and who can reach it. All of it is on loopback or in the test's own namespace.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::process::Command;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Duration;

use rustix::process::{Signal, kill_process};
use tempfile::TempDir;

use super::service::{SERVER, Service, contains, is_unshared};
use crate::doctor::remedy_for_passt;
use crate::image_builder::succeed;
use crate::libvirtd::{Libvirtd, daemons_owner};
use crate::project::assert_fails;
use crate::waiting::eventually;

/// Says `word` to every client. Returns its port.
pub fn greeter(address: &str, word: &'static str) -> u16 {
    let listener = TcpListener::bind((address, 0)).unwrap();
    let port = listener.local_addr().unwrap().port();
    thread::spawn(move || {
        listener.incoming().for_each(|it| drop(it.unwrap().write_all(word.as_bytes())))
    });
    port
}

/// Listens at `address`, and gives every name the address at which a guest finds that. Returns its port,
/// and the queries.
fn name_server(address: &str, found_at: [u8; 4]) -> (u16, Receiver<Vec<u8>>) {
    let (socket, (sender, queries)) = (UdpSocket::bind((address, 0)).unwrap(), mpsc::channel());
    let port = socket.local_addr().unwrap().port();
    thread::spawn(move || {
        let mut query = [0; 512];
        while let Ok((length, client)) = socket.recv_from(&mut query) {
            let header = [query[0], query[1], 0x81, 0x80, 0, 1, 0, 1, 0, 0, 0, 0];
            let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 30, 0, 4];
            let _ = sender.send(query[..length].to_vec());
            socket
                .send_to(&[&header, &query[12..length], &record, &found_at].concat(), client)
                .unwrap();
        }
    });
    (port, queries)
}

#[test]
fn a_guest_reaches_what_egress_names_and_nothing_else() {
    check_private_network([10, 0, 2, 2], &[]);
}

fn check_private_network(loopback: [u8; 4], options: &[&str]) -> Service {
    let ((dns, queries), service) = (name_server("127.0.0.1", loopback), Service::new());
    let [named, local, other] = ["named", "local", "other"].map(|word| greeter("127.0.0.1", word));
    let configure = |egress: &str| {
        let more = format!("guest.dns = 'host.cfx.internal:{dns}'\negress = [{egress}]");
        service.configure_with(&more, |it| it.replace("[7000]", "['127.0.0.2::7000', '53/udp']"));
    };
    configure(&format!(
        "'DB.example:{named}', 'host.cfx.internal:{local}', {{ staging = '10.0.2.2:{other}' }}"
    ));
    service.release("1", &format!("echo pong | nc -lu 53 & {SERVER}"));
    assert!(
        service
            .run(&[&["enroll", "vm", "a"], options].concat())
            .contains("port 7000 at 127.0.0.2:")
    );
    let reach = |host: &str, port: u16| service.ask("a", &format!("nc -d {host} {port}"));

    assert_eq!(reach("10.0.2.2", named), "", "its name has not been looked up");
    assert_eq!(reach("db.example", named), "named");
    assert_eq!(reach("host.cfx.internal", local), "local");
    assert_eq!([reach("db.example", other), reach("10.0.2.2", other)], ["", ""]);
    assert_eq!(service.ask("a", "getent ahostsv4 stolen.db.example"), "");
    service.ask("a", &format!("echo stolen | nc -u -w1 10.0.2.2 {dns}"));
    let asked = Vec::from_iter(queries.try_iter());
    assert!(!asked.is_empty() && !asked.iter().any(|query| contains(query, "stolen")));

    let ports = service.status("a").ports;
    let burst = [(); 16].map(|()| TcpStream::connect((ports[0].address, ports[0].host)).unwrap());
    for mut client in burst {
        let mut answer = String::new();
        client.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        client
            .write_all(b"echo here; exit\n")
            .and_then(|()| client.read_to_string(&mut answer))
            .unwrap();
        assert_eq!(answer, "here\n");
    }
    let (client, mut answer) = (UdpSocket::bind("127.0.0.1:0").unwrap(), [0; 5]);
    client.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    client.send_to(b"ping", (ports[1].address, ports[1].host)).unwrap();
    client.recv(&mut answer).unwrap();
    assert_eq!(&answer, b"pong\n");

    configure(&format!("'host.cfx.internal:{other}'"));
    assert!(service.run(&["rollout"]).contains("a: push"));
    assert_eq!([named, local, other].map(|port| reach("10.0.2.2", port)), ["", "", "other"]);
    service
}

/// By itself the kernel's firewall would forget the connection after 60 s, and drop the answer.
#[test]
#[ignore = "waits for over a minute"]
fn soak_a_client_that_has_closed_its_own_side_gets_a_slow_answer() {
    let service = Service::new();
    service.release("1", SERVER);
    service.run(&["enroll", "vm", "a"]);
    let port = service.status("a").ports[0];
    let (mut client, mut answer) =
        (TcpStream::connect((port.address, port.host)).unwrap(), String::new());
    client.write_all(b"cat >/dev/null; sleep 75; echo late\n").unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    client.set_read_timeout(Some(Duration::from_secs(180))).unwrap();
    client.read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "late\n");
}

#[test]
#[ignore = "needs user namespaces and /dev/net/tun"]
fn soak_guests_join_a_tap_device_and_a_bridge_behind_their_own_firewalls() {
    if is_unshared(&["--map-root-user", "--net", "--mount"]) {
        let _settings = make_devices(0);
        check_links(&[]);
    }
}

/// With a libvirt that knows SEV-SNP laid over the system's. Its daemon runs as nobody, and so needs a tap
/// device of its own and a helper that is set-user-ID.
#[test]
#[ignore = "needs root and /dev/net/tun"]
fn soak_guests_of_libvirt_use_passt_a_tap_device_and_a_bridge() {
    let backports = crate::snp::backports();
    if !is_unshared(&["--net", "--mount"]) {
        return;
    }
    let _settings = make_devices(daemons_owner().0);
    let script = "ip route add default via 198.51.100.254
        cd \"$0\" && mount -t overlay -o lowerdir=usr:/usr overlay /usr
        for it in libvirt qemu; do mount --bind usr/lib/x*/$it /usr/lib/x*/$it; done
        mount -t tmpfs tmpfs /dev/net && mknod -m 666 /dev/net/tun c 10 200
        install -m 4755 /usr/lib/qemu/qemu-bridge-helper /dev/net/helper
        mount --bind /dev/net/helper /usr/lib/qemu/qemu-bridge-helper";
    succeed(Command::new("sh").args(["-ec", script]).arg(backports));
    let daemon = Libvirtd::start();
    assert_eq!(remedy_for_passt(&daemon), None);
    let service = check_private_network([198, 51, 100, 254], &["--connect", &daemon.uri]);
    check_loss_of_passt(&service, &daemon);
    drop(service);
    succeed(Command::new("mount").args(["--bind", "/usr/bin/false", "/usr/bin/passt"]));
    assert!(remedy_for_passt(&daemon).unwrap().contains("package passt"));
    check_links(&["--connect", &daemon.uri]);
}

/// libvirt starts another, which has to find a guest that sends nothing by itself.
fn check_loss_of_passt(service: &Service, daemon: &Libvirtd) {
    let (first, port) = (daemon.passt(), service.status("a").ports[0]);
    kill_process(first, Signal::KILL).unwrap();
    let ask = || {
        let (mut client, mut answer) = (TcpStream::connect((port.address, port.host))?, [0; 5]);
        client.set_read_timeout(Some(Duration::from_secs(5)))?;
        client.write_all(b"echo here; exit\n")?;
        client.read_exact(&mut answer).map(|()| answer)
    };
    eventually("the guest answers again", || ask().is_ok_and(|it| it == *b"here\n"));
    assert_ne!(daemon.passt(), first);
}

/// Returns the folder that now lies over /etc.
fn make_devices(owner: u32) -> TempDir {
    let (settings, script) = (tempfile::tempdir().unwrap(), "ip link set lo up
        ip tuntap add tap0 mode tap user $0 && ip address add 192.0.2.1/24 dev tap0 && ip link set tap0 up
        ip link add br0 type bridge && ip address add 198.51.100.1/24 dev br0 && ip link set br0 up
        umask 022 && mkdir -p etc/qemu && echo allow br0 >etc/qemu/bridge.conf
        echo nameserver 127.0.0.1 >etc/resolv.conf && mount -t overlay -o lowerdir=etc:/etc overlay /etc");
    succeed(Command::new("sh").args(["-ec", script, &owner.to_string()]).current_dir(&settings));
    settings
}

fn check_links(options: &[&str]) {
    let service = Service::new();
    let [allowed, other] = ["allowed", "other"].map(|word| greeter("0.0.0.0", word));
    // The guest on the tap device is given the bridge's address too, which is as much this machine's.
    let (dns, _queries) = name_server("0.0.0.0", [198, 51, 100, 1]);
    service.configure(&format!(
        "guest.dns = 'host.cfx.internal:{dns}'
         egress = ['host.cfx.internal:{allowed}', 'db.example:{other}']"
    ));
    service.release("1", &format!("tcpserver -RHl0 0 7001 echo & {SERVER}"));
    for (name, device, network) in
        [("a", "--tap=tap0", "192.0.2"), ("b", "--bridge=br0", "198.51.100")]
    {
        let [address, gateway] =
            [format!("--address={network}.9/24"), format!("--gateway={network}.1")];
        let enroll = [&["enroll", "vm", name, device, &address], options].concat();
        assert_fails(&mut service.0.on_workload(&enroll), 2, &["enroll it with --gateway"]);
        let said = service.run(&[&enroll[..], &[&gateway]].concat());
        assert!(said.contains(&format!("port 7000 at {network}.9:7000")), "{said}");
        service.crash(name);
        service.run(&["rollout"]);
        let reach = |port| service.ask(name, &format!("nc -d host.cfx.internal {port}"));
        assert_eq!([reach(allowed), reach(other)], ["allowed", ""]);
        assert_eq!(service.ask(name, &format!("nc -d db.example {other}")), "other");
        assert_eq!(service.ask(name, "nc -z localhost 7001 && echo listens"), "listens\n");
        let unpublished = format!("{network}.9:7001").parse().unwrap();
        assert!(TcpStream::connect_timeout(&unpublished, Duration::from_secs(3)).is_err());
    }
}
