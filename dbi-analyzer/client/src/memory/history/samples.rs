//! Puts a sample of the judged writes into the journal, for a picture of the run.

use cfx_journal::records::Sample;
use cfx_journal::sampling::Rate;

use super::Ticket;
use crate::platform::linux;
use crate::process::process;

/// For consecutive writes of one thread.
pub struct Sampler {
    moment: u64,
    /// For fresh states, and for repeats. Those have a rate of their own, so that rare ones all show.
    rates: [Rate; 2],
    repeats: u64,
}

impl Sampler {
    #[inline]
    pub fn for_writes(count: usize) -> Self {
        let header = process().journal.header;
        let moment = header.writes.add(count as u64);
        Self { moment, rates: [moment, header.repeats.get()].map(Rate::after), repeats: 0 }
    }

    #[inline(always)]
    pub fn offer(&mut self, ticket: Ticket, counts: bool, repeated: bool) {
        self.repeats += u64::from(counts && repeated);
        if self.rates[usize::from(repeated)].takes(self.moment) && counts {
            record(self.moment, ticket, repeated);
        }
        self.moment += 1;
    }
}

impl Drop for Sampler {
    #[inline]
    fn drop(&mut self) {
        if self.repeats > 0 {
            process().journal.header.repeats.add(self.repeats);
        }
    }
}

#[cold]
fn record(moment: u64, Ticket { address, shared_address, .. }: Ticket, repeated: bool) {
    let sample = process().append::<Sample>(&[]);
    sample.moment.set(moment);
    sample.pid.set(if shared_address.is_some() { 0 } else { linux::pid() });
    sample.repeated.set(repeated.into());
    sample.address.set(shared_address.unwrap_or(address));
}
