//! The runtime is a static position-independent program with its own entry point and no C library.

fn main() {
    for argument in ["-nostartfiles", "-nostdlib", "-static-pie"] {
        println!("cargo::rustc-link-arg-bins={argument}");
    }
}
