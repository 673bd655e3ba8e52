//! Which writes become [`crate::records::Sample`]s.
//!
//! A run's length is not known ahead, so the rate falls as it goes on. What passes a low rate has passed
//! every higher one, so the reader can thin the samples to the last rate, which makes them even in time.

/// All of this many events are taken, and about this many of any longer run.
const SAMPLES: u64 = 8192;

#[derive(Clone, Copy)]
pub struct Rate(u64);

impl Rate {
    #[inline]
    pub fn after(events: u64) -> Self {
        Self(u64::MAX / (events / SAMPLES + 1))
    }

    /// Multiples of the golden ratio fall into step with no loop.
    #[inline]
    pub fn takes(self, moment: u64) -> bool {
        moment.wrapping_mul(0x9e37_79b9_7f4a_7c15) <= self.0
    }
}
