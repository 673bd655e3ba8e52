//! Clears away the staging guests whose `cfxctl` has died together with its janitor, as in a killed pod.
//!
//! A lease is an empty volume whose name says until when its domain may live. So it is on the host, where
//! any later client finds it, and it goes with the domain's other volumes. Production guests have none.

use std::time::{Duration, SystemTime};

use super::Domain;
use crate::hosts::Error;
use crate::hosts::guest::Instance;

const ROLE: &str = "until-";

impl Domain {
    /// Also destroys each domain of the pool whose lease has run out.
    pub fn lease(&self, duration: Duration) -> Result<(), Error> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        for volume in self.pool.volumes()? {
            if let Some(name) = expired(&volume, now.as_secs()) {
                // Another guest's trouble must not stop this one. The next lease tries again.
                let _ = Self { pool: self.pool.clone(), name: name.into() }.destroy();
            }
        }
        let until = (now + duration).as_secs();
        self.pool.create(&self.volume(&format!("{ROLE}{until}")), 0).map(drop)
    }
}

/// The domain, if `volume` is its lease and has run out. A workload's own volumes start with `cfx.`.
fn expired(volume: &str, now: u64) -> Option<&str> {
    let (domain, role) = volume.split_once('.')?;
    let until: u64 = role.strip_prefix(ROLE)?.parse().ok()?;
    (domain.starts_with("cfx-") && until <= now).then_some(domain)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_lease_of_ours_that_has_run_out_ends_a_domain() {
        assert_eq!(super::expired("cfx-staging-1f.until-100", 100), Some("cfx-staging-1f"));
        for volume in ["cfx-a-1f.until-101", "cfx-a-1f.disk", "mine.until-1", "cfx.volume.until-1"]
        {
            assert_eq!(super::expired(volume, 100), None, "{volume}");
        }
    }
}
