//! `cfxctl kata export`: a release for Kata Containers and Confidential Containers, whose own agent runs it.

use std::fs;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use cfx_formats::receipts::Written;
use cfx_formats::release::Release;
use serde_json::{Value, json};

use super::arguments::{ExportKata, KataGuest};
use crate::fleet::state::files;
use crate::fleet::{Error, launch};
use crate::guest::{BootFiles, Build};
use crate::hosts;
use crate::system::janitor::Scratch;
use crate::system::output_folder::OutputFolder;
use crate::terminal;
use crate::workload::file::WorkloadFile;
use crate::workload::release;

pub fn export(options: &ExportKata) -> Result<(), Error> {
    let workload = WorkloadFile::load(&options.release.workload)?;
    let folder = options.release.release.clone().unwrap_or_else(|| workload.default_release());
    let (out, scratch) = (OutputFolder::begin(&options.out)?, Scratch::temporary()?);
    release::open_protected(&workload, &folder, &scratch.path().join("image"))?;
    let Release { simulated, .. } = release::read(&folder, Release::FILE_NAME)?;
    copy_folder(&folder.join(Release::IMAGE_FOLDER), &out.path().join("image"))?;

    let mut names = vec!["image", "bzImage", "patches"];
    fs::create_dir(out.path().join("patches"))?;
    for (name, contents) in Build::kernel_series() {
        out.write(&format!("patches/{name}"), contents)?;
    }
    let KataGuest { kernel, initrd, append } = &options.guest;
    let source = kernel.clone().map_or_else(|| Build::KataKernel.obtain(), Ok)?;
    let kernel = out.path().join("bzImage");
    fs::copy(&source, &kernel).map_err(Error::at(&source))?;
    if let (Some(initrd), Some(line)) = (initrd, append) {
        let mode = hosts::mode(&workload, false)?;
        let platform = mode.platform().map(|(firmware, cpu)| (firmware.to_owned(), cpu.to_owned()));
        let files = BootFiles { kernel, initramfs: initrd.clone() };
        let cpus = workload.settings.guest.cpus.map_or(1, u16::from);
        let measurement = launch::measure(&files, line, cpus, platform.as_ref())?;
        if let Some((firmware, _)) = &platform {
            fs::copy(firmware, out.path().join("OVMF.fd")).map_err(Error::at(firmware))?;
        }
        out.write(
            "reference-values.json",
            format!("{:#}\n", reference_values(&measurement)).as_bytes(),
        )?;
        names.extend(["OVMF.fd", "reference-values.json"]);
    }
    let paths = names.iter().map(|name| out.destination().join(name)).collect();
    let text = format!(
        "Wrote {} in {}{}\nWithout cfx's agent there is no firewall, no volume, no drift and no evidence.\n",
        names.join(", "),
        options.out.display(),
        terminal::simulation_label(simulated)
    );
    out.commit()?;
    Ok(terminal::print(&Written { paths }, &text, options.release.json)?)
}

/// A message for Trustee's reference value provider. Its verifier has reported the measurement in
/// base64, and in hex.
fn reference_values(measurement: &[u8; 48]) -> Value {
    let spellings = [hex::encode(measurement), BASE64_STANDARD.encode(measurement)];
    let payload = json!({ "snp_launch_measurement": spellings }).to_string();
    json!({ "version": "0.1.0", "type": "sample", "payload": BASE64_STANDARD.encode(payload) })
}

fn copy_folder(from: &Path, to: &Path) -> Result<(), Error> {
    fs::create_dir(to).map_err(Error::at(to))?;
    for entry in files::entries(from)? {
        let copy = to.join(entry.file_name().unwrap_or_default());
        match entry.is_dir() {
            true => copy_folder(&entry, &copy)?,
            false => drop(fs::copy(&entry, copy).map_err(Error::at(&entry))?),
        }
    }
    Ok(())
}
