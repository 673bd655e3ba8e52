//! What marks a folder as cfx's output.

use serde::{Deserialize, Serialize};

use crate::document::Document;

/// Lists what cfx wrote, so that replacing the folder removes nothing else.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ownership {
    /// Names directly inside the folder.
    pub entries: Vec<String>,
}

impl Ownership {
    pub const FILE_NAME: &str = ".cfx-output.json";
}

impl Document for Ownership {
    const KIND: &'static str = "output folder marker";
    const VERSION: u32 = 1;
}
