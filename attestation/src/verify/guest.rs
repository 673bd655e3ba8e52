//! Checks of what was launched, and with which protections.

use cfx_formats::attestation::Check;

use super::Policy;
use super::checks::compared;
use crate::report::{
    PLATFORM_CIPHERTEXT_HIDING, POLICY_DEBUG, POLICY_MIGRATION_AGENT, POLICY_NO_PAGE_MOVES, Report,
};

pub fn checks(report: &Report, policy: &Policy) -> [Check; 8] {
    let is_set = |bit| report.policy() & bit != 0;
    let permission = |name, subject: &str, must_be_forbidden: bool, is_allowed: bool| {
        let state =
            |allowed| format!("{subject} {}", if allowed { "allowed" } else { "forbidden" });
        compared(name, must_be_forbidden.then(|| state(false)), state(is_allowed))
    };
    // The guest's policy can also demand hiding, but KVM 6.12 rejects that bit. What counts is
    // whether the platform does it.
    let is_hiding = report.platform_info() & PLATFORM_CIPHERTEXT_HIDING != 0;
    let level = |vmpl| format!("VMPL {vmpl}");
    [
        compared("vmpl", Some(level(policy.vmpl)), level(report.vmpl())),
        permission("debug", "debugging is", !policy.allow_debug, is_set(POLICY_DEBUG)),
        permission(
            "migration-agent",
            "a migration agent is",
            !policy.allow_migration_agent,
            is_set(POLICY_MIGRATION_AGENT),
        ),
        compared(
            "ciphertext-hiding",
            policy.require_ciphertext_hiding.then_some("on"),
            if is_hiding { "on" } else { "off" },
        ),
        permission(
            "page-moves",
            "page moves are",
            policy.require_no_page_moves,
            !is_set(POLICY_NO_PAGE_MOVES),
        ),
        bytes("measurement", policy.measurement, report.measurement()),
        bytes("host-data", policy.host_data, report.host_data()),
        bytes("report-data", policy.report_data, report.report_data()),
    ]
}

fn bytes<const N: usize>(name: &str, expected: Option<[u8; N]>, found: [u8; N]) -> Check {
    compared(name, expected.map(hex::encode), hex::encode(found))
}
