//! Redis and PostgreSQL over TLS, under their own load generators.

use anyhow::Result;
use cfx_formats::cost::Paired;
use cfxctl::terminal::progress::Step;

use super::{Server, Subject, harden_and_start, rate};
use crate::goal::{Goal, Unit, median_ratio};
use crate::markdown;
use crate::results::Section;
use crate::workshop::Workshop;

pub struct Database {
    pub name: &'static str,
    subject: Subject,
    /// The client's `COUNT` in one burst.
    timed: u32,
    /// The client sends this many times `COUNT` requests.
    series: u32,
    goal: f64,
}

pub static DATABASES: [Database; 2] = [
    Database {
        name: "Redis",
        subject: Subject {
            program: "./redis-server",
            // Its name decides what it does. The package with this link would also start a service.
            set_up: "ln -sf /usr/bin/redis-check-rdb redis-server",
            configuration: include_str!("../../inputs/redis.conf"),
            arguments: "PORT.conf",
            // Under the analyzer each connection takes seconds.
            client: "redis-benchmark -h 127.0.0.1 -p PORT --tls --insecure \
                     -c $((COUNT < 1000 ? 1 : 8)) -t set,get -r 10000 -d 64 -n COUNT >/dev/null",
            analysed: 100,
        },
        timed: 10_000,
        series: 2,
        goal: 1.5,
    },
    Database {
        name: "PostgreSQL",
        subject: Subject {
            program: "./postgres",
            set_up: include_str!("../../inputs/postgres.sh"),
            configuration: include_str!("../../inputs/postgres.conf"),
            arguments: "--config-file=PORT.conf",
            // It listens before it accepts sessions.
            client: "until grep -q ^ready PORT.data/postmaster.pid; do sleep 0.1; done; \
                     PGPASSWORD=$(cat password) PGSSLMODE=require pgbench -h 127.0.0.1 -p PORT \
                     -U bench -n -f select.sql -c 2 -t COUNT postgres >/dev/null",
            analysed: 30,
        },
        timed: 3000,
        series: 2,
        goal: 2.0,
    },
];

pub fn measure(databases: &[&Database]) -> Section {
    let (mut section, mut rows) = (Section::default(), Vec::new());
    for database in databases {
        let step = Step::start(format_args!("Hardening and loading {}", database.name));
        let seconds = section.keep(database.name, time(database));
        step.finish();
        let what = format!("{} over TLS, time of a request", database.name);
        section.goals.push(Goal::at_most(what, database.goal, Unit::Times, median_ratio(seconds)));
        rows.push(markdown::paired(database.name, seconds.as_ref(), markdown::time));
    }
    section.text = format!(
        "### Databases\n\nThe processor time of all the server's processes, for one request over TLS.\n\n{}",
        markdown::table(&["Server", "Original", "Hardened", "Ratio"], &rows)
    );
    section
}

fn time(Database { subject, timed, series, .. }: &Database) -> Result<Paired> {
    // PostgreSQL refuses to run as root.
    let workshop = Workshop::unprivileged()?;
    let servers = harden_and_start(&workshop, subject)?;
    let burst =
        |server: &Server| server.time(timed * series, || server.run_client(&workshop, *timed));
    Ok(rate(&servers, burst)?.seconds_each)
}
