//! The versioned file and wire formats that cfx's parts share.

pub mod agent;
pub mod attestation;
pub mod checks;
pub mod closing;
pub mod cost;
pub mod dependence;
pub mod deployment;
pub mod doctor;
pub mod document;
pub mod drift;
pub mod enrollment;
pub mod evidence;
pub mod exposure;
pub mod frames;
pub mod kernel;
pub mod listeners;
pub mod manifest;
pub mod output_folder;
pub mod production;
pub mod profile;
pub mod release;
pub mod repeats;
pub mod report;
pub mod rollout;
pub mod settings;
pub mod workload;
