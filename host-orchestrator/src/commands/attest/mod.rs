//! `cfxctl attest`: verifying reports, filling the cache of certificates, and measuring a launch.

mod arguments;
mod files;

use std::io;
use std::time::{Duration, SystemTime};

use cfx_attestation::collateral::{KeyServer, Supplied};
use cfx_attestation::measure::{self, Launch};
use cfx_attestation::verify::{self, Policy};
use cfx_attestation::x509::{Crl, Signed};
use cfx_formats::receipts::{Collateral, Filled, Measured, Source};

pub use arguments::Attest;
use arguments::{Fetch, Measure, VerifyReport};

use crate::fleet::trust::certificate_cache;
use crate::system::interrupt;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress;

pub fn run(command: &Attest) -> Result<(), Failure> {
    match command {
        Attest::Verify(options) => verify(options),
        Attest::Fetch(options) => fetch(options),
        Attest::Measure(options) => measure(options),
    }
}

fn verify(options: &VerifyReport) -> Result<(), Failure> {
    let wanted = &options.policy;
    let policy = Policy {
        development_root: options.files.development_root()?,
        // Whoever names a list expects it to count.
        require_crl: wanted.require_crl || options.crl.is_some(),
        minimum_tcb: wanted.min_tcb.clone(),
        require_patched: wanted.require_patched,
        products: wanted.products.clone(),
        chip_ids: wanted.chip_ids.clone(),
        require_alias_check: wanted.require_alias_check,
        minimum_mitigations: wanted.min_mitigations,
        vmpl: wanted.vmpl,
        allow_debug: wanted.allow_debug,
        allow_migration_agent: wanted.allow_migration_agent,
        require_ciphertext_hiding: wanted.require_ciphertext_hiding,
        require_no_page_moves: wanted.require_no_page_moves,
        measurement: wanted.measurement,
        host_data: wanted.host_data,
        report_data: wanted.report_data,
    };
    let crl = options.crl.as_ref().map(|path| files::load(path, Crl::parse)).transpose()?;
    let supplied = Supplied { crl, ..options.files.supplied()? };
    let evidence =
        supplied.complete(certificate_cache().as_ref(), policy.development_root.as_ref())?;
    let verdict = verify::verify(&evidence, &policy, options.at.unwrap_or_else(SystemTime::now));
    terminal::print(&verdict, &verify::describe(&verdict), options.json)?;
    if verdict.accepted {
        return Ok(());
    }
    Err(Failure::check_failed(format!(
        "the evidence is refused: {}",
        verdict.failures().join(", ")
    )))
}

fn fetch(options: &Fetch) -> Result<(), Failure> {
    let (supplied, root) = (options.files.supplied()?, options.files.development_root()?);
    let cache = certificate_cache()
        .ok_or_else(|| Failure::refused("there is no folder for the cache; set CFX_CACHE_DIR"))?;
    let mut server = KeyServer::new(&options.key_server)?;
    server.patience = Duration::from_secs(options.max_wait.into());
    server.pause = Box::new(|wait| {
        progress::line(format_args!("The key server is busy; waiting {} s", wait.as_secs()));
        interrupt::sleep(wait).map_err(io::Error::other)
    });
    let now = SystemTime::now();
    let entries = cache.fill(&supplied, root.as_ref(), &server, options.refresh_crl, now)?;
    let mut text = String::new();
    for Filled { title, path, source } in &entries {
        let done = match source {
            Source::Cached => "already cached",
            Source::Fetched => "fetched",
            Source::Repaired => "was damaged, fetched again",
        };
        text += &format!("{title}: {done}: {}\n", path.display());
    }
    Ok(terminal::print(&Collateral { entries }, &text, options.json)?)
}

fn measure(options: &Measure) -> Result<(), Failure> {
    let measurement = measure::measure(&Launch {
        ovmf: &options.ovmf,
        kernel: &options.kernel,
        initrd: options.initrd.as_deref(),
        command_line: options.append.as_deref().unwrap_or_default(),
        vcpus: options.vcpus,
        vcpu_type: &options.vcpu_type,
        guest_features: options.guest_features,
    })?;
    let measured = Measured { measurement: hex::encode(measurement) };
    Ok(terminal::print(&measured, &format!("{}\n", measured.measurement), options.json)?)
}
