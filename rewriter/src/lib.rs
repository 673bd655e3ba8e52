//! Translates an ELF file so that it masks its secret stores.
