//! The period in which a certificate or a revocation list holds.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use openssl::asn1::{Asn1Time, Asn1TimeRef};

/// The end of the year 9999, after which X.509 and RFC 3339 have no dates.
const LAST_SECOND: u64 = 253_402_300_799;

/// Both ends belong to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub from: SystemTime,
    pub until: SystemTime,
}

impl Validity {
    pub(super) fn of(from: &Asn1TimeRef, until: &Asn1TimeRef) -> Option<Self> {
        Some(Self { from: system_time(from)?, until: system_time(until)? })
    }

    /// Why it does not hold at `now`, if so.
    pub fn lapse(&self, now: SystemTime) -> Option<String> {
        if now < self.from {
            Some(format!("is not valid before {}", timestamp(self.from)))
        } else {
            (now > self.until).then(|| format!("expired {}", timestamp(self.until)))
        }
    }
}

impl fmt::Display for Validity {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "from {} to {}", timestamp(self.from), timestamp(self.until))
    }
}

/// RFC 3339, in UTC.
pub fn timestamp(time: SystemTime) -> String {
    // The formatter panics outside these years.
    let time = time.clamp(UNIX_EPOCH, UNIX_EPOCH + Duration::from_secs(LAST_SECOND));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Times before 1970 become its first second.
fn system_time(time: &Asn1TimeRef) -> Option<SystemTime> {
    let since = Asn1Time::from_unix(0).ok()?.diff(time).ok()?;
    let seconds = i64::from(since.days) * 86_400 + i64::from(since.secs);
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds.try_into().unwrap_or(0)))
}
