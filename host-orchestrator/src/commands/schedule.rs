//! `cfxctl schedule`: has systemd or Kubernetes run `cfxctl nightly`, and systemd `cfxctl serve`.

use std::io;
use std::num::NonZeroU16;
use std::path::{self, Path, PathBuf};
use std::{env, fs};

use cfx_formats::receipts::Written;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use crate::fleet::commands::arguments::Serve;
use crate::hosts::{Host, HostOptions};
use crate::system::environment;
use crate::terminal;
use crate::terminal::failure::Failure;

const NAME: &str = "cfx-nightly";

/// What tells `cfxctl` where its state, key and cache are, and so has to reach the job.
const INHERITED: [&str; 8] = [
    "SSH_AUTH_SOCK",
    "REGISTRY_AUTH_FILE",
    "CFX_STATE_DIR",
    "XDG_STATE_HOME",
    "CFX_OPERATOR_KEY",
    "CFX_CACHE_DIR",
    "XDG_CACHE_HOME",
    "CFX_FIRMWARE",
];

/// The same, for those that are no paths.
const INHERITED_TEXT: [&str; 7] = [
    "PATH",
    "CFX_SIMULATE",
    "CFX_PASSPHRASE_COMMAND",
    "HTTPS_PROXY",
    "https_proxy",
    "NO_PROXY",
    "no_proxy",
];

/// Without lingering, a user's units end at logout.
const LINGER: &str = "loginctl enable-linger";

/// A night's job that hangs must not keep the next from starting.
const JOB_SECONDS: u32 = 23 * 3600;

#[derive(Debug, Subcommand)]
pub enum Schedule {
    /// Write a service and a timer, for the user who keeps the fleet's state
    Systemd {
        /// The folder to write them to, such as ~/.config/systemd/user
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        job: Job,
    },
    /// Write a service that runs `cfxctl serve` with these options
    Serve {
        /// The folder to write it to, such as ~/.config/systemd/user
        #[arg(long, value_name = "DIR")]
        out: PathBuf,
        #[command(flatten)]
        options: Serve,
    },
    /// Print an indexed CronJob, whose pods share the workloads and keep no state
    #[command(mut_arg("workloads", |it| it.required(true)))]
    Kubernetes {
        /// An image with cfxctl's package, libvirt-clients and openssh-client, which runs as root
        #[arg(long, value_name = "REFERENCE")]
        image: String,
        /// The number of pods
        #[arg(long, value_name = "N", default_value = "1")]
        shards: NonZeroU16,
        #[command(flatten)]
        job: Job,
    },
}

#[derive(Debug, Args)]
pub struct Job {
    /// The time of day to run at; for Kubernetes, in UTC
    #[arg(long, value_name = "HH:MM", default_value = "02:00", value_parser = time_of_day)]
    at: (u8, u8),
    /// A workload.toml (repeatable); for Kubernetes, its path in the volume cfx-workloads
    #[arg(long = "workload", value_name = "FILE")]
    workloads: Vec<String>,
    #[command(flatten)]
    host: HostOptions,
    /// Print the files that were written as JSON; a CronJob is JSON either way
    #[arg(long)]
    json: bool,
}

impl Job {
    fn arguments(&self, locate: impl Fn(&str) -> io::Result<PathBuf>) -> io::Result<Vec<String>> {
        let mut words = vec!["nightly".to_owned()];
        for workload in &self.workloads {
            words.push(format!("--workload={}", locate(workload)?.display()));
        }
        words.extend(self.host.connect.iter().map(|uri| format!("--connect={uri}")));
        words.extend(self.host.simulate.then(|| "--simulate".into()));
        // Both would expand variables.
        Ok(words.iter().map(|word| word.replace('$', "$$")).collect())
    }
}

pub fn run(schedule: &Schedule) -> Result<(), Failure> {
    match schedule {
        Schedule::Systemd { out, job } => {
            let units = [
                (format!("{NAME}.service"), nightly_service(job)?),
                (format!("{NAME}.timer"), timer(job)),
            ];
            install(out, &units, job.json)
        }
        Schedule::Serve { out, options } => {
            install(out, &[("cfx-serve.service".into(), serve_service(options)?)], options.json)
        }
        Schedule::Kubernetes { image, shards, job } => {
            if !job.host.simulate && !Host::open(job.host.connect.as_deref())?.is_remote() {
                return Err(Failure::refused(
                    "a pod has no SEV-SNP and no libvirt of its own; name the host of the staging guests \
                     with --connect qemu+ssh://HOST/system, or pass --simulate",
                ));
            }
            Ok(terminal::write(format!("{:#}\n", cron_job(image, shards.get(), job)?).as_bytes())?)
        }
    }
}

fn time_of_day(text: &str) -> Result<(u8, u8), &'static str> {
    let time =
        text.split_once(':').and_then(|(hour, minute)| hour.parse().ok().zip(minute.parse().ok()));
    time.filter(|(hour, minute)| *hour < 24 && *minute < 60).ok_or("write a time such as 02:30")
}

/// The last of `units` is the one to enable.
fn install(folder: &Path, units: &[(String, String)], json: bool) -> Result<(), Failure> {
    let (mut paths, mut next) = (Vec::new(), String::new());
    for (name, text) in units {
        let path = folder.join(name);
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(&path, text));
        written.map_err(|it| Failure::refused(format!("cannot write {}: {it}", path.display())))?;
        paths.push(path);
        next = format!("Start it with: {LINGER} && systemctl --user enable --now {name}\n");
    }
    Ok(terminal::print(&Written { paths }, &next, json)?)
}

fn nightly_service(job: &Job) -> io::Result<String> {
    let service = service(job.arguments(|it| path::absolute(it))?)?;
    Ok(format!(
        "[Unit]\nDescription=Harden changed cfx workloads again\n\n\
         [Service]\nType=oneshot\nTimeoutStartSec={JOB_SECONDS}\n{service}"
    ))
}

fn serve_service(Serve { interval, metrics, listen, .. }: &Serve) -> io::Result<String> {
    let mut arguments = vec!["serve".into(), format!("--interval={interval}")];
    arguments.extend(metrics.map(|address| format!("--metrics={address}")));
    arguments.extend(listen.map(|address| format!("--listen={address}")));
    Ok(format!(
        "[Unit]\nDescription=Keep cfx guests running\nStartLimitIntervalSec=0\n\n\
         [Service]\nType=exec\nRestart=always\nRestartSec=2\nOOMPolicy=continue\n{}\n\
         [Install]\nWantedBy=default.target\n",
        service(arguments)?
    ))
}

/// The lines that run this `cfxctl` as this shell would.
fn service(arguments: Vec<String>) -> io::Result<String> {
    let words = [vec![env::current_exe()?.display().to_string()], arguments].concat();
    let command = Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ");
    let mut environment = String::new();
    for name in INHERITED.into_iter().chain(INHERITED_TEXT) {
        let Some(value) = environment::variable(name) else { continue };
        let value = if INHERITED.contains(&name) { path::absolute(value)?.into() } else { value };
        environment += &format!("Environment={}\n", quoted(&format!("{name}={}", value.display())));
    }
    Ok(format!(
        "{environment}ExecStart={command}\n\
         # The guests that it has launched must outlive it.\nKillMode=process\n"
    ))
}

fn timer(job: &Job) -> String {
    let (hour, minute) = job.at;
    format!(
        "[Unit]\nDescription=Harden changed cfx workloads every night\n\n\
         [Timer]\nOnCalendar={hour:02}:{minute:02}\nPersistent=true\n\n\
         [Install]\nWantedBy=timers.target\n"
    )
}

/// JSON's escapes are among systemd's.
fn quoted(word: &str) -> String {
    json!(word.replace('%', "%%")).to_string()
}

fn cron_job(image: &str, shards: u16, job: &Job) -> io::Result<Value> {
    let mut arguments = job.arguments(|it| Ok(PathBuf::from("/workloads").join(it)))?;
    arguments.push(format!("--shard=$(SHARD)/{shards}"));
    let index = "metadata.annotations['batch.kubernetes.io/job-completion-index']";
    let container = json!({
        "name": "nightly",
        "image": image,
        "command": ["cfxctl"],
        "args": arguments,
        "resources": { "requests": { "cpu": 1, "memory": "4Gi" } },
        "env": [
            { "name": "SHARD", "valueFrom": { "fieldRef": { "fieldPath": index } } },
            { "name": "CFX_OPERATOR_KEY", "value": "/key/job.key" },
            { "name": "CFX_STATE_DIR", "value": "/scratch/state" },
            { "name": "TMPDIR", "value": "/scratch" },
        ],
        "volumeMounts": [
            { "name": "workloads", "mountPath": "/workloads", "readOnly": true },
            { "name": "key", "mountPath": "/key", "readOnly": true },
            { "name": "ssh", "mountPath": "/root/.ssh", "readOnly": true },
            { "name": "registry", "mountPath": "/root/.docker", "readOnly": true },
            { "name": "scratch", "mountPath": "/scratch" },
        ],
    });
    let login = json!([{ "key": ".dockerconfigjson", "path": "config.json" }]);
    let pod = json!({
        "restartPolicy": "Never",
        // Time to end the staging guest, on a host that may be slow to answer.
        "terminationGracePeriodSeconds": 300,
        "automountServiceAccountToken": false,
        "containers": [container],
        "volumes": [
            { "name": "workloads", "persistentVolumeClaim": { "claimName": "cfx-workloads", "readOnly": true } },
            { "name": "key", "secret": { "secretName": "cfx-job-key" } },
            // ssh refuses a key that others can read.
            { "name": "ssh", "secret": { "secretName": "cfx-ssh", "optional": true, "defaultMode": 0o400 } },
            { "name": "registry", "secret": { "secretName": "cfx-registry", "optional": true, "items": login } },
            { "name": "scratch", "emptyDir": {} },
        ],
    });
    Ok(json!({
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": { "name": NAME },
        "spec": {
            "schedule": format!("{} {} * * *", job.at.1, job.at.0),
            "timeZone": "Etc/UTC",
            "concurrencyPolicy": "Forbid",
            "jobTemplate": { "spec": {
                "activeDeadlineSeconds": JOB_SECONDS,
                "completionMode": "Indexed",
                "completions": shards,
                "parallelism": shards,
                // One shard's failure does not end the others.
                "backoffLimitPerIndex": 0,
                "template": { "spec": pod },
            } },
        },
    }))
}
