//! The nginx example on three guests, from its image to a kernel update.

use std::fs;
use std::process::Command;

use cfx_formats::document::Document;
use cfx_formats::enrollment::{GuestStatus, Health};
use cfx_formats::rollout::{Nightly, NightlyOutcome};

use super::service::status;
use crate::image_builder::succeed;
use crate::project::{Project, assert_fails};

/// No exercise asks for these, so production drifts.
const OTHER_CIPHERS: [&str; 4] =
    ["--tls13-ciphers", "TLS_CHACHA20_POLY1305_SHA256", "--curves", "P-384"];

#[test]
#[ignore = "two analyses under emulation"]
fn soak_nginx_goes_through_drift_nightly_a_bad_release_and_a_kernel_update() {
    let project = Project::plain();
    let read = |name: &str| fs::read_to_string(project.folder.join(name)).unwrap();
    fs::remove_dir_all(project.folder.join("image")).unwrap();
    succeed(project.cfxctl(&["init", "--preset", "nginx"]).arg(&project.folder));
    let settings = format!("rollout = {{ promote = true, hold = 2 }}\n{}", read("workload.toml"));
    project.write("workload.toml", &settings);
    make_production_key(&project);
    succeed(&mut project.on_workload(&["harden"]));
    for name in ["a", "b", "c"] {
        succeed(&mut project.on_workload(&["enroll", "vm", name]));
    }
    let first = serving(&project, &OTHER_CIPHERS);
    let drift = status(&project, &[])[0].drift_events;
    assert!(drift > 0);

    let nightly = || {
        let output = project.cfxctl(&["nightly", "--json"]).output().unwrap();
        println!("{}", String::from_utf8_lossy(&output.stderr));
        Nightly::from_json(&output.stdout).unwrap().workloads.remove(0)
    };
    let renewed = nightly();
    println!("{drift} drift events: {renewed:#?}");
    assert_eq!(renewed.outcome, NightlyOutcome::Promoted);
    assert!(matches!(&renewed.reasons[..], [reason] if reason.contains("drift")));
    assert!(renewed.differences.iter().any(|line| line.contains("secret stores")));
    let second = serving(&project, &[]);
    assert_ne!(second, first);

    project.write("bad.conf", "nonsense;");
    project.write(
        "workload.toml",
        settings.replace(r#"production = "nginx.conf""#, "production = 'bad.conf'"),
    );
    assert_fails(
        &mut project.on_workload(&["rollout"]),
        1,
        &["rolled back", "a: the workload ended"],
    );
    assert_eq!(serving(&project, &[]), second);

    // The kernel ignores what follows its image, and the measurement does not.
    succeed(project.cfxctl(&["kernel", "build", "--out"]).arg(project.folder.join("kernel")));
    project.write(
        "bzImage",
        [fs::read(project.folder.join("kernel/bzImage")).unwrap(), vec![0; 512]].concat(),
    );
    project.write("workload.toml", format!("guest.kernel = 'bzImage'\n{settings}"));
    let before = project.processes();
    succeed(&mut project.on_workload(&["rollout"]));
    assert!(project.processes().iter().all(|qemu| !before.contains(qemu)));
    assert_ne!(serving(&project, &[]), second);
}

fn make_production_key(project: &Project) {
    let script = "mkdir -p production && openssl req -x509 -nodes -subj /CN=localhost \
        -newkey ec -pkeyopt ec_paramgen_curve:P-256 -addext subjectAltName=IP:127.0.0.1 \
        -keyout production/tls.key -out production/tls.crt";
    succeed(Command::new("sh").args(["-c", script]).current_dir(&project.folder));
}

/// Fetches the page from each guest, and returns the release that they all run.
fn serving(project: &Project, options: &[&str]) -> String {
    let guests = status(project, &[]);
    assert_eq!(guests.len(), 3);
    for GuestStatus { health, release, ports, .. } in &guests {
        assert_eq!((*health, release), (Health::Healthy, &guests[0].release), "{guests:?}");
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--show-error",
            "--fail",
            "--noproxy",
            "*",
            "--cacert",
            "production/tls.crt",
        ]);
        curl.args(options).arg(format!("https://127.0.0.1:{}/", ports[0].host));
        let page = succeed(curl.current_dir(&project.folder));
        assert_eq!(page, fs::read(project.folder.join("index.html")).unwrap());
    }
    guests[0].release.clone().unwrap()
}
