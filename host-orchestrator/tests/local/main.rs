//! `cfxctl harden` and `cfxctl verify` on this machine, through the binary as a user runs it.

#![cfg(test)]

mod bad_input;
mod broad_run;
mod commands;
mod detours;
mod drift;
mod harness;
mod libraries;
mod planning;
mod plugins;
mod threads;
