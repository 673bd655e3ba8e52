//! What a workload finds in its guest, and the ways to drive it.

use cfx_formats::profile::sha256_hex;
use cfxctl::hosts::HostOptions;
use cfxctl::workload::container::{Container, overridden};
use cfxctl::workload::file::WorkloadFile;
use cfxctl::workload::staging::Staging;
use serde_json::json;
use tar::EntryType;

use crate::image_builder::Layer;
use crate::project::Project;

const WORKLOAD: &str = r#"
args = ["cat"]
env.COLOUR = "blue"
ports = [7]
ready.run = "test -e /data/started"
egress = [{ production = "db.example:5432", staging = "host.cfx.internal:GREETER" }]
volumes = [{ path = "/new/volume" }]

[[secrets.files]]
path = "/var/run/key"
staging = "key"

[[exercise]]
port = 7
input = "through the port"

[[exercise]]
host = ["bash", "-c", "exec 3<>/dev/tcp/127.0.0.1/$CFX_PORT_7; cat key >&3; head -c 9 <&3"]

[[exercise]]
run = "cat - /run/key; id -u; id -G; echo $COLOUR $SHAPE $HOME $PWD >/dev/stdout; exit 3"
input = "input "
status = 3

[[exercise]]
client = ["stat", "-c", "%F %a %u %h", "/run/key", "/twin", "/pipe", "/shared"]

[[exercise]]
client = "tcpclient -HRl0 db.example 5432 sh -c 'cat <&6 >/new/volume/heard'; cat /new/volume/heard"
"#;

#[test]
fn a_server_behind_a_script_is_exercised_in_every_way() {
    exercise_a_server(None);
}

pub fn exercise_a_server(connect: Option<String>) {
    let entrypoint = "#!/bin/sh -e\n: >/data/started\nexec tcpserver -HRl0 0 7 \"$@\"";
    let layer = Layer::default()
        .owned("entrypoint", entrypoint, 0o755, 0)
        .file("etc/passwd", "app:x:10:20::/home/app:/bin/sh")
        .file("etc/group", "keys:x:30:app")
        .folder("data", 0o700, 10)
        .folder("shared", 0o3750, 6)
        .folder("run", 0o755, 0)
        .symlink("var/run", "/run")
        .owned("tool", "x", 0o4711, 70_000)
        .hard_link("twin", "tool")
        .entry(EntryType::Fifo, "pipe", "", b"", (0o620, 5));
    let run = json!({
        "Entrypoint": ["/entrypoint"], "Cmd": ["false"], "User": "app", "WorkingDir": "/work",
        "Env": ["COLOUR=red", "SHAPE=round"], "StopSignal": "SIGUSR1",
    });
    let project = Project::new(layer, run);
    let port = crate::fleet::network::greeter("127.0.0.1", "a stand-in").to_string();
    project.write("key", "throwaway").workload(&WORKLOAD.replace("GREETER", &port));

    let workload = WorkloadFile::load(&project.folder).unwrap();
    let image = workload.open_image(&project.folder.join("unpacked")).unwrap();
    let run = overridden(image.run_config(), &workload.settings);
    let container = Container::new(image, run, project.folder.join("root")).unwrap();
    let host = HostOptions { connect, simulate: true };
    let staging = Staging::new(&workload, &host, &project.folder.join("boot")).unwrap();
    let seen = staging.rehearse("Testing", &container).unwrap().witnessed;

    let output = |text: &str| sha256_hex(text.as_bytes());
    let files =
        "regular file 400 10 1\nregular file 4711 70000 2\nfifo 620 5 1\ndirectory 3750 6 2\n";
    let expected = [
        output("through the port"),
        "0".into(),
        output("throwaway"),
        "3".into(),
        output("input throwaway10\n20 30\nblue round /home/app /work\n"),
        "0".into(),
        output(files),
        "0".into(),
        output("a stand-in"),
        (128 + rustix::process::Signal::USR1.as_raw()).to_string(),
    ];
    assert_eq!(Vec::from_iter(seen.into_iter().flat_map(|it| it.value)), expected);
}
