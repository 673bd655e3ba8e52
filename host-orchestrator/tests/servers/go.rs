//! Debian's programs in Go, protected at the first try and then given other work.

use rustix::process::Signal;

use crate::harness::{Sandbox, assert_protected, text};
use crate::site::{Site, free_port, random_bytes};
use crate::stock::assert_first_try;
use crate::waiting::eventually;

#[test]
fn age_decrypts() {
    let sandbox = Sandbox::new();
    sandbox.write("large", random_bytes(1, 4 << 20));
    for (identity, message) in [("one", "message1"), ("other", "large")] {
        sandbox.run(0, &format!("age-keygen -o {identity}"));
        sandbox.run(0, &format!("age -e -i {identity} -o {message}.age {message}"));
    }
    let verification =
        sandbox.harden("--secret-file one -- age -d -i one message1.age").verification;
    assert_protected(&verification);
    // The key is decoded by scans of an alphabet, and must still be secret after them.
    assert!(verification.after.unwrap().secret_stores > verification.before.secret_stores / 2);
    sandbox.assert_same_output("age", "out/bin/age", "-d -i other large.age");
}

#[test]
#[ignore = "derives keys by scrypt under the analyzer"]
fn soak_restic_restores_and_backs_up() {
    const OPTIONS: &str = "--quiet --no-cache --password-file password --repo repository";
    let sandbox = Sandbox::new();
    sandbox.write("password", "a throwaway password\n");
    sandbox.run(0, &format!("restic {OPTIONS} init"));
    sandbox.run(0, &format!("restic {OPTIONS} backup message1"));
    sandbox.harden(&format!(
        "--secret-file password -- restic {OPTIONS} --no-lock dump latest message1"
    ));
    assert_first_try(&sandbox);

    let large = random_bytes(1, 32 << 20);
    sandbox.write("large", &large);
    sandbox.run(0, &format!("out/bin/restic {OPTIONS} backup large"));
    sandbox.run(0, &format!("restic {OPTIONS} check --read-data"));
    assert!(sandbox.run(0, &format!("out/bin/restic {OPTIONS} dump latest large")).stdout == large);
}

#[test]
#[ignore = "a long run"]
fn soak_etcd_keeps_what_it_is_given_over_tls() {
    let site = Site::of("nginx");
    let (sandbox, port) = (&site.sandbox, site.port);
    let [clients, peers] =
        [format!("https://127.0.0.1:{port}"), format!("http://127.0.0.1:{}", free_port())];
    let arguments = format!(
        "--data-dir data --cert-file staging/tls.crt --key-file staging/tls.key \
         --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
         --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
    );
    let curl =
        format!("curl -q --silent --fail --noproxy 127.0.0.1 --cacert staging/tls.crt {clients}");
    sandbox.harden(&format!(
        "--secret-file staging/tls.key --ready-run '{curl}/health' --exercise '{curl}/version' -- etcd {arguments}"
    ));
    assert_first_try(sandbox);

    let ask = |call: &str, body: String| {
        text(&sandbox.run(0, &format!("{curl}/v3/kv/{call} --data '{body}'")).stdout)
    };
    // Eight digits are valid base64.
    let pairs =
        (0..200).map(|number| (format!("{number:08}"), format!("{:08}", 7 * number).repeat(50)));
    for program in ["out/bin/etcd", "etcd"] {
        let mut server = site.serve(&format!("{program} {arguments}"));
        eventually("etcd leads", || {
            sandbox.command(&format!("{curl}/health")).output().unwrap().status.success()
        });
        for (key, value) in pairs.clone() {
            if program != "etcd" {
                ask("put", format!(r#"{{"key": "{key}", "value": "{value}"}}"#));
            }
            assert!(ask("range", format!(r#"{{"key": "{key}"}}"#)).contains(&value));
        }
        server.stop(Signal::TERM);
    }
}
