//! How secrecy flows through each x86-64 instruction.

#![no_std]
