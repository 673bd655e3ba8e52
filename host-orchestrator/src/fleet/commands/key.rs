//! `cfxctl key show`, `rotate`, `encrypt`, `decrypt` and `for-job`

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use cfx_channel::keys::PrivateKey;
use cfx_formats::receipts::{OperatorKey, Written};

use super::arguments::Key;
use crate::fleet::deploy::Deployment;
use crate::fleet::operator::{self, Keyring};
use crate::fleet::revision::Revision;
use crate::fleet::state::{State, files};
use crate::fleet::{Error, Fleet, rollout};
use crate::system::interrupt;
use crate::terminal::{self, progress};

pub fn run(command: &Key) -> Result<(), Error> {
    let state = State::of_user()?;
    let (Key::Show(output)
    | Key::Rotate(output)
    | Key::Encrypt(output)
    | Key::Decrypt(output)
    | Key::ForJob { output, .. }) = command;
    let _lock = (!matches!(command, Key::Show(_)))
        .then(|| state.lock_job("the operator's key"))
        .transpose()?;
    let mut keys = Keyring::of(&state)?;
    match command {
        Key::Show(_) => {}
        Key::ForJob { out, .. } => return write_for_job(&state, &keys, out, output.json),
        Key::Rotate(_) => {
            keys.rotate()?;
            state.note(format_args!("rotated the operator's key to {}", public(&keys.current)))?;
        }
        Key::Encrypt(_) | Key::Decrypt(_) => {
            keys.passphrase =
                matches!(command, Key::Encrypt(_)).then(operator::passphrase).transpose()?;
            keys.save()?;
            let verb = if keys.passphrase.is_some() { "encrypted" } else { "decrypted" };
            state.note(format_args!("{verb} the operator's key"))?;
        }
    }
    show(&keys, output.json)?;
    if matches!(command, Key::Rotate(_)) {
        progress::line(format_args!(
            "Back {} up again: new volumes need the new key",
            keys.path.display()
        ));
        relaunch_all(&Fleet { state, keys: keys.into() })?;
    }
    Ok(())
}

/// It replaces no file, which might be the operator's own key.
fn write_for_job(state: &State, keys: &Keyring, out: &Path, json: bool) -> Result<(), Error> {
    let (text, path) = (keys.for_job()?, std::path::absolute(out).map_err(Error::at(out))?);
    files::write_once(&path, text.as_bytes())?;
    if !path.is_file() || fs::read(&path).map_err(Error::at(out))? != text.as_bytes() {
        return Err(Error::Unfit(format!(
            "{} exists; name another file with --out",
            out.display()
        )));
    }
    state.note(format_args!("wrote the nightly jobs' key to {}", path.display()))?;
    let said = format!("Wrote {}\n", path.display());
    Ok(terminal::print(&Written { paths: vec![path] }, &said, json)?)
}

fn public(key: &PrivateKey) -> String {
    hex::encode(key.public().0)
}

fn show(keys: &Keyring, json: bool) -> Result<(), Error> {
    let shown = OperatorKey {
        path: keys.path.clone(),
        key: public(&keys.current),
        pem: operator::encode_public(keys.current.public()),
        retired: keys.retired.iter().map(public).collect(),
        encrypted: keys.passphrase.is_some(),
    };
    let how = if shown.encrypted { "encrypted" } else { "not encrypted" };
    let text =
        format!("The operator's key is {}\n  in {}, {how}\n", shown.key, shown.path.display());
    Ok(terminal::print(&shown, &text, json)?)
}

/// One workload's trouble does not keep the others from their turn.
fn relaunch_all(fleet: &Fleet) -> Result<(), Error> {
    let mut left = Vec::new();
    for workload in fleet.state.workloads()? {
        if let Err(error) = relaunch(fleet, &workload) {
            interrupt::check()?;
            progress::line(format_args!("{}: {error}", workload.display()));
            left.push(workload.display().to_string());
        }
    }
    if left.is_empty() {
        return Ok(());
    }
    Err(Error::Failed(format!(
        "guests of these workloads may obey the old key until their next rollout: {}",
        left.join(", ")
    )))
}

/// Each guest keeps its revision. A job is not run again.
fn relaunch(fleet: &Fleet, workload: &Path) -> Result<(), Error> {
    let _lock = fleet.state.lock_workload(workload)?;
    let guests = fleet.state.guests(Some(workload))?;
    for number in BTreeSet::from_iter(guests.iter().filter_map(|guest| guest.revision)) {
        let revision = Revision::load(fleet, number)?;
        if !revision.workload.settings.is_server() {
            return Err(Error::Unfit("it is a job, which a relaunch would run again".into()));
        }
        let target = Deployment::prepare(fleet, revision)?;
        rollout::renew(fleet, &target)?;
    }
    Ok(())
}
