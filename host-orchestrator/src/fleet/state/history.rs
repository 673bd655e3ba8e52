//! Who did what to the fleet. Nothing is ever removed from it.

use std::fmt::Display;

use cfx_formats::receipts::Event;

use super::{State, now};
use crate::fleet::Error;
use crate::system::environment;

impl State {
    pub fn note(&self, what: impl Display) -> Result<(), Error> {
        let Event { at, who, what } = event(what);
        let values = vec![at.cast_signed().into(), who.into(), what.into()];
        self.write("INSERT INTO history (at, who, what) VALUES (?, ?, ?)", values)
    }

    /// The latest `count`, the oldest of them first.
    pub fn history(&self, count: u32) -> Result<Vec<Event>, Error> {
        let query = "SELECT at, who, what FROM (SELECT * FROM history ORDER BY number DESC LIMIT ?) \
                     ORDER BY number";
        self.rows(query, [count], |row| {
            Ok(Event {
                at: row.get::<_, i64>(0)?.cast_unsigned(),
                who: row.get(1)?,
                what: row.get(2)?,
            })
        })
    }
}

/// Something that this process does now.
pub fn event(what: impl Display) -> Event {
    let name = ["SUDO_USER", "USER", "LOGNAME"].into_iter().find_map(environment::variable);
    let (uid, system) = (rustix::process::getuid().as_raw(), rustix::system::uname());
    let name = name.map_or_else(|| uid.to_string(), |name| name.to_string_lossy().into_owned());
    let who = format!("{name}@{}", system.nodename().to_string_lossy());
    Event { at: now(), who, what: what.to_string() }
}
