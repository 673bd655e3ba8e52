//! Answers Prometheus from the records.

use std::io::{self, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::Ordering;

use super::{Server, first_line};
use crate::fleet::commands::{metrics, status};
use crate::fleet::{Error, Fleet};

pub fn answer(server: &Server, fleet: &Fleet, mut client: &TcpStream) -> Result<(), Error> {
    let line = first_line(client)?;
    let (code, body) = match Vec::from_iter(line.split(|byte| b" ?".contains(byte)))[..] {
        [b"GET", b"/metrics", ..] => match text(server, fleet) {
            Ok(text) => ("200 OK", text),
            Err(error) => ("500 Internal Server Error", format!("{error}\n")),
        },
        _ => ("404 Not Found", "Only GET /metrics is served.\n".into()),
    };
    let kind = "text/plain; version=0.0.4; charset=utf-8";
    let head =
        format!("Content-Type: {kind}\r\nContent-Length: {}\r\nConnection: close", body.len());
    client.write_all(format!("HTTP/1.1 {code}\r\n{head}\r\n\r\n{body}").as_bytes())?;
    // Closing with the rest of the request unread would reset the connection.
    client.shutdown(Shutdown::Write)?;
    Ok(io::copy(&mut io::Read::take(client, 1 << 14), &mut io::sink()).map(drop)?)
}

fn text(server: &Server, fleet: &Fleet) -> Result<String, Error> {
    let mut text = metrics::text(&status::describe(&fleet.state, fleet.state.guests(None)?)?);
    for (name, help, count) in [
        ("events", "What serve has added to the history.", &server.deeds),
        ("failures", "Remedies and admissions that have failed.", &server.failures),
    ] {
        let (name, count) = (format!("cfx_serve_{name}_total"), count.load(Ordering::Relaxed));
        text += &format!("# HELP {name} {help}\n# TYPE {name} counter\n{name} {count}\n");
    }
    Ok(text)
}
