//! `cfxctl logs NAME`

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use cfx_formats::agent::Stream;
use cfx_formats::document::Document;
use cfx_formats::enrollment::Health;
use cfx_formats::receipts::{LogPiece, LogStream};

use super::arguments::Logs;
use crate::fleet::{Error, Fleet};
use crate::system::interrupt;
use crate::terminal;

/// Each round asks for a report, which hosts ration.
const FOLLOW_INTERVAL: Duration = Duration::from_secs(2);

/// How much of one start of a release has been shown.
#[derive(Default)]
struct Position {
    /// The guest's key, and the serial of its order.
    start: ([u8; 32], u64),
    offsets: [u64; 2],
}

pub fn logs(options: &Logs) -> Result<(), Error> {
    let (fleet, name) = (Fleet::of_guest(&options.name)?, &options.name);
    let handle = fleet.state.guest(name)?.handle;
    if options.console {
        show(LogStream::Console, &handle.console()?, options.json)?;
        return Ok(());
    }
    let mut position = Position::default();
    let mut may_continue = show_more(&fleet, options, &mut position)?;
    // Ctrl-C and `cfxctl stop` are the ordinary ways to end this.
    while may_continue && options.follow && interrupt::sleep(FOLLOW_INTERVAL).is_ok() {
        may_continue = match show_more(&fleet, options, &mut position) {
            Err(Error::Unknown(_) | Error::Down(_)) => false,
            Err(_) if interrupt::check().is_err() => false,
            shown => shown?,
        };
    }
    Ok(())
}

/// Returns whether more may come. The guest serves one client at a time, so each round connects anew.
fn show_more(fleet: &Fleet, options: &Logs, position: &mut Position) -> Result<bool, Error> {
    let name = &options.name;
    let lock = fleet.state.wait_for_guest(name)?;
    let guest = fleet.state.guest(name)?;
    if !guest.handle.is_up()? {
        return Err(Error::Down(guest.name));
    }
    let mut session = fleet.reach(&guest)?;
    let condition = session.condition()?;
    let start = (session.attestation.guest_key, condition.serial);
    if position.start != start {
        *position = Position { start, offsets: [0; 2] };
    }
    let mut fetched = Vec::new();
    let streams = [(Stream::Stdout, LogStream::Stdout), (Stream::Stderr, LogStream::Stderr)];
    for ((stream, shown_as), offset) in streams.into_iter().zip(&mut position.offsets) {
        let (bytes, end) = session.output(stream, *offset)?;
        fetched.push((shown_as, bytes));
        *offset = end;
    }
    // A pager may block the writes below for as long as it likes.
    drop((session, lock));
    let mut may_continue = condition.health != Health::Completed;
    for (stream, bytes) in fetched {
        may_continue &= show(stream, &bytes, options.json)?;
    }
    Ok(may_continue)
}

/// Returns whether anyone still reads.
fn show(stream: LogStream, bytes: &[u8], json: bool) -> io::Result<bool> {
    let print = |bytes: &[u8]| io::stdout().write_all(bytes).and_then(|()| io::stdout().flush());
    let written = match stream {
        _ if bytes.is_empty() => Ok(()),
        _ if json => {
            let piece = LogPiece { stream, text: String::from_utf8_lossy(bytes).into() };
            print(&piece.to_json_line().map_err(io::Error::other)?)
        }
        // The host, which is not trusted, can write to the console.
        LogStream::Console if io::stdout().is_terminal() => {
            print(terminal::harmless(String::from_utf8_lossy(bytes).replace('\r', "")).as_bytes())
        }
        LogStream::Stdout | LogStream::Console => print(bytes),
        LogStream::Stderr => io::stderr().write_all(bytes),
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}
