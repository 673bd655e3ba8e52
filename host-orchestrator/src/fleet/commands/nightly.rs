//! `cfxctl nightly`
//!
//! A new release goes to the workload's candidate folder, and replaces its release only by promotion.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use cfx_formats::drift::Drift;
use cfx_formats::report::{Report, Verdict};
use cfx_formats::rollout::{self, NightlyOutcome, NightlyWorkload};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use sha2::{Digest, Sha256};

use super::arguments::{Nightly, Shard};
use super::status;
use crate::fleet::changes::Earlier;
use crate::fleet::deploy::Deployment;
use crate::fleet::registry::Registry;
use crate::fleet::revision::Revision;
use crate::fleet::state::State;
use crate::fleet::{self, Error, Fleet, plan};
use crate::pipeline::drift::Events;
use crate::pipeline::rewrite::cache::Cache;
use crate::report::summary;
use crate::system::interrupt;
use crate::system::janitor::Scratch;
use crate::terminal;
use crate::terminal::failure::Failure;
use crate::terminal::progress;
use crate::workload::file::WorkloadFile;
use crate::workload::{self, Hardening, release};

pub fn nightly(options: &Nightly) -> Result<(), Error> {
    let named = options.workloads.iter().map(|path| WorkloadFile::identify(path));
    let paths = match named.collect::<Result<Vec<_>, _>>()? {
        none if none.is_empty() => {
            let state = State::of_user_or_empty()?;
            state.check_whole().and_then(|()| state.workloads())?
        }
        named => named,
    };
    let mut workloads = Vec::new();
    for path in paths.into_iter().filter(|path| is_in(options.shard, path)) {
        let mut entry = NightlyWorkload {
            workload: path,
            outcome: NightlyOutcome::Unchanged,
            reasons: Vec::new(),
            differences: Vec::new(),
            failure: None,
            simulated: false,
        };
        // One workload's trouble does not keep the others from their turn.
        if let Err(Failure::CheckFailed(why) | Failure::Refused(why)) = renew(options, &mut entry) {
            (entry.outcome, entry.failure) = (NightlyOutcome::Failed, Some(why));
        }
        interrupt::check()?;
        workloads.push(entry);
    }
    let failures = workloads.iter().filter(|it| it.outcome == NightlyOutcome::Failed).count();
    let text: String = workloads.iter().map(describe).collect();
    let text = if text.is_empty() {
        "No workloads. Name one that has no guests with --workload.\n"
    } else {
        &text
    };
    terminal::print(&rollout::Nightly { workloads }, text, options.json)?;
    if failures == 0 {
        Ok(())
    } else {
        Err(Error::Failed(format!("workloads that failed: {failures}")))
    }
}

/// By a hash of the path, so that adding a workload moves no other.
fn is_in(shard: Shard, workload: &Path) -> bool {
    let hash = Sha256::digest(workload.as_os_str().as_bytes());
    u64::from_le_bytes(std::array::from_fn(|index| hash[index])) % shard.count == shard.index
}

fn renew(options: &Nightly, entry: &mut NightlyWorkload) -> Result<(), Failure> {
    let workload = WorkloadFile::load(&entry.workload)?;
    let candidate = workload.path.with_extension("candidate");
    let fleet = Fleet::of_workload(&workload.path)?;
    entry.workload.clone_from(&workload.path);
    // No rollout holds this lock, so guests can be mended during a long analysis.
    let _analysing = fleet.state.lock_workload(&candidate)?;
    let mut guests = fleet.state.guests(Some(&workload.path))?;
    status::refresh(&fleet, &mut guests)?;

    let (registry, scratch) = (Registry::of(&fleet, &workload), Scratch::temporary()?);
    let earlier = match &registry {
        Some(registry) => {
            registry.pull_drift()?;
            registry.pull_records(scratch.path())?;
            Earlier::newest([scratch.path().into()])?
        }
        None => Earlier::newest([workload.default_release(), candidate.clone()])?,
    };
    entry.simulated = earlier.as_ref().is_some_and(|it| it.report.simulated);
    let mut drift = Drift { modules: fleet.state.drift(&workload.path)?, ..Drift::default() };
    entry.reasons = match &earlier {
        Some(earlier) => earlier.changes(&workload, &mut drift)?,
        None => vec!["it has no release".into()],
    };
    if let Some(earlier) = earlier.as_ref().filter(|_| entry.reasons.is_empty()) {
        // Nothing is done again, and nothing that was left undone goes unsaid.
        require_protected(&earlier.report, &earlier.folder)?;
        if fleet.state.unfinished_rollout(&workload.path)?.is_some() {
            return Err(Error::Unfinished(workload.path).into());
        }
        let is_unused = guests.is_empty() && earlier.folder == candidate;
        if is_unused || !earlier.runs_on(&fleet, &guests)? {
            entry.outcome = NightlyOutcome::Candidate;
            if workload.settings.rollout.promote {
                return Err(Failure::check_failed(
                    "its newest release is not rolled out; `cfxctl rollout --release DIR` does that, \
                     after `cfxctl release pull` if it is in a registry",
                ));
            }
        }
        return Ok(());
    }
    if options.dry_run {
        entry.outcome = NightlyOutcome::Due;
        return Ok(());
    }

    progress::line(format_args!("{}: {}", workload.path.display(), entry.reasons.join("; ")));
    let (masking, tolerance) = match &earlier {
        Some(earlier) => earlier.masking(&workload),
        None => (workload.settings.masking(), workload.settings.tolerance()),
    };
    let hardening = Hardening {
        workload: &workload,
        masking,
        tolerance,
        host: &options.host,
        modules: &[],
        profiles: &[],
        drift: &[Events::of_fleet(drift)],
        cache: Cache::of_user()?,
        last: earlier.as_ref().map(|it| &it.report),
    };
    // A job without guests has no use for a copy, and its workloads may be read-only.
    let is_stateless = registry.is_some() && guests.is_empty();
    let candidate = if is_stateless { scratch.path().join("candidate") } else { candidate };
    let (report, _) = workload::harden_into(&hardening, &candidate)?;
    entry.simulated = report.simulated;
    entry.differences = report.changes.clone().map(|it| it.differences).unwrap_or_default();
    require_protected(&report, &candidate)?;
    entry.outcome = NightlyOutcome::Candidate;
    registry.map_or(Ok(()), |registry| registry.push(&candidate))?;
    if workload.settings.rollout.promote && !is_stateless {
        promote(&fleet, &workload, &candidate, !guests.is_empty())?;
        entry.outcome = NightlyOutcome::Promoted;
    }
    Ok(())
}

fn require_protected(report: &Report, folder: &Path) -> Result<(), Failure> {
    if report.verification.verdict == Verdict::Protected {
        return Ok(());
    }
    let verdict = summary::verdict(&report.verification);
    Err(Failure::check_failed(format!("{verdict}; see {}", folder.display())))
}

fn promote(
    fleet: &Fleet,
    workload: &WorkloadFile,
    candidate: &Path,
    has_guests: bool,
) -> Result<(), Error> {
    let _lock = fleet.state.lock_workload(&workload.path)?;
    if has_guests {
        let target = Deployment::prepare(fleet, Revision::publish(fleet, workload, candidate)?)?;
        let plan = plan::make(fleet, &target, false)?;
        progress::line(plan::describe(&plan).trim_end());
        fleet::rollout::carry_out(fleet, &target, &plan, false)?;
    }
    let out = workload.default_release();
    if !release::is_release(&out) {
        return fs::rename(candidate, &out).map_err(Error::at(&out));
    }
    // The old release is left as the candidate, with whatever its user has put beside it. The newer
    // record is the one that counts.
    let exchanged = renameat_with(CWD, candidate, CWD, &out, RenameFlags::EXCHANGE);
    exchanged.map_err(|cause| Error::at(&out)(cause.into()))
}

fn describe(entry: &NightlyWorkload) -> String {
    let outcome = match entry.outcome {
        NightlyOutcome::Unchanged => "nothing has changed",
        NightlyOutcome::Due => "due for analysis",
        NightlyOutcome::Candidate => {
            "a new release waits, in its .candidate folder or its registry"
        }
        NightlyOutcome::Promoted => "a new release is rolled out",
        NightlyOutcome::Failed => "failed",
    };
    let simulated = terminal::simulation_label(entry.simulated);
    let mut text = format!("{}: {outcome}{simulated}\n", entry.workload.display());
    let details = [
        ("because", &entry.reasons[..]),
        ("differs", &entry.differences),
        ("error", entry.failure.as_slice()),
    ];
    for (label, lines) in details {
        text.extend(lines.iter().map(|line| format!("  {label}: {line}\n")));
    }
    text
}
