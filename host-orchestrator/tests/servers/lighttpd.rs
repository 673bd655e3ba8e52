//! lighttpd with a password file, profiled on one request with the right password.

use openssl::base64;
use rustix::process::Signal;

use crate::harness::text;
use crate::https::{Client, VERSIONS};
use crate::malformed;
use crate::site::{Site, random_bytes};

const ORIGINAL: &str = "/usr/sbin/lighttpd";
const ARGUMENTS: &str = "-D -f lighttpd.conf";

#[test]
fn lighttpd_admits_whom_its_password_file_names() {
    let site = Site::of("lighttpd");
    site.localize("lighttpd.conf");
    site.harden_for_https(
        "--secret-file staging/passwords --stop-signal INT",
        "--user \"$(cat staging/passwords)\"",
        &format!("{ORIGINAL} {ARGUMENTS}"),
    );
    site.assert_verified();
    site.sandbox.write("large", random_bytes(1, 8 << 20));
    let [expected, answers] = [ORIGINAL, "out/bin/lighttpd"].map(|program| {
        let mut server = site.serve(&format!("{program} {ARGUMENTS}"));
        let answers = drive(&site);
        assert_eq!(server.stop(Signal::INT), Some(0));
        answers
    });
    assert_eq!(answers, expected);
}

fn drive(site: &Site) -> Vec<String> {
    let long = format!("carol:{}", "long".repeat(50));
    site.sandbox.write("staging/passwords", format!("# users\nalice:first\nbob:se:cond\n{long}\n"));
    let large = site.sandbox.read("large");
    for client in VERSIONS.map(|version| Client::new(site, version)) {
        let get = |path, login: &str| {
            let login = base64::encode_block(login.as_bytes());
            client.connect().get(path, &format!("Authorization: Basic {login}\r\n"))
        };
        for login in ["alice:first", "bob:se:cond", &long] {
            get("/large", login).assert_is(200, &large);
        }
        // Each refusal is held back for a second.
        std::thread::scope(|scope| {
            for login in
                ["alice:firs", "alice:first1", "alice:", "bob:first", "dave:first", "alice"]
            {
                scope.spawn(move || assert_ne!(get("/large", login).status(), 200, "{login}"));
            }
        });
        assert_eq!(get("/missing", "alice:first").status(), 404);
        assert_eq!(client.connect().get("/", "").status(), 401);
    }
    let over_http2 = format!(
        "curl -q --silent --fail --noproxy * --cacert staging/tls.crt --http2 --user alice:first \
         --output copy --write-out %{{http_version}} https://127.0.0.1:{}/large",
        site.port
    );
    assert_eq!(text(&site.sandbox.run(0, &over_http2).stdout), "2");
    assert!(site.sandbox.read("copy") == large);
    malformed::answers(site)
}
