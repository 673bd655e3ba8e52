//! `cfxctl logs NAME`

use std::io::{self, Write};
use std::time::Duration;

use cfx_formats::agent::{Slot, Stream};

use super::Error;
use super::arguments::Logs;
use super::state::GuestFolder;
use super::status::reach;
use crate::failure::Failure;
use crate::interrupt;

const FOLLOW_INTERVAL: Duration = Duration::from_millis(500);

pub fn logs(options: &Logs) -> Result<(), Failure> {
    let folder = GuestFolder::existing(&options.name)?;
    if options.console {
        show(Stream::Stdout, &folder.booted()?.console()?)?;
        return Ok(());
    }
    if !folder.is_up()? {
        return Err(Error::Down(folder.name).into());
    }
    if folder.record()?.is_none() {
        return Err(Error::Starting(folder.name).into());
    }
    let mut offsets = [(Stream::Stdout, 0), (Stream::Stderr, 0)];
    let mut may_continue = show_more(&folder, &mut offsets)?;
    // Ctrl-C and `cfxctl stop` are the ordinary ways to end this.
    while may_continue && options.follow && interrupt::sleep(FOLLOW_INTERVAL).is_ok() {
        may_continue = match show_more(&folder, &mut offsets) {
            Err(_) if interrupt::sleep(FOLLOW_INTERVAL).is_err() || !folder.is_up()? => false,
            shown => shown?,
        };
    }
    Ok(())
}

/// Returns whether more may come. The guest serves one client at a time, so each round connects anew.
fn show_more(folder: &GuestFolder, offsets: &mut [(Stream, u64)]) -> Result<bool, Failure> {
    let mut agent = reach(&folder.booted()?)?;
    let mut may_continue = agent.wait(Slot::Main, Duration::ZERO)?.is_none();
    let mut fetched = Vec::new();
    for (stream, offset) in offsets {
        let (bytes, end) = agent.output(Slot::Main, *stream, *offset)?;
        fetched.push((*stream, bytes));
        *offset = end;
    }
    // A pager may block the writes below for as long as it likes.
    drop(agent);
    for (stream, bytes) in fetched {
        may_continue &= show(stream, &bytes)?;
    }
    Ok(may_continue)
}

/// Returns whether anyone still reads.
fn show(stream: Stream, bytes: &[u8]) -> io::Result<bool> {
    let written = match stream {
        Stream::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush()),
        Stream::Stderr => io::stderr().write_all(bytes),
    };
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}
