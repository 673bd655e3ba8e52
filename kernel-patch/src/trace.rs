//! What was seen in a guest's RAM, in rounds that each have a one-bit secret.

/// One execution of an instruction, named so that it can be compared between rounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Site {
    pub rip: u64,
    /// How often the instruction had run before in the round.
    pub nth: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Sighting {
    /// The physical address of a block.
    pub address: u64,
    pub content: u128,
    /// Whether the content differs from the block's last. A store that changes nothing is silent.
    pub changed: bool,
    /// The store, if the guest was being stepped.
    pub site: Option<Site>,
}

pub struct Round {
    pub bit: bool,
    pub sightings: Vec<Sighting>,
}

#[derive(Default)]
pub struct Trace {
    pub rounds: Vec<Round>,
}

impl Trace {
    pub fn begin(&mut self, bit: bool) {
        self.rounds.push(Round { bit, sightings: Vec::new() });
    }

    /// Adds to the last round. What happens before the first is not kept.
    pub fn record(&mut self, sighting: Sighting) {
        if let Some(round) = self.rounds.last_mut() {
            round.sightings.push(sighting);
        }
    }

    pub fn record_changes(&mut self, site: Option<Site>, changes: &[(u64, u128)]) {
        for &(address, content) in changes {
            self.record(Sighting { address, content, changed: true, site });
        }
    }
}
