//! Debian's commands from start to end, as `cfxctl bench` measures them.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use cfx_formats::cost::{Cost, Figures};
use cfx_formats::report::{Report, Verdict};
use cfxctl::terminal::progress::Step;
use openssl::pkey::PKey;

use crate::goal::{Goal, Unit};
use crate::markdown;
use crate::results::Section;
use crate::workshop::{Workshop, document};

pub const HEADINGS: [&str; 4] = ["Command", "Original", "Hardened", "Ratio"];
const SIGN: &str = "pkeyutl -sign -rawin -in message -inkey";

/// Builds `/usr/bin/NAME` into `NAME.out`. Only randomness is secret.
pub fn harden_without_secrets(workshop: &Workshop, name: &str, arguments: &str) -> Result<()> {
    let harden = format!("harden --json --out {name}.out -- /usr/bin/{name} {arguments}");
    let verdict = document::<Report>(&mut workshop.cfxctl(&harden))?.verification.verdict;
    ensure!(matches!(verdict, Verdict::Protected | Verdict::NoSecret), "harden found {verdict:?}");
    Ok(())
}

pub fn time(workshop: &Workshop, name: &str, runs: u32, arguments: &str) -> Result<Figures> {
    workshop.settle()?;
    let bench = format!("bench --json {name}.out --runs {runs} -- {arguments}");
    let Cost { output, figures, .. } = document(&mut workshop.cfxctl(&bench))?;
    let figures = figures.filter(|_| output.not_comparable.is_empty());
    figures.with_context(|| format!("the outputs are not the same: {output:?}"))
}

pub fn openssl(workshop: &Workshop) -> Section {
    let step = Step::start("Hardening and starting openssl");
    let mut section = Section::default();
    let hardening = section.keep("hardening openssl", harden_openssl(workshop));
    let [start, signature] = ["version", &format!("{SIGN} production.pem")].map(|arguments| {
        let figures = hardening.map(|_| time(workshop, "openssl", 25, arguments))?;
        Some(section.keep(&format!("openssl {arguments}"), figures)?.wall_seconds)
    });
    step.finish();
    let added = start.map(|it| (it.hardened.median - it.original.median) * 1e3);
    let cold = hardening.map(|[cold, _]| cold);
    section.goals = vec![
        Goal::at_most("Added start-up time (`openssl version`)", 10.0, Unit::Milliseconds, added),
        Goal::at_most("`harden` of one `openssl` signature", 20.0, Unit::Seconds, cold),
    ];
    let rows = [("`openssl version`", start), ("One Ed25519 signature", signature)]
        .map(|(label, seconds)| markdown::paired(label, seconds.as_ref(), markdown::time));
    let hardening = hardening.map_or(String::new(), |[cold, warm]| {
        format!(
            " Hardening the signature takes {cold:.1} s with an empty cache, and {warm:.1} s the \
             second time."
        )
    });
    let table = markdown::table(&HEADINGS, &rows);
    section.text = format!("### Start-up and hardening\n\nWall-clock time.{hardening}\n\n{table}");
    section
}

/// Seconds with an empty cache, and with what that run left in it.
fn harden_openssl(workshop: &Workshop) -> Result<[f64; 2]> {
    for file in ["throwaway.pem", "production.pem"] {
        workshop.write(file, PKey::generate_ed25519()?.private_key_to_pem_pkcs8()?)?;
    }
    workshop.write("message", [b'm'; 32])?;
    let arguments = format!(
        "harden --json --out openssl.out --secret-file throwaway.pem -- openssl {SIGN} throwaway.pem"
    );
    let harden = || -> Result<_> {
        workshop.settle()?;
        let (mut cfxctl, started) = (workshop.cfxctl(&arguments), Instant::now());
        let report: Report = document(cfxctl.env("CFX_CACHE_DIR", workshop.path("empty-cache")))?;
        Ok((started.elapsed().as_secs_f64(), report.verification.verdict))
    };
    let ((cold, _), (warm, verdict)) = (harden()?, harden()?);
    let other_key = format!("--secret-file production.pem -- {SIGN} production.pem");
    let verdict = workshop.verify(verdict, "openssl.out", &other_key)?;
    ensure!(verdict == Verdict::Protected, "the build leaks");
    Ok([cold, warm])
}
