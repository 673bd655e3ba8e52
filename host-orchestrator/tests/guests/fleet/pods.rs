//! Guests that Kubernetes would start. A pod's own command runs here, on an address of the loopback.

use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};
use std::{fs, thread};

use cfx_formats::enrollment::Health;
use cfxctl::fleet::state::{State, VolumeRecord};
use serde_json::Value;

use super::serve::Daemon;
use super::service::{SECRET, SERVER, Service, contains, status};
use super::stand_in;
use crate::image_builder::{checkout, succeed};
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

/// Does a kubelet's part for the exported container.
struct Kubelet {
    container: Value,
    name: &'static str,
    address: String,
    runtime: Box<Runtime>,
}

/// Gives the command that runs these words in the container.
type Runtime = dyn Fn(&[String]) -> Command;

impl Kubelet {
    fn new(
        out: &Path,
        name: &'static str,
        runtime: impl Fn(&[String]) -> Command + 'static,
    ) -> Self {
        let container =
            manifests(out)["items"][0]["spec"]["template"]["spec"]["containers"][0].take();
        // Its port is fixed, so each run of a test has another address.
        let [_, a, b, c] = std::process::id().to_be_bytes();
        let address = format!("127.{}.{b}.{}", a | 128, c.clamp(1, 254));
        Self { container, name, address, runtime: Box::new(runtime) }
    }

    /// With folders of the test's for those of the image.
    fn without_image(out: &Path, name: &'static str) -> Self {
        let folder = out.to_owned();
        fs::create_dir(folder.join("volumes")).unwrap();
        Self::new(out, name, move |words| {
            let here = |word: &String| {
                ["guest", "scratch", "volumes"]
                    .iter()
                    .fold(word.clone(), |word, it| word.replace(&format!("/{it}"), it))
            };
            let mut command = Command::new(&words[0]);
            command.args(words[1..].iter().map(here)).current_dir(&folder);
            command.env_clear().env("PATH", format!("{}:/usr/bin:/bin", folder.display()));
            command
        })
    }

    fn command(&self, lists: &[&str]) -> Command {
        let words =
            lists.iter().flat_map(|it| self.container.pointer(it).unwrap().as_array().unwrap());
        let expand = |word: &Value| {
            word.as_str()
                .unwrap()
                .replace("$(POD_NAME)", self.name)
                .replace("$(POD_IP)", &self.address)
        };
        (self.runtime)(&Vec::from_iter(words.map(expand)))
    }

    fn start(&self) -> Daemon {
        let mut pod = Daemon::start(&mut self.command(&["/command", "/args"]));
        let mut probe = self.command(&["/readinessProbe/exec/command"]);
        eventually("the pod is ready", || {
            thread::sleep(Duration::from_millis(300));
            assert!(pod.is_running());
            probe.status().unwrap().success()
        });
        pod
    }

    fn delete(&self, pod: Daemon) {
        succeed(&mut self.command(&["/lifecycle/preStop/exec/command"]));
        pod.end();
    }
}

fn manifests(out: &Path) -> Value {
    serde_json::from_slice(&fs::read(out.join("manifests.json")).unwrap()).unwrap()
}

const VOLUME: &str = "volumes = [{ path = '/data', size_mib = 16 }]";
/// Notes its stop signal in the volume, and cannot use a bad key.
const NOTING_SERVER: &str = "test \"$(cat /run/key)\" != bad || exit 4
    trap 'echo stopped >>/data/log; exit' TERM; tcpserver -RHl0 0 7000 sh & wait";

#[test]
fn a_pod_holds_no_secret_gets_its_own_from_serve_and_keeps_its_data() {
    let service = Service::new();
    service.configure(VOLUME);
    service.release("1", NOTING_SERVER);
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
    let controller = manifests(&out)["items"][0].take();
    assert_eq!(
        (&controller["kind"], &controller["spec"]["replicas"]),
        (&"StatefulSet".into(), &1.into())
    );

    let kubelet = Kubelet::without_image(&out, "web-0");
    let pod = kubelet.start();
    assert_eq!(service.ask("web-0", "cat /run/key /version"), format!("{SECRET}1"));
    service.release("2", NOTING_SERVER);
    service.run(&["rollout"]);
    assert_fails(&mut service.0.cfxctl(&["stop", "web-0"]), 2, &["StatefulSet"]);
    kubelet.delete(pod);
    assert!(status(&service.0, &["--recorded"]).is_empty());

    // Its successor gets what was rolled out, and the data, which shows both stop signals.
    let pod = kubelet.start();
    assert_eq!(service.ask("web-0", "cat /version /data/log"), "2stopped\nstopped\n");
    service.0.write("production.key", "bad");
    let words = ["kubernetes", "export", "web", "--image=web", "--serve=cfx:1", "--out=again"];
    assert_fails(&mut service.0.on_workload(&words), 1, &["is not replaced", "status 4"]);
    assert_eq!(service.ask("web-0", "cat /run/key"), SECRET);
    service.0.write("production.key", SECRET);
    pod.end();
    serve.wait_for("forgot the pod web-0");
    check_strangers(&service, &serve, stand_in::description(&out));
}

/// The cluster chooses names, disks and what is launched.
fn check_strangers(service: &Service, serve: &Daemon, mut description: Value) {
    let state = State::open(&service.0.folder.join("state")).unwrap();
    let record = state.volumes(Some("web-0")).unwrap().remove(0);
    state.save_volume(&VolumeRecord { guest: "vm".into(), claimed_for: None, ..record }).unwrap();
    let refused = |description: &Value, name, blank, cause| {
        let heard = stand_in::run_with(description, name, &serve.address("pods"), blank);
        serve.wait_for(cause);
        assert!(heard.try_recv().is_err());
    };
    refused(&description, "vm", true, "is no pod of this workload");
    refused(&description, "web-1", false, "holds data, and has no record");
    description["launch"]["measurement"] = "00".repeat(48).into();
    refused(&description, "web-2", true, "measurement: found");

    assert!(service.command(&["volume", "list"]).contains("web-0: /data, 16 MiB, on kubernetes"));
    let fails = |words: &[&str], cause| assert_fails(&mut service.0.cfxctl(words), 2, &[cause]);
    fails(&["volume", "backup", "web-0", "--out=backup"], "snapshot");
    fails(&["volume", "delete", "web-0", "/data"], "--forget");
    assert_fails(&mut service.0.on_workload(&["enroll", "vm", "web-0"]), 2, &["is on kubernetes"]);
    service.command(&["volume", "delete", "--forget", "web-0", "/data"]);
}

/// No registry is asked: Debian's own archive makes the base image.
#[test]
#[ignore = "needs root, and fetches Debian 13"]
fn soak_the_recipe_builds_an_image_in_which_a_pod_runs() {
    let service = Service::new();
    service.configure(VOLUME);
    service.release("1", NOTING_SERVER);
    let serve = Daemon::serve(&service.0, &["--interval=1", "--listen=127.0.0.1:0"]);
    let (out, work) = (export(&service, &serve.address("pods")), tempfile::tempdir().unwrap());
    let script = r#". "$0/scripts/apt.sh"
        mmdebstrap --quiet --variant=apt trixie base.tar "$(mirror)"
        b() { buildah --root "$PWD/store" --runroot "$PWD/run" --storage-driver vfs "$@"; }
        base=$(b from scratch) && b add "$base" base.tar / && b commit --rm "$base" docker.io/library/debian:13-slim
        b build --isolation chroot --pull=never --tag pod "$1"
        ln -s "$(b mount "$(b from --pull=never pod)")" root
        mkdir root/scratch root/volumes"#;
    succeed(
        Command::new("bash").args(["-ec", script]).arg(checkout()).arg(&out).current_dir(&work),
    );

    // passt cannot make its user namespace under a plain chroot.
    let enter = r#"mount --bind "$0" "$0" && cd "$0" && mount --rbind /dev dev && mount --rbind /proc proc
        pivot_root . mnt && cd / && exec "$@""#;
    let root = work.path().join("root").canonicalize().unwrap();
    let kubelet = Kubelet::new(&out, "web-0", move |words| {
        let mut command = Command::new("unshare");
        command.args(["--mount", "sh", "-ec", enter]).arg(&root).args(words);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin");
        command
    });
    kubelet.delete(kubelet.start());
    let pod = kubelet.start();
    assert_eq!(service.ask("web-0", "cat /data/log /run/key"), format!("stopped\n{SECRET}"));
    kubelet.delete(pod);
}

fn processor_seconds(process: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{process}/stat")).unwrap();
    let user_and_system = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    user_and_system.map(|ticks| ticks.parse::<f64>().unwrap() / 100.0).sum()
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
    for heard in guests {
        assert_eq!(heard.recv_timeout(Duration::from_secs(600)).unwrap(), SECRET.as_bytes());
    }
    eventually("all are admitted", || serve.said().matches("admitted the pod").count() == GUESTS);
    let seconds = start.elapsed().as_secs_f64();
    let [served, stood_in] = [serve.id(), std::process::id()].map(processor_seconds);
    serve.end();
    println!(
        "{GUESTS} guests admitted in {seconds:.1} s; processor time: {served:.1} s in serve, {stood_in:.1} s in the stand-ins"
    );
    let recorded = status(&service.0, &["--recorded"]);
    assert_eq!(recorded.iter().filter(|it| it.health == Health::Healthy).count(), GUESTS);
}

#[test]
#[ignore = "needs micromamba, for conda-forge's programs"]
fn soak_a_real_api_server_accepts_the_manifests() {
    let service = Service::new();
    let folder = &service.0.folder;
    let programs = crate::fleet::registry::from_conda_forge(&["kubernetes-server", "etcd"]);
    let exported = ["", VOLUME].map(|more| {
        service.configure_with(more, |it| it.replace("[7000]", "[7000, '53/udp']"));
        service.release("1", SERVER);
        manifests(&export(&service, "cfx.example:7843"))["items"].take()
    });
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
        thread::sleep(Duration::from_secs(1));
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
    let mut mistyped = exported[0][0].clone();
    mistyped["spec"]["replica"] = 1.into();
    assert_eq!(create(&mistyped)["code"], 400);
    for object in [&exported[0][0], &exported[0][1], &exported[1][0], &cron_job] {
        let created = create(object);
        assert_eq!(created["kind"], object["kind"], "{created:#}");
    }
}
