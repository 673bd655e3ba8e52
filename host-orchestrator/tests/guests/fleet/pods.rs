//! Guests that Kubernetes would start. A pod's own command runs here, on an address of the loopback.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Instant;
use std::{env, fs, thread};

use base64::prelude::{BASE64_STANDARD, Engine};
use cfx_attestation::measure::{Launch, SNP_ACTIVE, measure};
use cfx_formats::enrollment::Health;
use serde_json::Value;

use super::serve::Daemon;
use super::service::{SECRET, SERVER, Service, contains, status};
use super::stand_in;
use crate::image_builder::succeed;
use crate::project::assert_fails;
use crate::waiting::eventually;

/// Returns the folder.
fn export(service: &Service, serve: &str) -> PathBuf {
    let out = service.0.folder.join("pods");
    let words = [
        "kubernetes",
        "export",
        "web",
        "--image=registry.example/web:1",
        "--serve",
        serve,
        "--out",
    ];
    service.run(&[&words[..], &[out.to_str().unwrap()]].concat());
    out
}

/// Does a kubelet's part, with folders of the test's for those of the image. Returns the pod, and its
/// readiness probe.
fn start_pod(out: &Path, name: &str, address: &str) -> (Daemon, impl FnMut() -> bool + use<>) {
    let manifests: Value =
        serde_json::from_slice(&fs::read(out.join("manifests.json")).unwrap()).unwrap();
    let container = &manifests["items"][0]["spec"]["template"]["spec"]["containers"][0];
    let words = |list: &Value| {
        let expand = |word: &Value| {
            let word =
                word.as_str().unwrap().replace("$(POD_NAME)", name).replace("$(POD_IP)", address);
            word.replace("/guest", "guest").replace("/scratch", &format!("scratch-{name}"))
        };
        Vec::from_iter(list.as_array().unwrap().iter().map(expand))
    };
    let (command, probe) =
        (words(&container["command"]), words(&container["readinessProbe"]["exec"]["command"]));
    let mut pod = Command::new(out.join(&command[0]));
    pod.args(&command[1..]).args(words(&container["args"])).current_dir(out);
    pod.env_clear().env("PATH", env::var_os("PATH").unwrap());
    let mut check = Command::new(&probe[0]);
    check.args(&probe[1..]).current_dir(out);
    (Daemon::start(&mut pod), move || check.status().unwrap().success())
}

#[test]
fn a_pod_holds_no_secret_and_gets_its_own_from_serve() {
    let service = Service::new();
    service.release("1", SERVER);
    let serve = Daemon::serve(&service.0, &["--interval=1", "--listen=127.0.0.1:0"]);
    let out = export(&service, &serve.address("pods"));
    let key = fs::read_to_string(service.0.folder.join("state/operator.key")).unwrap();
    for name in ["manifests.json", "Containerfile", "guest/pod.json", "guest/initramfs"] {
        let bytes = fs::read(out.join(name)).unwrap();
        assert!(
            !contains(&bytes, SECRET) && !contains(&bytes, key.lines().nth(1).unwrap()),
            "{name}"
        );
    }

    // Its port is fixed, so each run of this test has another address.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let (pod, mut is_ready) =
        start_pod(&out, "web-1", &format!("127.{}.{b}.{}", a | 128, c.clamp(1, 254)));
    eventually("the pod is ready", &mut is_ready);
    assert_eq!(service.ask("web-1", "cat /run/key /version"), format!("{SECRET}1"));
    service.release("2", SERVER);
    service.run(&["rollout"]);
    assert_eq!(service.ask("web-1", "cat /version"), "2");
    assert_fails(&mut service.0.cfxctl(&["stop", "web-1"]), 2, &["its Deployment"]);
    pod.end();
    serve.wait_for("forgot the pod web-1");

    // Later pods get what was rolled out, and one that measures otherwise gets nothing.
    let mut description = stand_in::description(&out);
    let heard = stand_in::run(&description, "web-2", &serve.address("pods"));
    assert_eq!(heard.recv().unwrap(), SECRET.as_bytes());
    eventually("it is recorded", || {
        status(&service.0, &["--recorded"]).iter().any(|it| it.health == Health::Healthy)
    });
    assert!(service.run(&["rollout"]).contains("0 to update, 1 up to date"));
    description["launch"]["measurement"] = "00".repeat(48).into();
    let heard = stand_in::run(&description, "web-3", &serve.address("pods"));
    serve.wait_for("measurement: found");
    assert!(heard.try_recv().is_err());
    service.command(&["stop", "--forget", "web-2"]);
}

#[test]
#[ignore = "a measurement"]
fn soak_serve_admits_a_thousand_stand_in_guests() {
    const GUESTS: usize = 1000;
    let files = rustix::process::Resource::Nofile;
    let maximum = rustix::process::getrlimit(files).maximum;
    rustix::process::setrlimit(files, rustix::process::Rlimit { current: maximum, maximum })
        .unwrap();
    let service = Service::new();
    service.release("1", SERVER);
    let serve = Daemon::serve(&service.0, &["--listen=127.0.0.1:0"]);
    let description = stand_in::description(&export(&service, &serve.address("pods")));

    let (start, address) = (Instant::now(), serve.address("pods"));
    let guests = Vec::from_iter(
        (0..GUESTS).map(|index| stand_in::run(&description, &format!("web-{index}"), &address)),
    );
    guests.iter().for_each(|heard| assert_eq!(heard.recv().unwrap(), SECRET.as_bytes()));
    eventually("all are admitted", || serve.said().matches("admitted the pod").count() == GUESTS);
    let seconds = start.elapsed().as_secs_f64();
    serve.end();
    println!("{GUESTS} guests admitted in {seconds:.1} s");
    let recorded = status(&service.0, &["--recorded"]);
    assert_eq!(recorded.iter().filter(|it| it.health == Health::Healthy).count(), GUESTS);
    fs::remove_dir_all(service.0.folder.join("state/guests")).unwrap();
}

#[test]
#[ignore = "needs micromamba, for conda-forge's programs"]
fn soak_a_real_api_server_accepts_the_manifests() {
    let service = Service::new();
    let folder = &service.0.folder;
    let programs = crate::fleet::registry::from_conda_forge(&["kubernetes-server", "etcd"]);
    service.configure_with("", |it| it.replace("[7000]", "[7000, '53/udp']"));
    service.release("1", SERVER);
    let manifests: Value = serde_json::from_slice(
        &fs::read(export(&service, "cfx.example:7843").join("manifests.json")).unwrap(),
    )
    .unwrap();
    let nightly = [
        "schedule",
        "kubernetes",
        "--image=cfx:1",
        "--workload=w.toml",
        "--connect=qemu+ssh://h/system",
    ];
    let cron_job: Value = serde_json::from_str(&service.command(&nightly)).unwrap();

    let [client, peer, api] = [(); 3]
        .map(|()| TcpListener::bind("127.0.0.1:0").unwrap())
        .map(|it| it.local_addr().unwrap());
    let run = |program: &str, arguments: String| {
        Daemon::start(
            Command::new(programs.path().join("bin").join(program))
                .args(arguments.split_whitespace())
                .current_dir(folder),
        )
    };
    succeed(Command::new("openssl").args(["genrsa", "-out", "accounts.key"]).current_dir(folder));
    service.0.write("tokens", "token,tester,1,system:masters\n");
    let _etcd = run(
        "etcd",
        format!(
            "--data-dir=etcd --listen-client-urls=http://{client} --advertise-client-urls=http://{client} \
             --listen-peer-urls=http://{peer}"
        ),
    );
    let _api = run(
        "kube-apiserver",
        format!(
            "--etcd-servers=http://{client} --bind-address=127.0.0.1 --secure-port={} --cert-dir=certificates \
             --advertise-address=192.0.2.1 --endpoint-reconciler-type=none --allow-privileged --token-auth-file=tokens \
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
             --service-account-issuer=tester --service-cluster-ip-range=198.51.100.0/24",
            api.port()
        ),
    );
    let ask = |path: &str, object: Option<&Value>| {
        let mut curl = Command::new("curl");
        curl.args([
            "--silent",
            "--insecure",
            "--noproxy",
            "*",
            "--header",
            "Authorization: Bearer token",
        ]);
        curl.args(object.iter().flat_map(|it| ["--json".into(), it.to_string()]));
        String::from_utf8(curl.arg(format!("https://{api}/{path}")).output().unwrap().stdout)
            .unwrap()
    };
    eventually("the API server is ready", || {
        thread::sleep(std::time::Duration::from_secs(1));
        ask("readyz", None) == "ok"
    });
    let create = |object: &Value| {
        let (version, kind) =
            (object["apiVersion"].as_str().unwrap(), object["kind"].as_str().unwrap());
        let (top, kind) = (if version == "v1" { "api" } else { "apis" }, kind.to_lowercase());
        let answer = ask(
            &format!("{top}/{version}/namespaces/default/{kind}s?fieldValidation=Strict"),
            Some(object),
        );
        serde_json::from_str::<Value>(&answer).unwrap()
    };
    let mut mistyped = manifests["items"][0].clone();
    mistyped["spec"]["replica"] = 1.into();
    assert_eq!(create(&mistyped)["code"], 400);
    for object in manifests["items"].as_array().unwrap().iter().chain([&cron_job]) {
        let created = create(object);
        assert_eq!(created["kind"], object["kind"], "{created:#}");
    }
}

#[test]
fn kata_gets_the_image_the_patches_and_the_measurement_of_its_own_boot_files() {
    let service = Service::new();
    let (project, folder) = (&service.0, &service.0.folder);
    let sha256 = crate::firmware::write_foreign(&folder.join("own.fd"));
    service
        .configure(&format!("guest.firmware = 'own.fd'\nattestation.firmware_sha256 = '{sha256}'"));
    service.release("1", SERVER);
    project.write("vmlinuz", "a kernel").write("initrd", "Kata's agent");
    let files = ["--kernel=vmlinuz", "--initrd=initrd", "--append=quiet"];
    succeed(project.on_workload(&["kata", "export", "--out=kata"]).args(files).current_dir(folder));

    let id = |image| crate::image_builder::open(folder, image).unwrap().id;
    assert_eq!(id("kata/image"), id("workload.release/image"));
    assert!(folder.join("kata/kernel/options.config").exists());
    let measurement = measure(&Launch {
        ovmf: &folder.join("kata/OVMF.fd"),
        kernel: &folder.join("vmlinuz"),
        initrd: Some(&folder.join("initrd")),
        command_line: "quiet",
        vcpus: 1,
        vcpu_type: "EPYC-Milan",
        guest_features: SNP_ACTIVE,
    });
    let message: Value =
        serde_json::from_slice(&fs::read(folder.join("kata/reference-values.json")).unwrap())
            .unwrap();
    let payload = BASE64_STANDARD.decode(message["payload"].as_str().unwrap()).unwrap();
    let payload: Value = serde_json::from_slice(&payload).unwrap();
    assert_eq!(payload["snp_launch_measurement"][0], hex::encode(measurement.unwrap()));
}
