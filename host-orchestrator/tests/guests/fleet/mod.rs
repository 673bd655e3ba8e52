//! Production guests: enrolment, rollouts, and a host that misbehaves.

mod channels;
mod confinement;
mod full_disk;
mod hostile;
mod nginx;
pub mod registry;
mod relay;
mod rollouts;
mod scale;
mod service;
mod trust;
mod variables;
