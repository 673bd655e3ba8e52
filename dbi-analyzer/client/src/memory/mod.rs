//! What is known about the program's memory: which bytes are secret, and which states blocks had.

pub mod history;
pub mod judge;
pub mod shadow;
pub mod split;
