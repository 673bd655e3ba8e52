//! passt on a libvirt host, where only libvirt can start it.

use cfx_formats::doctor::Finding;
use cfx_formats::doctor::NeededBy::PrivateNetworks;

use super::{Uri, create, description, survey, unique_name};
use crate::hosts::Error;
use crate::system::interrupt;

/// Has libvirt set up an empty machine with passt. That never runs, and ends with the connection.
pub fn finding(uri: &Uri) -> Result<Finding, Error> {
    let xml = description::empty(&unique_name("doctor").map_err(Error::Process)?);
    let created = create(uri, &xml, &["--paused", "--autodestroy"], &std::env::temp_dir());
    interrupt::check()?;
    Ok(match created {
        Ok(_) => PrivateNetworks.finding("passt", "libvirt starts it"),
        Err(error) => PrivateNetworks.finding("passt", survey::reason(error)).lacking(
            "the host needs the package passt, user namespaces, and a default route; guests with \
             --bridge or --tap need none of them",
        ),
    })
}
