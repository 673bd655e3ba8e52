//! `cfxctl evidence export` and `cfxctl evidence verify`
//!
//! AMD's root vouches for the report; the report for the kernel, the agent, the operator and the
//! release; and the release's manifest for the hardened image, its verification and its source.

use std::fs;
use std::io;
use std::path::Path;
use std::time::{Duration, SystemTime};

use cfx_attestation::authority::Authority;
use cfx_attestation::collateral::Supplied;
use cfx_attestation::report::Report;
use cfx_attestation::verify::{self, Policy};
use cfx_attestation::x509::{Certificate, Crl, Signed, timestamp};
use cfx_channel::binding;
use cfx_channel::keys::PublicKey;
use cfx_formats::deployment::Manifest;
use cfx_formats::evidence::{Bundle, Statement, Trace};
use cfx_formats::production::{Quote, WorkloadReport};
use cfx_formats::profile::sha256_hex;
use cfx_formats::report;

use super::arguments::{ExportEvidence, VerifyEvidence};
use crate::fleet::revision::{INITRAMFS, KERNEL, Revision};
use crate::fleet::state::files::read_document;
use crate::fleet::trust::{self, Expectation};
use crate::fleet::{Error, Fleet, launch, state};
use crate::guest::BootFiles;
use crate::hosts;
use crate::system::output_folder::OutputFolder;
use crate::system::secret;
use crate::terminal;

const FIRMWARE: &str = "firmware";
const REPORT: &str = report::Report::FILE_NAME;

pub fn export(options: &ExportEvidence) -> Result<(), Error> {
    let (fleet, out) = (Fleet::of_guest(&options.name)?, OutputFolder::begin(&options.out)?);
    let _lock = fleet.state.wait_for_guest(&options.name)?;
    let guest = fleet.state.guest(&options.name)?;
    let number = guest.revision.ok_or_else(|| Error::NoRelease {
        name: guest.name.clone(),
        workload: guest.workload.clone(),
    })?;
    let (revision, session) = (Revision::load(&fleet, number)?, fleet.reach(&guest)?);

    let (firmware, vcpu_type) = guest.launch.platform.clone().unzip();
    let stored = [KERNEL, INITRAMFS, REPORT].map(|name| (revision.folder.join(name), name));
    for (source, name) in stored.into_iter().chain(firmware.map(|path| (path, FIRMWARE))) {
        fs::copy(&source, out.path().join(name)).map_err(Error::at(&source))?;
    }
    let evidence = &session.evidence;
    let key = fleet.key_of(&guest)?;
    let statement = key.sign(&Statement {
        guest: guest.name.clone(),
        exported_at: state::now(),
        attestation: session.attestation.clone(),
        certificates: [&evidence.key]
            .into_iter()
            .chain(&evidence.chain)
            .map(Certificate::to_pem)
            .collect(),
        revocation_list: evidence.crl.as_ref().map(|list| hex::encode(list.der())),
        demands: guest.launch.demands.clone(),
        manifest: key.sign_text::<Manifest>(revision.signed.payload),
        values: guest.values.clone(),
        command_line: launch::command_line(),
        cpus: guest.launch.shape.cpus,
        vcpu_type,
        development_root: fleet.expectation(&guest)?.development_root.map(|it| it.root().to_pem()),
    })?;
    let operator = key.public();
    out.write_document(Bundle::FILE_NAME, &Bundle { operator_key: operator.0, statement })?;
    let trace = trace(out.path(), operator, guest.handle.simulated, Firmware::AsLaunched, None)?;
    out.commit()?;
    Ok(print(&trace, options.json)?)
}

pub fn verify(options: &VerifyEvidence) -> Result<(), Error> {
    let claim =
        options.report.as_deref().zip(options.data.as_deref()).map(read_claim).transpose()?;
    let (operator, firmware) =
        (PublicKey(options.operator_key), Firmware::OwnOr(options.firmware_sha256));
    let trace =
        trace(&options.folder, operator, options.allow_simulated, firmware, claim.as_ref())?;
    Ok(print(&trace, options.json)?)
}

/// A report that the workload has asked for, and the data that it is said to cover.
struct Claim {
    quote: Quote,
    data: Vec<u8>,
}

fn read_claim((report, data): (&Path, &Path)) -> Result<Claim, Error> {
    let WorkloadReport { quote, error } = read_document(report)?;
    let refuse =
        || Error::Failed(format!("the workload got no report: {}", error.unwrap_or_default()));
    Ok(Claim {
        quote: quote.ok_or_else(refuse)?,
        data: secret::read(data).map_err(Error::at(data))?,
    })
}

/// What will do as the bundle's firmware. The operator's own choice does not bind whoever verifies.
enum Firmware {
    AsLaunched,
    OwnOr(Option<[u8; 32]>),
}

fn trace(
    folder: &Path,
    operator: PublicKey,
    allow_simulated: bool,
    firmware: Firmware,
    claim: Option<&Claim>,
) -> Result<Trace, Error> {
    let refuse = |reason: &dyn std::fmt::Display| {
        Error::Failed(format!("the evidence is refused: {reason}"))
    };
    let bundle: Bundle = read_document(&folder.join(Bundle::FILE_NAME))?;
    let statement: Statement = operator.open(&bundle.statement).map_err(|cause| refuse(&cause))?;
    let manifest: Manifest = operator.open(&statement.manifest).map_err(|cause| refuse(&cause))?;
    let simulated = statement.development_root.is_some() || manifest.simulated;
    if simulated && !allow_simulated {
        return Err(refuse(&"it is simulated; --allow-simulated checks it all the same"));
    }
    let release = statement.manifest.id();
    if statement.attestation.quote.release.as_ref() != Some(&release) {
        return Err(refuse(&"the guest does not run the release that the manifest describes"));
    }
    let Manifest { kernel_sha256, initramfs_sha256, report_sha256, .. } = &manifest;
    for (name, sha256) in
        [(KERNEL, kernel_sha256), (INITRAMFS, initramfs_sha256), (REPORT, report_sha256)]
    {
        let path = folder.join(name);
        if sha256_hex(&fs::read(&path).map_err(Error::at(&path))?) != *sha256 {
            return Err(refuse(&format_args!("{name} is not the release's")));
        }
    }
    if let (Firmware::OwnOr(other), Some(_)) = (firmware, &statement.vcpu_type) {
        let remedy = "if you have checked it yourself, pass --firmware-sha256";
        hosts::check_firmware(&folder.join(FIRMWARE), other)
            .map_err(|cause| refuse(&format_args!("{cause}; {remedy}")))?;
    }
    let measurement = check_reports(folder, operator, &statement, claim)?;
    Ok(Trace {
        guest: statement.guest,
        exported_at: statement.exported_at,
        simulated,
        operator_key: hex::encode(operator.0),
        measurement: hex::encode(measurement),
        release,
        image_id: manifest.image_id,
        source: manifest.source,
        source_image_id: manifest.source_image_id,
        files: manifest.files,
        values: statement.values,
        data_sha256: claim.map(|claim| sha256_hex(&claim.data)),
    })
}

/// Returns the measurement, which it computes anew from the folder's files.
fn check_reports(
    folder: &Path,
    operator: PublicKey,
    statement: &Statement,
    claim: Option<&Claim>,
) -> Result<[u8; 48], Error> {
    let Statement { attestation, command_line, cpus, .. } = statement;
    let files = BootFiles { kernel: folder.join(KERNEL), initramfs: folder.join(INITRAMFS) };
    let platform = statement.vcpu_type.clone().map(|vcpu_type| (folder.join(FIRMWARE), vcpu_type));
    let parse = |pem: &String| Certificate::parse(pem.as_bytes());
    let root = statement.development_root.as_ref().map(parse).transpose()?;
    let expected = Expectation {
        operator,
        name: statement.guest.clone(),
        measurement: launch::measure(&files, command_line, *cpus, platform.as_ref())?,
        demands: statement.demands.clone(),
        development_root: root.map(Authority::development).transpose()?,
        history: None,
    };
    let certificates: Vec<_> =
        statement.certificates.iter().map(parse).collect::<Result<_, _>>()?;
    let check = |quote: &Quote, policy: &Policy| {
        let crl =
            statement.revocation_list.as_ref().map(|it| Crl::parse(it.as_bytes())).transpose()?;
        let supplied = Supplied::new(Report::parse(&quote.report)?, certificates.clone());
        let evidence =
            Supplied { crl, ..supplied }.complete(None, expected.development_root.as_ref())?;
        trust::accept(&verify::verify(&evidence, policy, time(statement.exported_at)))
    };
    let policy = expected.policy(attestation)?;
    check(&attestation.quote, &policy)?;
    if let Some(Claim { quote, data }) = claim {
        let report_data = Some(binding::workload_data(data, &statement.manifest.id()));
        check(quote, &Policy { report_data, ..policy })?;
    }
    Ok(expected.measurement)
}

fn time(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH
        .checked_add(Duration::from_secs(seconds))
        .unwrap_or(SystemTime::UNIX_EPOCH)
}

fn print(trace: &Trace, json: bool) -> io::Result<()> {
    let Trace {
        guest, operator_key, measurement, release, image_id, source, source_image_id, ..
    } = trace;
    let simulated = terminal::simulation_label(trace.simulated);
    let mut text = format!(
        "The guest {guest}, at {}{simulated}\n  measured as      {measurement}\n  obeyed the key   \
         {operator_key}\n  ran the release  {release}\n  of the image     {image_id}\n  hardened from    \
         {source_image_id} ({source})\n",
        timestamp(time(trace.exported_at)),
    );
    for file in &trace.files {
        let value = file.sha256.as_deref().unwrap_or("a value that may rotate");
        text += &format!("  mounted          {value} at {}\n", file.path.display());
    }
    text.extend(trace.data_sha256.iter().map(|hash| format!("  vouches for data {hash}\n")));
    terminal::print(trace, &text, json)
}
