//! What to do about the failures of a launch that no survey can foresee.

use super::Error;

/// What QEMU says, and the remedy.
const KNOWN: [(&[&str], &str); 4] = [
    (
        &["/dev/sev", "Permission denied"],
        "QEMU may not open /dev/sev. Under libvirt with AppArmor, put the line `/dev/sev rw,` into \
         /etc/apparmor.d/abstractions/libvirt-qemu.d/sev on the host; else give QEMU's user access to it",
    ),
    (
        &["SNP_LAUNCH_START", "ret=-22"],
        "KVM refuses the guest policy. attestation.require_no_page_moves needs SEV firmware 1.58 and a \
         host kernel that allows the policy's bit 25, which Linux 6.12 does not",
    ),
    (
        &["SNP_LAUNCH_UPDATE", "CPUID"],
        "the processor lacks something of guest.vcpu_type; name its own generation, or an earlier one",
    ),
    (
        &["libvirt at", "passt"],
        "the host needs passt and a default route, and nothing else may listen where `ports` says",
    ),
];

pub(super) fn explain(error: Error) -> Error {
    let said = error.to_string();
    match KNOWN.iter().find(|(signs, _)| signs.iter().all(|sign| said.contains(sign))) {
        Some((_, remedy)) => Error::Explained { cause: Box::new(error), remedy },
        None => error,
    }
}
