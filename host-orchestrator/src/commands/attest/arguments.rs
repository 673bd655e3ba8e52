//! The command line of `cfxctl attest`.

use std::path::PathBuf;
use std::time::SystemTime;

use cfx_attestation::collateral::key_server::AMD_KEY_SERVER;
use cfx_attestation::encoding::hex_array;
use cfx_attestation::product::{ChipId, Product};
use cfx_attestation::tcb::Tcb;
use clap::{Args, Subcommand};

#[derive(Debug, Subcommand)]
pub enum Attest {
    /// Check a report against AMD's built-in roots and a policy, offline
    Verify(Box<VerifyReport>),
    /// Put a report's certificates and revocation list into the cache, from AMD's key server
    Fetch(Fetch),
    /// Compute the launch measurement that a guest will have
    Measure(Measure),
}

#[derive(Debug, Args)]
pub struct EvidenceFiles {
    /// The attestation report, as binary, hex or PEM
    #[arg(long, value_name = "FILE")]
    pub report: PathBuf,
    /// The VCEK or VLEK, and any of its chain, as DER, hex or PEM (repeatable) [default: the cached
    /// VCEK]
    #[arg(long = "cert", value_name = "FILE")]
    pub certificates: Vec<PathBuf>,
    /// Milan, Genoa or Turin; needed only for a report of version 2 without --cert
    #[arg(long, value_name = "NAME", conflicts_with = "certificates")]
    pub product: Option<Product>,
    /// Also take simulated evidence, from this root's certificate
    #[arg(long, value_name = "FILE")]
    pub development_root: Option<PathBuf>,
}

#[derive(Debug, Args)]
pub struct VerifyReport {
    #[command(flatten)]
    pub files: EvidenceFiles,
    /// The root's revocation list, which must be current [default: the cached one, if any]
    #[arg(long, value_name = "FILE")]
    pub crl: Option<PathBuf>,
    /// Judge dates at this time in UTC, such as 2026-06-01 or 2026-06-01T12:00:00Z [default: now]
    #[arg(long, value_name = "TIME", value_parser = time)]
    pub at: Option<SystemTime>,
    /// Print the verdict as JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub policy: PolicyOptions,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyOptions {
    /// The launch measurement to expect (48 bytes)
    #[arg(long, value_name = "HEX", value_parser = hex_array::<48>)]
    pub measurement: Option<[u8; 48]>,
    /// The data that the host must have given at launch (32 bytes)
    #[arg(long, value_name = "HEX", value_parser = hex_array::<32>)]
    pub host_data: Option<[u8; 32]>,
    /// The data that the guest must have put into the report, such as a nonce (64 bytes)
    #[arg(long, value_name = "HEX", value_parser = hex_array::<64>)]
    pub report_data: Option<[u8; 64]>,
    /// A chip to accept (64 bytes, or Turin's 8; repeatable) [default: any]
    #[arg(long = "chip-id", value_name = "HEX")]
    pub chip_ids: Vec<ChipId>,
    /// The products to accept, separated by commas [default: Milan,Genoa,Turin]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    pub products: Vec<Product>,
    /// The bits that the launch and the current mitigation vector must both have
    #[arg(long, value_name = "HEX", default_value = "0", value_parser = bits)]
    pub min_mitigations: u64,
    /// Refuse unless the firmware has found no aliases in memory
    #[arg(long)]
    pub require_alias_check: bool,
    /// The least patch levels, such as snp=24,microcode=219; also fmc, bootloader and tee
    #[arg(long, value_name = "LEVELS")]
    pub min_tcb: Option<Tcb>,
    /// Refuse the patch levels that AMD's bulletins list as flawed, in the parts that --min-tcb leaves out
    #[arg(long)]
    pub require_patched: bool,
    /// The privilege level that the report must be for
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u32).range(..=3))]
    pub vmpl: u32,
    /// Refuse unless a current revocation list is at hand
    #[arg(long)]
    pub require_crl: bool,
    /// Refuse unless the platform hides ciphertext from the host
    #[arg(long)]
    pub require_ciphertext_hiding: bool,
    /// Refuse unless the guest's policy forbids the host to move its pages
    #[arg(long)]
    pub require_no_page_moves: bool,
    /// Accept a guest that the host can debug, and so can read
    #[arg(long)]
    pub allow_debug: bool,
    /// Accept a guest that a migration agent can export
    #[arg(long)]
    pub allow_migration_agent: bool,
}

#[derive(Debug, Args)]
pub struct Fetch {
    #[command(flatten)]
    pub files: EvidenceFiles,
    /// AMD's key server, or a mirror
    #[arg(long, value_name = "URL", default_value = AMD_KEY_SERVER)]
    pub key_server: String,
    /// The most to wait for each file while the server limits its rate
    #[arg(long, value_name = "SECONDS", default_value_t = 60)]
    pub max_wait: u32,
    /// Fetch the revocation list even if the cached one is current
    #[arg(long)]
    pub refresh_crl: bool,
    /// Print the cache's entries as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub struct Measure {
    /// The firmware: OVMF's AmdSev build
    #[arg(long, value_name = "FILE")]
    pub ovmf: PathBuf,
    /// The guest's kernel
    #[arg(long, value_name = "FILE")]
    pub kernel: PathBuf,
    /// The guest's initramfs
    #[arg(long, value_name = "FILE")]
    pub initrd: Option<PathBuf>,
    /// The kernel's command line
    #[arg(long, value_name = "TEXT")]
    pub append: Option<String>,
    /// The number of vCPUs
    #[arg(long, value_name = "N")]
    pub vcpus: u32,
    /// QEMU's name for the vCPU, such as EPYC-v4 or EPYC-Genoa
    #[arg(long, value_name = "NAME")]
    pub vcpu_type: String,
    /// The SEV features that the host gives the vCPUs
    #[arg(long, value_name = "HEX", default_value = "0x1", value_parser = bits)]
    pub guest_features: u64,
    /// Print the measurement as JSON
    #[arg(long)]
    pub json: bool,
}

fn time(text: &str) -> Result<SystemTime, humantime::TimestampError> {
    let midnight = if text.contains(':') { "" } else { "T00:00:00" };
    humantime::parse_rfc3339_weak(&format!("{text}{midnight}"))
}

fn bits(text: &str) -> Result<u64, std::num::ParseIntError> {
    u64::from_str_radix(text.strip_prefix("0x").unwrap_or(text), 16)
}
