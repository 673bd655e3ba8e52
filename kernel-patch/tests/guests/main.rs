//! Boots both kernels and compares them. One binary, so that the tests share the processors.

mod acpi;
mod holder;
mod interrupted;
mod judge;
mod paths;
mod positions;
mod sampled;
mod selftests;
mod stepped;
mod stress;
mod user_space;
mod walk;
