//! What is known about the program's memory: which bytes are secret, and which states blocks had.

pub mod freshness;
pub mod history;
pub mod judge;
pub mod pages;
pub mod pointers;
pub mod queue;
pub mod shadow;
pub mod split;

pub fn after_fork() {
    history::after_fork();
    pages::after_fork();
    pointers::after_fork();
}
