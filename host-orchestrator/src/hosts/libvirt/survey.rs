//! What a libvirt host has, as far as libvirt tells.

use cfx_formats::doctor::Finding;
use cfx_formats::doctor::NeededBy::{EveryGuest, SnpGuests};
use roxmltree::{Document, Node};

use super::{Uri, virsh};
use crate::hosts::qemu::{Version, judge_qemu};
use crate::hosts::{Error, Survey};
use crate::system::tool;

const FIRST_LIBVIRT_WITH_SNP: Version = Version(10, 5);

/// In order of preference.
const POOLS: [&str; 2] = ["cfx", "default"];

pub fn survey(uri: &Uri) -> Survey {
    let versions = match virsh::ask(uri, &["version", "--daemon"]) {
        Ok(versions) => versions,
        Err(error) => return Survey { findings: vec![unreachable(error)], ..Survey::default() },
    };
    // QEMU boots from files, so only pools of files will do.
    let pools = virsh::ask(uri, &["pool-list", "--name", "--type", "dir,fs,netfs"]);
    let is_active =
        |pool: &&str| pools.iter().flat_map(|it| it.lines()).any(|it| it.trim() == *pool);
    let pool = POOLS.into_iter().find(is_active);
    let ask = ["domcapabilities", "--virttype=kvm", "--arch=x86_64", "--machine=q35"];
    let mut findings = vec![storage(uri, pool)];
    findings.extend(hardware(virsh::ask(uri, &ask)));
    findings.push(judge_qemu(Version::after("Running hypervisor: QEMU", &versions)));
    let version = Version::after("Running against daemon:", &versions);
    findings.push(daemon(version));
    // Some earlier versions know passt, but Debian 12 has taken it out of its own.
    let lacks_passt = version < Some(FIRST_LIBVIRT_WITH_SNP);
    Survey { findings, pool: pool.map(String::from), lacks_passt }
}

fn unreachable(error: Error) -> Finding {
    match error {
        Error::Tool(tool::Error::Missing { .. }) => EveryGuest
            .finding("libvirt", "virsh is missing on this machine")
            .lacking(&format!("as root, run: apt-get install {}", virsh::PACKAGE)),
        error => EveryGuest.finding("libvirt", reason(error)).lacking(
            "the host needs libvirt-daemon-system and qemu-system-x86, and a login that asks for no \
             password and is in its group libvirt",
        ),
    }
}

pub fn reason(error: Error) -> String {
    if let Error::Libvirt { said, .. } = error { said } else { error.to_string() }
}

fn storage(uri: &Uri, pool: Option<&str>) -> Finding {
    let Some(pool) = pool else {
        let remedy = format!(
            "run: virsh --connect {} 'pool-define-as cfx dir --target /var/lib/libvirt/images/cfx; \
             pool-start cfx --build; pool-autostart cfx'",
            crate::terminal::quoted(uri.as_str())
        );
        let found = "no storage pool of files named cfx or default is active";
        return EveryGuest.finding("storage pool", found).lacking(&remedy);
    };
    EveryGuest.finding("storage pool", pool)
}

fn daemon(version: Option<Version>) -> Finding {
    let found = version.map_or("of an unknown version".into(), |it| format!("version {it}"));
    let remedy = "use Debian 13, or on Debian 12: apt-get install -t bookworm-backports libvirt-daemon-system";
    SnpGuests
        .finding(&format!("libvirt {FIRST_LIBVIRT_WITH_SNP}"), found)
        .lacking_unless(version >= Some(FIRST_LIBVIRT_WITH_SNP), remedy)
}

/// libvirt offers SEV only with the processor, kvm_amd's switch and `/dev/sev`, and does not say which
/// of them is lacking.
fn hardware(capabilities: Result<String, Error>) -> [Finding; 2] {
    let kvm = match &capabilities {
        Ok(_) => SnpGuests.finding("KVM", "available"),
        Err(Error::Libvirt { said, .. }) => SnpGuests.finding("KVM", said),
        Err(error) => SnpGuests.finding("KVM", error),
    };
    let has_snp = capabilities.as_deref().is_ok_and(offers_snp);
    let found = if has_snp { "libvirt offers sev-snp" } else { "libvirt does not offer sev-snp" };
    let remedy = "use an AMD EPYC 7003 or later, turn on SEV-SNP and the IOMMU in the BIOS, and boot \
                  Linux 6.11 or later with kvm_amd.sev_snp=1; virt-host-validate on the host says more";
    [
        kvm.lacking_unless(capabilities.is_ok(), "turn on SVM in the BIOS, and load kvm_amd"),
        SnpGuests.finding("processor, KVM SNP and /dev/sev", found).lacking_unless(has_snp, remedy),
    ]
}

fn offers_snp(capabilities: &str) -> bool {
    let Ok(document) = Document::parse(capabilities) else { return false };
    let feature = |name: &str| {
        let is_it = |it: &Node| it.has_tag_name(name) && it.attribute("supported") == Some("yes");
        document.descendants().find(is_it)
    };
    let names_snp = |types: Node| types.descendants().any(|it| it.text() == Some("sev-snp"));
    feature("sev").is_some() && feature("launchSecurity").is_some_and(names_snp)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn snp_takes_both_the_hardware_and_the_launch_type() {
        let capabilities = |sev: &str, kind: &str| {
            format!(
                "<domainCapabilities><features><sev supported='{sev}'/>\
                 <launchSecurity supported='yes'><enum name='sectype'><value>{kind}</value></enum>\
                 </launchSecurity></features></domainCapabilities>"
            )
        };
        assert!(offers_snp(&capabilities("yes", "sev-snp")));
        assert!(!offers_snp(&capabilities("yes", "sev")));
        assert!(!offers_snp(&capabilities("no", "sev-snp")));
        assert!(!offers_snp("<sev supported='yes'"));
    }
}
