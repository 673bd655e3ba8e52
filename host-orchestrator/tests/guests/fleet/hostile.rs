//! One guest, with a host that reads, changes and replays what it can.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::Path;

use cfx_channel::keys::PrivateKey;
use cfx_formats::agent::MountedFile;
use cfx_formats::deployment::{Order, Signed};
use cfx_formats::document::Document;
use cfx_formats::enrollment::Health;
use cfx_formats::evidence::Trace;
use cfx_formats::production::Command;
use cfx_formats::profile::sha256_hex;
use cfxctl::fleet::Fleet;
use cfxctl::fleet::session::{GREETING_PATIENCE, Session};
use cfxctl::fleet::state::State;

use super::relay::relay;
use super::service::{SECRET, SERVER, Service, contains, status};
use crate::image_builder::succeed;
use crate::project::assert_fails;
use crate::waiting::eventually;

#[test]
fn a_guest_obeys_only_its_operator_and_shows_its_host_nothing() {
    let service = Service::new();
    service.release("1", &format!("echo started; {SERVER}"));
    assert!(service.run(&["enroll", "vm", "a"]).contains("[simulated"));
    assert!(service.ask("a", "sha256sum /run/key").starts_with(&sha256_hex(SECRET.as_bytes())));

    let fleet = Fleet::with(State::open(&service.0.folder.join("state")).unwrap()).unwrap();
    check_reports(&fleet);
    check_orders(&fleet);
    drop(fleet);
    check_relayed_bytes(&service);
    check_evidence(&service);
    check_restart(&service);
    check_adoption(&service);
    check_changed_block(&service);
}

fn check_reports(fleet: &Fleet) {
    let guest = fleet.state.guest("a").unwrap();
    let expected = fleet.expectation(&guest).unwrap();
    let [first, mut second] = [(); 2].map(|()| fleet.reach(&guest).unwrap().attestation);
    assert!(expected.judge(&second).is_ok());
    second.quote = first.quote.clone();
    let refusal = expected.judge(&second).err().unwrap().to_string();
    assert!(refusal.contains("report-data: found"), "{refusal}");

    let mut production = expected.clone();
    production.development_root = None;
    let refusal = production.judge(&first).err().unwrap().to_string();
    assert!(refusal.contains("origin: found"), "{refusal}");

    let stranger = PrivateKey::generate().unwrap();
    let refusal =
        Session::open(&guest.handle, &stranger, &expected, GREETING_PATIENCE).err().unwrap();
    assert!(refusal.to_string().contains("another operator key"), "{refusal}");
}

fn check_orders(fleet: &Fleet) {
    let guest = fleet.state.guest("a").unwrap();
    let (_, manifest, _) = fleet.state.revision(guest.revision.unwrap()).unwrap();
    let disk =
        fs::read(fleet.state.shelf(&guest.workload).unwrap().join(manifest.id()).join("disk.img"))
            .unwrap();
    let mut session = fleet.reach(&guest).unwrap();
    let (guest_key, serial) =
        (session.attestation.guest_key, session.condition().unwrap().serial + 1);
    let order = |guest_key, serial| {
        fleet.key().sign(&Order { guest_key, serial, release: manifest.id() }).unwrap()
    };
    let mut stage = |order: Signed, manifest: &Signed, disk: &[u8]| {
        let outcome = session.order(
            &Command::Stage {
                order,
                manifest: manifest.clone(),
                base: None,
                values: String::new(),
            },
            disk,
        );
        outcome.err().map(|error| error.to_string()).unwrap_or_default()
    };
    let unsigned = Signed { signature: String::new(), ..manifest.clone() };
    assert!(stage(order(guest_key, serial), &unsigned, b"").contains("manifest is not signed"));
    assert!(
        stage(order([0; 32], serial), &manifest, b"").contains("another release, guest or boot")
    );
    assert_eq!(stage(order(guest_key, serial), &manifest, &disk), "");
    assert!(stage(order(guest_key, serial), &manifest, b"").contains("replay"));
    let other_disk = &[0; 8192];
    assert!(stage(order(guest_key, serial + 1), &manifest, other_disk).contains("not the one"));
    let refusal = session.order(&Command::Activate, &b""[..]).unwrap_err().to_string();
    assert!(refusal.contains("no release has been staged"), "{refusal}");

    let (order, values) = (order(guest_key, serial + 2), String::new());
    session.order(&Command::Stage { order, manifest, base: None, values }, &disk[..]).unwrap();
    let unbound = MountedFile { path: "/other".into(), owner: Default::default(), mode: 0o400 };
    let refusal = session.order(&Command::LoadFile(unbound), &b""[..]).unwrap_err().to_string();
    assert!(refusal.contains("/other is not the release's"), "{refusal}");
    let refusal = session.order(&Command::Activate, &b""[..]).unwrap_err().to_string();
    assert!(refusal.contains("/run/key has not been sent"), "{refusal}");
}

fn check_relayed_bytes(service: &Service) {
    let guest = service.0.folder.join("state/guests/a");
    service.release("an unseen version", &format!("echo started; {SERVER}"));
    let relayed = relay(&guest, |_| {}, || drop(service.run(&["rollout"])));
    // The blocks that the guest has did not go this way again. The host can read them on the disk.
    assert!(relayed.len() < 256 << 10, "{}", relayed.len());
    assert!(!contains(&relayed, "an unseen version") && !contains(&relayed, SECRET));
    assert!(contains(&stored(&guest.join("disk.img")), "an unseen version"));
    assert_no_secret(&service.0.folder.join("state"));
    assert_no_secret(&service.0.folder.join("workload.release"));

    // A packet's header takes 14 bytes, and a TLS record has its length at offset 3.
    let garble: fn(&mut [u8]) = |packet| *packet.last_mut().unwrap() ^= 1;
    let enlarge: fn(&mut [u8]) = |packet| packet[14 + 3] = 0xff;
    for damage in [garble, enlarge] {
        let tamper = |piece: &mut Vec<u8>| {
            let start = piece.windows(4).position(|magic| magic == b"\xf5cT\x01");
            start
                .filter(|start| piece.len() > start + 20)
                .into_iter()
                .for_each(|it| damage(&mut piece[it..]));
        };
        let mut logs = service.0.cfxctl(&["logs", "a"]);
        relay(&guest, tamper, || drop(assert_fails(&mut logs, 2, &["changed on the way"])));
    }
    assert_eq!(status(&service.0, &[])[0].health, Health::Healthy);
}

/// A guest's disk is sparse, and has a release at the start of each half.
fn stored(file: &Path) -> Vec<u8> {
    const MOST: u64 = 16 << 20;
    let (mut file, mut bytes) = (File::open(file).unwrap(), Vec::new());
    let length = file.metadata().unwrap().len();
    (&mut file).take(MOST).read_to_end(&mut bytes).unwrap();
    if length > MOST {
        let mut second = vec![0; MOST.min(length / 2) as usize];
        file.read_exact_at(&mut second, length / 2).unwrap();
        bytes.extend(second);
    }
    bytes
}

fn assert_no_secret(folder: &Path) {
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            assert_no_secret(&path);
        } else if path.is_file() {
            assert!(!contains(&stored(&path), SECRET), "{path:?}");
        }
    }
}

fn check_evidence(service: &Service) {
    let folder = service.0.folder.join("evidence");
    let exported =
        succeed(service.0.cfxctl(&["evidence", "export", "a", "--json", "--out"]).arg(&folder));
    let trace = Trace::from_json(&exported).unwrap();
    assert_eq!(trace.source_image_id, format!("sha256:{}", sha256_hex(b"an unseen version")));
    assert_eq!(Some(&trace.release), status(&service.0, &["--recorded"])[0].release.as_ref());
    let verify = |key: &str, options: &[&str]| {
        let mut command =
            service.0.cfxctl(&["evidence", "verify", "--json", "--operator-key", key]);
        command.arg(&folder).args(options).env("CFX_STATE_DIR", "/nonexistent/state");
        command
    };
    let (key, simulated) = (&trace.operator_key, &["--allow-simulated"]);
    assert_eq!(succeed(&mut verify(key, simulated)), exported);
    assert_fails(&mut verify(key, &[]), 1, &["it is simulated"]);
    assert_fails(&mut verify(&"11".repeat(32), simulated), 1, &["not signed by"]);

    // The workload's own report holds for its data alone, and the agent's does not pass for one.
    let [data, report] = ["data", "report"].map(|name| service.0.folder.join(name));
    let claim =
        [simulated[0], "--data", data.to_str().unwrap(), "--report", report.to_str().unwrap()];
    let answer = service.ask("a", "printf 'a TLS key' | nc -NU /.cfx/attest.sock");
    service.0.write("data", "a TLS key").write("report", answer);
    let vouched = Trace::from_json(&succeed(&mut verify(key, &claim))).unwrap().data_sha256;
    assert_eq!(vouched, Some(sha256_hex(b"a TLS key")));
    service.0.write("data", "another key");
    assert_fails(&mut verify(key, &claim), 1, &["report-data: found"]);

    fs::write(folder.join("bzImage"), "another kernel").unwrap();
    assert_fails(&mut verify(key, simulated), 1, &["bzImage is not the release's"]);
}

fn check_restart(service: &Service) {
    assert!(service.ask("a", "cat /proc/sys/kernel/printk").starts_with("0\t"));
    service.ask("a", "kill -9 $PPID");
    eventually("the server is back", || {
        let guest = status(&service.0, &[]).remove(0);
        (guest.health, guest.restarts) == (Health::Healthy, 1)
    });
    assert_eq!(succeed(&mut service.0.cfxctl(&["logs", "a"])), b"started\nstarted\n");
    let metrics = String::from_utf8(succeed(&mut service.0.cfxctl(&[
        "status",
        "--recorded",
        "--prometheus",
    ])))
    .unwrap();
    let restarts = metrics.lines().find(|line| line.starts_with("cfx_guest_restarts{guest=\"a\""));
    assert!(restarts.unwrap().ends_with("simulated=\"true\"} 1"), "{metrics}");
}

fn check_adoption(service: &Service) {
    service.0.write("state/fleet.sqlite", "not a database");
    assert_fails(&mut service.0.cfxctl(&["status"]), 2, &["fleet.sqlite is damaged", "adopt"]);
    service.0.write("state/fleet.sqlite", "");
    for mut command in [service.0.cfxctl(&["status"]), service.0.on_workload(&["rollout"])] {
        assert_fails(&mut command, 2, &["has lost the records of: a."]);
    }
    service.configure("guest.cpus = 2");
    let causes = ["report is refused", "measurement: found"];
    assert_fails(&mut service.0.on_workload(&["enroll", "vm", "a"]), 1, &causes);
    service.configure("");
    let processes = service.0.processes();
    assert!(service.run(&["enroll", "vm", "a"]).starts_with("a: healthy"));
    assert_eq!((processes.len(), &processes), (1, &service.0.processes()));
}

fn check_changed_block(service: &Service) {
    let path = service.0.folder.join("state/guests/a/disk.img");
    let offset =
        stored(&path).windows(14).position(|text| text == b"an unread file").unwrap() as u64;
    let disk = File::options().write(true).open(path).unwrap();
    for half in [0, disk.metadata().unwrap().len() / 2] {
        disk.write_all_at(b"A", half + offset).unwrap();
    }
    assert_eq!(service.ask("a", "cat /unread"), "");
    let guest = status(&service.0, &[]).remove(0);
    assert!(guest.detail.as_ref().unwrap().contains("changed a block"), "{guest:?}");
    service.run(&["rollout"]);
    assert_eq!(service.ask("a", "cat /unread"), "an unread file");
}
