//! minisign, profiled on one signature.

use crate::site::{Site, random_bytes};

const HARDENED: &str = "out/bin/minisign";

#[test]
fn minisign_signs_verifies_and_makes_keys() {
    let site = Site::of("minisign");
    let sandbox = &site.sandbox;
    let sign = "-S -t comment -x /dev/stdout -s staging/minisign.key -m";
    sandbox.harden(&format!("--secret-file staging/minisign.key -- minisign {sign} message"));
    site.assert_verified();

    sandbox.write("large", random_bytes(1, 20 << 20));
    sandbox.write("empty", "");
    for arguments in ["large", "empty", "large -l", "message -c untrusted"] {
        sandbox.assert_same_output("minisign", HARDENED, &format!("{sign} {arguments}"));
    }
    sandbox.run(0, &format!("{HARDENED} -G -W -s new.key -p new.pub"));
    sandbox.run(0, &format!("{HARDENED} -S -s new.key -m large"));
    sandbox.assert_same_output("minisign", HARDENED, "-V -p new.pub -m large");
    sandbox.run(1, &format!("{HARDENED} -V -p staging/minisign.pub -m large"));
    sandbox.run(1, &format!("{HARDENED} -V -p new.pub -m message -x large.minisig"));
}

#[test]
#[ignore = "the key's password goes through scrypt, in 1 GiB"]
fn soak_minisign_opens_a_key_with_a_password() {
    let site = Site::of("minisign");
    let sign = "-S -t comment -m message";
    site.sandbox.harden(&format!(
        "--secret-file staging/minisign.key -- minisign {sign} -s staging/minisign.key"
    ));
    site.sandbox.shell(0, "printf 'right\\nright\\n' | minisign -G -s new.key -p new.pub");
    site.sandbox.shell(2, &format!("echo wrong | {HARDENED} {sign} -s new.key"));
    site.sandbox.shell(0, &format!("echo right | {HARDENED} {sign} -s new.key"));
    site.sandbox.run(0, "minisign -V -p new.pub -m message");
}
