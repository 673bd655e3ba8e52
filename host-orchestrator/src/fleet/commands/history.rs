//! `cfxctl history`

use std::time::{Duration, SystemTime};

use cfx_formats::receipts::{self, Event};

use super::arguments::History;
use crate::fleet::Error;
use crate::fleet::state::State;
use crate::terminal;

pub fn history(options: &History) -> Result<(), Error> {
    let events = State::of_user_or_empty()?.history(options.last.unwrap_or(u32::MAX))?;
    let line = |Event { at, who, what }: &Event| {
        let time = SystemTime::UNIX_EPOCH + Duration::from_secs(*at);
        format!("{} {who} {what}\n", humantime::format_rfc3339_seconds(time))
    };
    let text = if events.is_empty() {
        "Nothing has happened.\n".into()
    } else {
        events.iter().map(line).collect::<String>()
    };
    Ok(terminal::print(&receipts::History { events }, &text, options.output.json)?)
}
