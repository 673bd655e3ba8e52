//! nginx with one worker: its rates of handshakes and of requests, and its memory.

use cfxctl::terminal::progress::Step;

use super::{Rate, Server, Subject, harden_and_start, rate, tls_load};
use crate::goal::{Goal, Unit, median_ratio};
use crate::markdown;
use crate::results::Section;
use crate::usage::Memory;
use crate::workshop::Workshop;

const NGINX: Subject = Subject {
    program: "/usr/sbin/nginx",
    set_up: "",
    configuration: include_str!("../../inputs/nginx.conf"),
    arguments: "-e stderr -p . -c PORT.conf",
    client: tls_load::CLIENT,
    analysed: 26,
};

pub fn measure(workshop: &Workshop) -> Section {
    let step = Step::start("Hardening and loading nginx");
    let mut section = Section::default();
    let servers = section.keep("nginx", harden_and_start(workshop, &NGINX));
    let mut rate = |row, load| section.keep(row, rate(servers.as_ref()?, load));
    let handshakes = rate("nginx, handshakes", Server::handshakes as fn(&Server) -> _);
    let requests = rate("nginx, requests", Server::requests);
    let memory = servers.as_ref().and_then(|servers| {
        let [original, hardened] =
            servers.each_ref().map(|it| Memory::of(it.worker(), &workshop.path("nginx.out")));
        section.keep("nginx, memory", original.and_then(|original| Ok([original, hardened?])))
    });
    step.finish();

    let share =
        |rate: &Option<Rate>| Some(median_ratio(rate.as_ref().map(|it| it.per_second))? * 100.0);
    let growth = memory.map(|[original, ours]| ours.peak / original.peak);
    section.goals = vec![
        Goal::at_least(
            "nginx, full handshakes per second",
            70.0,
            Unit::Percent,
            share(&handshakes),
        ),
        Goal::at_least(
            "nginx, keep-alive requests per second",
            80.0,
            Unit::Percent,
            share(&requests),
        ),
        Goal::at_most("nginx, peak memory, all included", 1.5, Unit::Times, growth),
    ];
    let mut rows = Vec::new();
    for (what, rate) in [("Full handshakes", handshakes), ("Keep-alive requests", requests)] {
        let busy = rate.as_ref().map(|it| format!(" (original {:.0}% busy)", it.busy * 100.0));
        let label = format!("{what} per second{}", busy.unwrap_or_default());
        rows.push(markdown::paired(&label, rate.map(|it| it.per_second).as_ref(), |it| {
            format!("{it:.0}")
        }));
    }
    rows.extend(memory.into_iter().flat_map(Memory::rows));
    let table = markdown::table(&["The worker's", "Original", "Hardened", "Ratio"], &rows);
    section.text = format!("### nginx\n\n{table}");
    section
}
