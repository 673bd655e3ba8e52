//! This machine's processes, signals and folders, handled so that nothing is left behind or half done.

pub(crate) mod carried;
pub(crate) mod environment;
pub mod interrupt;
pub mod janitor;
pub mod output_folder;
pub mod root;
pub mod secret;
pub mod stop_signal;
pub mod tool;
