//! The verifier, the cache and the measurement, on generated evidence and on AMD's.

#![cfg(test)]

mod cache;
mod chains;
mod encodings;
mod fixtures;
mod gather;
mod hardware;
mod key_server;
mod measurement;
mod mutations;
mod pins;
mod policy;
mod real_evidence;
mod site;
mod stand_in;
mod threads;
