//! ssh-agent, profiled on one Ed25519 key that arrives over its socket.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Output;

use openssl::base64;
use rustix::process::Signal;

use crate::core_dump;
use crate::harness::{expect_status, text};
use crate::site::{Server, Site};

const ORIGINAL: &str = "/usr/bin/ssh-agent";
const HARDENED: &str = "out/bin/ssh-agent";
const KEYS: [(&str, &str); 6] = [
    ("staging", "ed25519"),
    ("ed25519", "ed25519"),
    ("p256", "ecdsa -b 256"),
    ("p384", "ecdsa -b 384"),
    ("p521", "ecdsa -b 521"),
    ("rsa", "rsa -b 2048"),
];

#[test]
fn ssh_agent_handles_other_keys_and_requests_and_keeps_its_key_out_of_cores() {
    let site = Site::of("ssh-agent");
    for (name, kind) in KEYS {
        site.sandbox.run(0, &format!("ssh-keygen -q -N '' -C {name} -t {kind} -f {name}"));
    }
    site.sandbox.harden(&format!(
        "--secret-socket agent --ready agent \
         --exercise 'export SSH_AUTH_SOCK=agent; ssh-add staging && ssh-add -T staging.pub' \
         -- {ORIGINAL} -D -a agent"
    ));
    site.assert_verified();
    site.sandbox.write("askpass", "#!/bin/sh\necho \"$PASSWORD\"\n");
    fs::set_permissions(site.sandbox.path("askpass"), Permissions::from_mode(0o700)).unwrap();
    let [expected, transcript] = [ORIGINAL, HARDENED].map(|program| {
        let mut server = start(&site, program);
        (drive(&site), server.stop(Signal::TERM))
    });
    assert_eq!(transcript, expected);
    assert_key_is_masked_at_rest(&site);
}

fn start<'a>(site: &'a Site, program: &str) -> Server<'a> {
    let socket = site.sandbox.path("agent");
    let command = format!("{program} -D -a {}", socket.display());
    site.start(&command, |listeners| listeners.unix.contains(&socket))
}

#[track_caller]
fn client(site: &Site, status: i32, script: &str) -> Output {
    let mut command = site.sandbox.command("sh -e -c");
    command.arg(script).env("SSH_AUTH_SOCK", "agent");
    command.env("SSH_ASKPASS", "./askpass").env("SSH_ASKPASS_REQUIRE", "force");
    expect_status(status, command.output().unwrap())
}

fn drive(site: &Site) -> Vec<Output> {
    let mut transcript = Vec::new();
    let mut ask = |status, script: &str| transcript.push(client(site, status, script));
    ask(1, "ssh-add -l");
    for (name, _) in KEYS {
        ask(0, &format!("ssh-add {name}; ssh-add -T {name}.pub"));
        // With no private half beside the public one, only the agent can sign.
        ask(
            0,
            &format!(
                "cp {name}.pub signer.pub; ssh-keygen -Y sign -n test -f signer.pub <message1 >{name}.sig
                 ssh-keygen -Y check-novalidate -n test -s {name}.sig <message1"
            ),
        );
    }
    // These two kinds of signature are deterministic.
    ask(0, "cat ed25519.sig rsa.sig; ssh-add -L");
    ask(0, "PASSWORD=right ssh-add -x");
    ask(1, "ssh-add -T rsa.pub");
    ask(1, "PASSWORD=wrong ssh-add -X");
    ask(0, "PASSWORD=right ssh-add -X; ssh-add -T rsa.pub");
    ask(0, "ssh-add -d p384; ssh-add -l");
    ask(1, "ssh-add -T p384.pub");
    ask(0, "ssh-add -t 3600 p384; ssh-add -T p384.pub; ssh-add -D");
    ask(1, "ssh-add -l");
    transcript
}

/// With a key that the analysis never saw. The original shields it, but with a prekey in the same core.
fn assert_key_is_masked_at_rest(site: &Site) {
    let seed = ed25519_seed(&site.sandbox.read("ed25519"));
    // Signing works on the two halves of the seed's hash, and the first gives the key away too.
    let expanded = openssl::sha::sha512(&seed);
    for program in [ORIGINAL, HARDENED] {
        let mut server = start(site, program);
        client(site, 0, "ssh-add ed25519; ssh-add -T ed25519.pub");
        let core = core_dump::take(&site.sandbox, server.pid());
        let unshielded = core_dump::unshielded_ssh_keys(&core).concat();
        if program == ORIGINAL {
            assert!(unshielded.windows(seed.len()).any(|window| window == seed));
        } else {
            assert_eq!(unshielded, b"");
            assert_eq!(core_dump::traces(&core, &seed), [""; 0]);
            assert_eq!(core_dump::traces(&core, &expanded), [""; 0]);
        }
        client(site, 0, "ssh-add -T ed25519.pub");
        server.stop(Signal::TERM);
    }
}

/// An unencrypted key file has the 64 bytes of seed and public key after their length.
fn ed25519_seed(file: &[u8]) -> Vec<u8> {
    let encoded: String = text(file).lines().filter(|line| !line.starts_with('-')).collect();
    let bytes = base64::decode_block(&encoded).unwrap();
    let length = bytes.windows(4).position(|window| window == [0, 0, 0, 64]).unwrap();
    bytes[length + 4..][..32].to_vec()
}
