//! Caddy, which is written in Go, profiled on one request.

use rustix::process::Signal;

use crate::harness::text;
use crate::https::{Client, VERSIONS};
use crate::site::{Site, random_bytes};

const ARGUMENTS: &str = "run --config caddy.json";

#[test]
#[ignore = "translates 37 MB of Go"]
fn soak_caddy_serves_many_clients_at_once() {
    let site = Site::of("caddy");
    site.localize("Caddyfile");
    // Only in this form can it be told to leave the home folder alone.
    site.sandbox.write("caddy.json", site.sandbox.run(0, "caddy adapt").stdout);
    site.edit("caddy.json", r#""admin":{"#, r#""admin":{"config":{"persist":false},"#);
    site.harden_for_https("", "", &format!("caddy {ARGUMENTS}"));
    site.assert_verified();

    let large = random_bytes(1, 1 << 20);
    site.sandbox.write("large", &large);
    let mut server = site.serve(&format!("out/bin/caddy {ARGUMENTS}"));
    std::thread::scope(|scope| {
        for version in VERSIONS.repeat(4) {
            let (client, large) = (Client::new(&site, version), &large);
            scope.spawn(move || {
                for _ in 0..50 {
                    let mut connection = client.connect();
                    connection.get("/large", "").assert_is(200, large);
                    connection
                        .get("/large", "Range: bytes=7-99\r\n")
                        .assert_is(206, &large[7..100]);
                    assert_eq!(connection.get("/missing", "").status(), 404);
                }
            });
        }
    });
    let over_http2 = format!(
        "curl -q --silent --fail --noproxy * --cacert staging/tls.crt --http2 \
         --output copy --write-out %{{http_version}} https://127.0.0.1:{}/large",
        site.port
    );
    assert_eq!(text(&site.sandbox.run(0, &over_http2).stdout), "2");
    assert!(site.sandbox.read("copy") == large);
    assert_eq!(server.stop(Signal::INT), Some(0));
}
