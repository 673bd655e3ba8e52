//! `cfxctl kubernetes export`, `withdraw` and `run`

use std::fs;
use std::path::Path;
use std::time::Duration;

use cfx_formats::enrollment::PublishedPort;
use cfx_formats::receipts::Written;
use cfx_formats::volume::disk_mib;
use serde_json::{Value, json};

use super::arguments::{ExportPods, Kubernetes};
use crate::fleet::deploy::{self, Deployment};
use crate::fleet::launch::{Launch, Shape};
use crate::fleet::pod::{self, FIRMWARE, LEAVE, PodFile, READY};
use crate::fleet::revision::{INITRAMFS, KERNEL, Revision, short};
use crate::fleet::simulator::Simulator;
use crate::fleet::state::Offer;
use crate::fleet::{Error, Fleet};
use crate::hosts;
use crate::system::environment;
use crate::system::output_folder::OutputFolder;
use crate::terminal::{self, quoted};
use crate::workload::file::WorkloadFile;

const MANIFESTS: &str = "manifests.json";
const RECIPE: &str = "Containerfile";

/// Debian 13 has a QEMU that knows SEV-SNP.
const RECIPE_TEXT: &str = "\
FROM debian:13-slim
RUN apt-get update && apt-get install -y --no-install-recommends qemu-system-x86 passt libsqlite3-0 libssl3t64 \\
    && rm -rf /var/lib/apt/lists/*
COPY cfxctl /usr/bin/
COPY guest /guest
";

/// What Node Feature Discovery puts on a node that can launch SEV-SNP guests.
const SNP_LABEL: &str = "feature.node.kubernetes.io/cpu-security.sev.snp.enabled";
/// For QEMU, passt and `cfxctl`.
const OVERHEAD_MIB: u64 = 256;
/// For `serve` to reach a pod that leaves.
const NOTICE: Duration = Duration::from_secs(30);

pub fn run(command: &Kubernetes) -> Result<(), Error> {
    match command {
        Kubernetes::Export(options) => export(options),
        Kubernetes::Withdraw { workload, output } => withdraw(workload, output.json),
        Kubernetes::Run(options) => pod::run(options),
    }
}

fn export(options: &ExportPods) -> Result<(), Error> {
    check_words(options)?;
    let workload = WorkloadFile::load(&options.release.workload)?;
    if !workload.settings.is_server() {
        return Err(Error::Unfit(
            "a Deployment would run a job again and again; give the workload `ports` or `ready`"
                .into(),
        ));
    }
    let simulated = hosts::asks_to_simulate(options.simulate || workload.settings.guest.simulate)?;
    if !simulated && workload.settings.attestation.chip_ids.is_empty() {
        return Err(Error::Unfit(
            "anyone who reaches `serve` can announce a pod, so list the chips of the cluster's nodes in \
             attestation.chip_ids"
                .into(),
        ));
    }
    let mode = hosts::mode(&workload, simulated)?;
    let (out, fleet) = (OutputFolder::begin(&options.out)?, Fleet::of_workload(&workload.path)?);
    let _lock = fleet.state.lock_workload(&workload.path)?;
    let folder = options.release.release.clone().unwrap_or_else(|| workload.default_release());
    let deployment = Deployment::prepare(&fleet, Revision::publish(&fleet, &workload, &folder)?)?;
    let revision = &deployment.revision;
    deployment.check_origin(simulated)?;
    if !revision.manifest.volumes.is_empty() {
        try_values(&fleet, &deployment)?;
    }
    let (launch, boot) = (Launch::expected(&fleet, revision, &mode, None)?, revision.boot_files()?);

    let guest = out.path().join("guest");
    fs::create_dir(&guest).map_err(Error::at(&guest))?;
    let mut copies =
        vec![(boot.kernel, guest.join(KERNEL)), (boot.initramfs, guest.join(INITRAMFS))];
    copies.push((environment::EXECUTABLE.into(), out.path().join("cfxctl")));
    let mut shown = launch.clone();
    // The state's own paths are of no use to a pod.
    shown.shape.firmware = None;
    if let Some((path, _)) = &mut shown.platform {
        copies.push((std::mem::replace(path, FIRMWARE.into()), guest.join(FIRMWARE)));
    }
    copies
        .iter()
        .try_for_each(|(from, to)| fs::copy(from, to).map(drop).map_err(Error::at(from)))?;
    let simulator = simulated.then(|| Simulator::of(&fleet.state)).transpose()?;
    let pod =
        PodFile { workload: fleet.state.workload_id(&workload.path)?, launch: shown, simulator };
    out.write_document(&format!("guest/{}", PodFile::NAME), &pod)?;
    out.write(RECIPE, RECIPE_TEXT.as_bytes())?;
    let id = revision.signed.id();
    let version = format!("{} {}", short(&id), short(&hex::encode(fleet.key().public().0)));
    out.write(
        MANIFESTS,
        format!("{:#}\n", manifests(options, revision, simulated, &version)).as_bytes(),
    )?;
    let folder = out.destination().to_owned();
    out.commit()?;

    fleet.state.save_offer(&Offer {
        workload: workload.path.clone(),
        revision: revision.number,
        launch,
        simulated,
    })?;
    fleet.state.prune(&workload.path)?;
    fleet.state.note(format_args!(
        "offered release {} of {} to pods",
        short(&id),
        workload.path.display()
    ))?;
    let paths = Vec::from([MANIFESTS, RECIPE, "cfxctl", "guest"].map(|name| folder.join(name)));
    let text = format!(
        "Offered release {} to pods{}\nNext: build {} as {}, push it, and run: kubectl apply -f {}\n",
        short(&id),
        terminal::simulation_label(simulated),
        folder.display(),
        options.image,
        quoted(&paths[0])
    );
    Ok(terminal::print(&Written { paths }, &text, options.release.json)?)
}

/// A StatefulSet ends a pod before it starts the successor, as a relaunch does.
fn try_values(fleet: &Fleet, deployment: &Deployment) -> Result<(), Error> {
    for recorded in fleet.state.guests(Some(&deployment.revision.workload.path))? {
        let _lock = fleet.state.wait_for_guest(&recorded.name)?;
        let pod = fleet.state.find_guest(&recorded.name)?;
        let Some(mut pod) = pod.filter(|it| it.handle.is_pod() && deployment.has_other_values(it))
        else {
            continue;
        };
        // One that cannot be attested gets no secret.
        let Ok(mut session) = fleet.reach(&pod) else { continue };
        let earlier = pod.revision.zip(pod.values.clone());
        let tried = deployment.try_values(fleet, &mut pod, &mut session, Duration::ZERO);
        drop(session);
        if let (Err(_), Some((number, values))) = (&tried, earlier) {
            deploy::fall_back(fleet, &mut pod, &Revision::load(fleet, number)?, &values)?;
        }
        tried?;
    }
    Ok(())
}

fn check_words(ExportPods { name, serve, image, .. }: &ExportPods) -> Result<(), Error> {
    let is_allowed = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit() || it == '-';
    // Kubernetes appends 11 characters for a label of a StatefulSet's pods.
    let is_label = name.starts_with(|it: char| it.is_ascii_lowercase()) && !name.ends_with('-');
    let has_port = serve
        .rsplit_once(':')
        .is_some_and(|(host, port)| !host.is_empty() && port.parse::<u16>().is_ok());
    let problem = if !is_label || name.len() > 52 || !name.chars().all(is_allowed) {
        format!(
            "{name:?} cannot name a Service; use up to 52 small letters, digits and dashes, starting with a letter"
        )
    } else if !has_port || serve.contains('/') {
        format!("--serve takes HOST:PORT, and not {serve:?}")
    } else if image.is_empty() || image.contains(char::is_whitespace) {
        format!("{image:?} is no reference to an image")
    } else {
        return Ok(());
    };
    Err(Error::Unfit(problem))
}

/// A new `version` has Kubernetes replace the pods.
fn manifests(options: &ExportPods, revision: &Revision, simulated: bool, version: &str) -> Value {
    let (labels, shape) = (json!({ "app.kubernetes.io/name": options.name }), Shape::of(revision));
    let field = |name: &str, path: &str| json!({ "name": name, "valueFrom": { "fieldRef": { "fieldPath": path } } });
    let port = |PublishedPort { guest, protocol, .. }: &PublishedPort, key: &str| {
        let name = format!("{}-{guest}", protocol.name());
        json!({ "name": name, key: guest, "protocol": protocol.name().to_uppercase() })
    };
    let ports = |key| Vec::from_iter(shape.ports.iter().map(|it| port(it, key)));
    let memory = format!("{}Mi", shape.memory_mib + OVERHEAD_MIB);
    // passt makes namespaces of its own, and a real guest also needs /dev/kvm and /dev/sev.
    let unconfined = json!({ "type": "Unconfined" });
    let (rights, nodes) = match simulated {
        true => (json!({ "seccompProfile": unconfined, "appArmorProfile": unconfined }), json!({})),
        false => (json!({ "privileged": true }), json!({ SNP_LABEL: "true" })),
    };
    let leave = format!("touch /scratch/{LEAVE}; while test -e /scratch/{LEAVE}; do sleep 1; done");
    let mut arguments = Vec::from(
        ["--guest=/guest", "--scratch=/scratch", "--name=$(POD_NAME)", "--address=$(POD_IP)"]
            .map(String::from),
    );
    arguments.push(format!("--serve={}", options.serve.replace('$', "$$")));
    let mut mounts = vec![json!({ "name": "scratch", "mountPath": "/scratch" })];
    let has_volumes = !shape.volumes.is_empty();
    if has_volumes {
        arguments.push("--volumes=/volumes".into());
        mounts.push(json!({ "name": "volumes", "mountPath": "/volumes" }));
    }
    let container = json!({
        "name": "guest",
        "image": options.image,
        "imagePullPolicy": "Always",
        "command": ["cfxctl", "kubernetes", "run"],
        "args": arguments,
        "env": [field("POD_NAME", "metadata.name"), field("POD_IP", "status.podIP")],
        "ports": ports("containerPort"),
        "readinessProbe": { "exec": { "command": ["test", "-e", format!("/scratch/{READY}")] }, "periodSeconds": 2 },
        "resources": { "requests": { "cpu": shape.cpus, "memory": memory }, "limits": { "memory": memory } },
        "securityContext": rights,
        "volumeMounts": mounts,
        "lifecycle": { "preStop": { "exec": { "command": ["sh", "-c", leave] } } },
    });
    let pod = json!({
        "automountServiceAccountToken": false,
        "nodeSelector": nodes,
        "terminationGracePeriodSeconds": (revision.time_to_stop() + NOTICE).as_secs(),
        "containers": [container],
        "volumes": [{ "name": "scratch", "emptyDir": {} }],
    });
    let metadata = json!({ "name": options.name, "labels": labels });
    let mut spec = json!({
        "replicas": options.replicas.unwrap_or(if has_volumes { 1 } else { 2 }),
        "selector": { "matchLabels": labels },
        "template": { "metadata": { "labels": labels, "annotations": { "cfx/version": version } }, "spec": pod },
    });
    // A volume belongs to its guest's name, which only a StatefulSet keeps.
    if has_volumes {
        spec["serviceName"] = options.name.as_str().into();
        spec["volumeClaimTemplates"] = json!([claim(&shape)]);
    }
    let kind = if has_volumes { "StatefulSet" } else { "Deployment" };
    let mut items =
        vec![json!({ "apiVersion": "apps/v1", "kind": kind, "metadata": metadata, "spec": spec })];
    if !shape.ports.is_empty() {
        let spec = json!({ "selector": labels, "ports": ports("port") });
        items.push(
            json!({ "apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec }),
        );
    }
    json!({ "apiVersion": "v1", "kind": "List", "items": items })
}

/// For the disks of all volumes, with room for the tables of the claim's own file system.
fn claim(shape: &Shape) -> Value {
    let disks: u64 = shape.volumes.iter().map(|(_, size_mib)| disk_mib(*size_mib)).sum();
    let requests = json!({ "storage": format!("{}Mi", disks + disks / 8 + 64) });
    let spec = json!({ "accessModes": ["ReadWriteOnce"], "resources": { "requests": requests } });
    json!({ "metadata": { "name": "volumes" }, "spec": spec })
}

fn withdraw(workload: &Path, json: bool) -> Result<(), Error> {
    let path = WorkloadFile::identify(workload)?;
    let fleet = Fleet::of_workload(&path)?;
    if !fleet.state.withdraw_offer(&path)? {
        return Err(Error::Unfit(format!("{} is not offered to pods", path.display())));
    }
    fleet.state.note(format_args!("withdrew {} from pods", path.display()))?;
    fleet.state.tidy(&path);
    Ok(terminal::print(
        &Written { paths: Vec::new() },
        "No more pods are admitted. Those that run stay.\n",
        json,
    )?)
}
