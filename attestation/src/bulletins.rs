//! The patch levels below which AMD's security bulletins know of ways for a host to break into a guest.
//!
//! The firmware's levels are those of AMD-SB-3059, and the microcode's those of AMD-SB-3027.

use crate::product::{Cpuid, Product};
use crate::tcb::{Part, Tcb};

/// `cpuid` is absent from reports of version 2.
///
/// Microcode is numbered anew for each stepping, so for one that is not listed this has no such part.
pub fn fixed_levels(product: Product, cpuid: Option<Cpuid>) -> Tcb {
    let firmware = match product {
        Product::Milan => 31,
        Product::Genoa => 30,
        Product::Turin => 8,
    };
    let microcode = cpuid.and_then(microcode);
    Tcb::collect(product, |part| match part {
        Part::SNP => Some(firmware),
        Part::MICROCODE => microcode,
        _ => None,
    })
}

fn microcode(Cpuid { family, model, stepping }: Cpuid) -> Option<u8> {
    match (family, model, stepping) {
        (0x19, 0x01, 1) => Some(0xde), // Milan
        (0x19, 0x01, 2) => Some(0x47), // Milan-X
        (0x19, 0x11, 1) => Some(0x56), // Genoa
        (0x19, 0x11, 2) => Some(0x51), // Genoa-X
        (0x19, 0xa0, 2) => Some(0x1b), // Bergamo and Siena
        (0x1a, 0x02, 1) => Some(0x51), // Turin
        (0x1a, 0x11, 0) => Some(0x4e), // Turin Dense
        _ => None,
    }
}
