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
use crate::pipeline::verdict::recheck;
use crate::report::summary;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress;

#[derive(Debug, thiserror::Error)]
#[error("the run read no secret, so it proves nothing; see --secret-file and --secret-fd")]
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
    let before = trial.observe_original()?;
    check_secrets_were_read(&before, &named, &secrets, &manifest.secrets)?;
    let shipped = Shipped { folder, launcher: &manifest.launcher, modules: &report.modules };
    let linker = command::linker(&recorded.invocation);
    let verification = recheck::against(report, linker.root(), trial.verify(&before, &shipped)?);
    let text = summary::of_verification(&report.subject, &verification);
    terminal::print(&verification, &text, options.json)?;
    match verification.verdict {
        Verdict::Protected => Ok(()),
        Verdict::Unobserved => Err(Failure::refused(summary::verdict(&verification))),
        // With every store masked, protection does not depend on finding secrets.
        Verdict::NoSecret if report.masking.mask_everything && count(&secrets) == 0 => Ok(()),
        Verdict::NoSecret => Err(NoSecret.into()),
        Verdict::Leaks | Verdict::Reopened | Verdict::Differs => {
            Err(Failure::check_failed(summary::verdict(&verification)))
        }
    }
}

/// What the command line names, what was recorded, and, if it names nothing, the new arguments that
/// stand where a secret file stood.
fn all_secrets(manifest: &Manifest, invocation: &Invocation, named: &Secrets) -> Secrets {
    let recorded = &manifest.secrets;
    let mut all = named.clone();
    all.randomness &= recorded.randomness;
    all.files.extend(recorded.files.iter().filter(|file| file.is_file()).cloned());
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
    if let Some(source) = names(named).find(|source| unread.contains(source)) {
        return Err(secrets::Error::NeverRead(source).into());
    }
    if count(recorded) > 0 && unread.len() >= count(all) {
        return Err(NoSecret.into());
    }
    Ok(())
}

fn names(secrets: &Secrets) -> impl Iterator<Item = String> {
    let files = secrets.files.iter().map(|file| file.display().to_string());
    let descriptors = secrets.descriptors.iter().map(|number| format!("descriptor {number}"));
    files.chain(secrets.sockets.iter().cloned()).chain(descriptors)
}

fn count(secrets: &Secrets) -> usize {
    names(secrets).count()
}
