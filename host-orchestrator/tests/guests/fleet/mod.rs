//! Production guests: enrolment, rollouts, and a host that misbehaves.

mod channels;
mod confinement;
mod full_disk;
mod hostile;
mod kata;
pub mod network;
mod nginx;
mod pods;
mod postgres;
mod records;
pub mod registry;
mod relay;
mod rollouts;
mod scale;
mod secrets;
mod serve;
mod service;
mod shortages;
mod stand_in;
mod stored;
pub mod trust;
mod tutorial;
mod variables;
pub mod volumes;
