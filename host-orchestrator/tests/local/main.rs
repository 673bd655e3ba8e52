//! `cfxctl harden` and `cfxctl verify` on this machine, through the binary as a user runs it.

#![cfg(test)]

mod attest;
mod audit;
mod avx512;
mod bad_input;
mod broad_run;
mod cache;
mod commands;
mod cost;
mod debugging;
mod detours;
mod drift;
mod fuzzing;
#[path = "../support/harness.rs"]
mod harness;
mod libraries;
mod manual;
mod package;
mod planning;
mod plugins;
mod refusals;
mod report;
mod rounds;
mod runtimes;
mod scans;
mod schedule;
mod sources;
mod stored;
mod threads;
#[path = "../support/waiting.rs"]
mod waiting;
mod wrong_values;
