//! The fleet's status in Prometheus's text format.

use std::fmt::Write;

use cfx_formats::enrollment::{FleetStatus, GuestStatus, Health};
use cfx_formats::kernel::RegisterProtection;

/// A name, its help, and its value for one guest.
type Gauge = (&'static str, &'static str, fn(&GuestStatus) -> u64);

const GAUGES: [Gauge; 5] = [
    ("healthy", "Whether the server is ready, or the job has succeeded.", |guest| {
        matches!(guest.health, Health::Healthy | Health::Completed).into()
    }),
    (
        "registers_protected",
        "Whether the guest was attested and protects saved registers.",
        |guest| (guest.registers == Some(RegisterProtection::Active)).into(),
    ),
    ("restarts", "How often the running release has been restarted.", |guest| {
        guest.restarts.into()
    }),
    ("drift_events", "Places where unprofiled code has loaded masked data.", |guest| {
        guest.drift_events as u64
    }),
    ("checked_timestamp_seconds", "When the guest was last asked.", |guest| guest.checked_at),
];

/// Names of guests and ids of releases hold nothing that a label would have to escape.
pub fn text(status: &FleetStatus) -> String {
    let mut text = String::new();
    for (name, help, value) in GAUGES {
        let _ = writeln!(text, "# HELP cfx_guest_{name} {help}\n# TYPE cfx_guest_{name} gauge");
        for guest in &status.guests {
            let GuestStatus { name: guest_name, simulated, .. } = guest;
            let release = guest.release.as_deref().unwrap_or_default();
            let labels =
                format!(r#"guest="{guest_name}",release="{release}",simulated="{simulated}""#);
            let _ = writeln!(text, "cfx_guest_{name}{{{labels}}} {}", value(guest));
        }
    }
    text
}
