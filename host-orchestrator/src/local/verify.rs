//! `cfxctl verify DIR [-- ARG...]`

use cfx_analyzer::Observation;
use cfx_formats::manifest::{Invocation, Manifest};
use cfx_formats::report::Verdict;
use cfx_formats::settings::Secrets;

use super::files::named_files;
use super::recorded::Recorded;
use super::trial::Shipped;
use super::{command, secrets};
use crate::cli::Verify;
use crate::pipeline::stage;
use crate::pipeline::verdict::recheck;
use crate::report::summary;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress;

#[derive(Debug, thiserror::Error)]
#[error(
    "the run read no secret, so it proves nothing; see --secret-file, --secret-env and --secret-fd"
)]
struct NoSecret;

pub fn verify(options: &Verify) -> Result<(), Failure> {
    if options.host != Default::default() {
        return Err(Failure::refused(format_args!(
            "--connect and --simulate are for a workload's release, and {} holds none",
            options.folder.display()
        )));
    }
    let mut recorded = Recorded::open(&options.folder, &options.arguments, &options.exercising)?;
    let named = secrets::resolve(&options.secrets)?;
    let secrets = all_secrets(&recorded.manifest, &recorded.invocation, &named);
    recorded.make_room()?;
    let Recorded { manifest, report, folder, .. } = &recorded;
    let mut trial = recorded.trial(&secrets, options.timeout)?;
    let linker = command::linker(&recorded.invocation);
    let baseline = trial.baseline(linker.root(), report.masking)?;
    check_secrets_were_read(&baseline.observation, &named, &secrets, &manifest.secrets)?;
    let shipped = Shipped { folder, launcher: &manifest.launcher, modules: &report.modules };
    let verification =
        recheck::against(report, linker.root(), baseline.check(&mut trial, &shipped)?);
    let text = summary::of_verification(&report.subject, &verification);
    terminal::print(&verification, &text, options.json)?;
    match verification.verdict {
        // With every store masked, protection does not depend on finding secrets.
        Verdict::NoSecret if report.masking.mask_everything && count(&secrets) == 0 => Ok(()),
        Verdict::NoSecret if verification.unnamed_secrets.is_empty() => Err(NoSecret.into()),
        _ => stage::conclude(&verification),
    }
}

/// What the command line names, what was recorded, and, if it names nothing, the new arguments that
/// stand where a secret file stood.
fn all_secrets(manifest: &Manifest, invocation: &Invocation, named: &Secrets) -> Secrets {
    let recorded = &manifest.secrets;
    let mut all = named.clone();
    all.randomness &= recorded.randomness;
    all.files.extend(recorded.files.iter().filter(|file| file.exists()).cloned());
    all.variables.extend_from_slice(&recorded.variables);
    all.sockets.extend_from_slice(&recorded.sockets);
    if count(named) == 0 {
        all.descriptors.extend_from_slice(&recorded.descriptors);
        for file in named_files::successors(&manifest.invocation, &recorded.files, invocation) {
            if !all.files.contains(&file) {
                let shown = file.display();
                progress::line(format_args!(
                    "Taking {shown} as secret; if it is not the key, give --secret-file"
                ));
                all.files.push(file);
            }
        }
    }
    secrets::without_duplicates(all)
}

/// Randomness alone does not vouch for a program whose key came from a file.
fn check_secrets_were_read(
    before: &Observation,
    named: &Secrets,
    all: &Secrets,
    recorded: &Secrets,
) -> Result<(), Failure> {
    let unread = &before.unread_secrets;
    if let Some(source) = named.names().into_iter().find(|source| unread.contains(source)) {
        return Err(secrets::Error::NeverRead(source).into());
    }
    if count(recorded) > 0 && unread.len() >= count(all) {
        return Err(NoSecret.into());
    }
    Ok(())
}

fn count(secrets: &Secrets) -> usize {
    secrets.names().len()
}
