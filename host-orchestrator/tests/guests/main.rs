//! Images, staging guests and production guests.

#![cfg(test)]

mod bad_workloads;
mod exercises;
mod hardened_image;
mod image_builder;
mod image_formats;
mod initramfs;
mod interruptions;
mod kernel;
mod layers;
mod project;
mod releases;
