//! `cfxctl schedule`: has systemd or Kubernetes run `cfxctl nightly`.

use std::io;
use std::num::NonZeroU16;
use std::path::{self, PathBuf};
use std::{env, fs};

use cfx_formats::receipts::Written;
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use crate::hosts::HostOptions;
use crate::system::environment;
use crate::terminal;
use crate::terminal::failure::Failure;

const NAME: &str = "cfx-nightly";

/// What tells `cfxctl` where its state, key and cache are, and so has to reach the job.
const INHERITED: [&str; 6] = [
    "CFX_STATE_DIR",
    "XDG_STATE_HOME",
    "CFX_OPERATOR_KEY",
    "CFX_CACHE_DIR",
    "XDG_CACHE_HOME",
    "CFX_FIRMWARE",
];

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
    /// Print an indexed CronJob, whose pods share the workloads and keep no state
    #[command(mut_arg("workloads", |it| it.required(true)))]
    Kubernetes {
        /// An image with cfxctl and the packages that `cfxctl doctor` names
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
    /// The time of day to run at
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
            let mut paths = Vec::new();
            for (suffix, text) in [("service", service(job)?), ("timer", timer(job))] {
                let path = out.join(format!("{NAME}.{suffix}"));
                let written = fs::create_dir_all(out).and_then(|()| fs::write(&path, text));
                written.map_err(|it| {
                    Failure::refused(format!("cannot write {}: {it}", path.display()))
                })?;
                paths.push(path);
            }
            let next = format!("Start it with: systemctl --user enable --now {NAME}.timer\n");
            Ok(terminal::print(&Written { paths }, &next, job.json)?)
        }
        Schedule::Kubernetes { image, shards, job } => {
            Ok(terminal::write(format!("{:#}\n", cron_job(image, shards.get(), job)?).as_bytes())?)
        }
    }
}

fn time_of_day(text: &str) -> Result<(u8, u8), &'static str> {
    let time =
        text.split_once(':').and_then(|(hour, minute)| hour.parse().ok().zip(minute.parse().ok()));
    time.filter(|(hour, minute)| *hour < 24 && *minute < 60).ok_or("write a time such as 02:30")
}

fn service(job: &Job) -> io::Result<String> {
    let program = env::current_exe()?.display().to_string();
    let words = [vec![program], job.arguments(|it| path::absolute(it))?].concat();
    let command = Vec::from_iter(words.iter().map(|word| quoted(word))).join(" ");
    let mut environment = String::new();
    for name in INHERITED {
        let Some(value) = environment::variable(name) else { continue };
        let assignment = format!("{name}={}", path::absolute(value)?.display());
        environment += &format!("Environment={}\n", quoted(&assignment));
    }
    Ok(format!(
        "[Unit]\nDescription=Harden changed cfx workloads again\n\n\
         [Service]\nType=oneshot\n{environment}ExecStart={command}\n\
         # A guest that a rollout has relaunched must outlive the job.\nKillMode=process\n"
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
        "env": [
            { "name": "SHARD", "valueFrom": { "fieldRef": { "fieldPath": index } } },
            { "name": "CFX_OPERATOR_KEY", "value": "/key/operator.key" },
            { "name": "CFX_STATE_DIR", "value": "/scratch/state" },
            { "name": "TMPDIR", "value": "/scratch" },
        ],
        "volumeMounts": [
            { "name": "workloads", "mountPath": "/workloads", "readOnly": true },
            { "name": "key", "mountPath": "/key", "readOnly": true },
            { "name": "scratch", "mountPath": "/scratch" },
        ],
    });
    let pod = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "containers": [container],
        "volumes": [
            { "name": "workloads", "persistentVolumeClaim": { "claimName": "cfx-workloads", "readOnly": true } },
            { "name": "key", "secret": { "secretName": "cfx-operator-key" } },
            { "name": "scratch", "emptyDir": {} },
        ],
    });
    Ok(json!({
        "apiVersion": "batch/v1",
        "kind": "CronJob",
        "metadata": { "name": NAME },
        "spec": {
            "schedule": format!("{} {} * * *", job.at.1, job.at.0),
            "concurrencyPolicy": "Forbid",
            "jobTemplate": { "spec": {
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
