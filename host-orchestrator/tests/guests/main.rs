//! Images, staging guests and production guests.

#![cfg(test)]

mod analysed_job;
mod bad_workloads;
#[path = "../support/deadline.rs"]
mod deadline;
mod disk;
mod doctor;
mod exercises;
mod firmware;
mod fleet;
mod hardened_image;
mod hosts;
mod image_builder;
mod image_formats;
mod initramfs;
mod interruptions;
mod kernel;
mod layers;
mod libvirtd;
mod project;
mod remote;
mod snp;
#[path = "../support/waiting.rs"]
mod waiting;
