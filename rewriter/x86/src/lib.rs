//! What the rewriter knows of x86-64, apart from anything that is cfx's own.

#![no_std]

extern crate alloc;

pub mod assembler;
pub mod avx512;
pub mod classes;
pub mod codes;
pub mod effects;
pub mod flow;
pub mod forms;
pub mod registers;
