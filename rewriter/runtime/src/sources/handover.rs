//! What a hardened program tells the one that it starts, in variables that neither program sees.
//!
//! Each is [`NAME`], a letter and a value.

use core::ffi::CStr;
use core::fmt::{self, Write};
use core::ops::Range;

use cfx_abi::manifest::Kind;

use super::descriptors::assume_all_shared_are_secret;
use super::ledger;
use super::rules::{RULES, Rules, number};
use crate::linux::{self, Result};
use crate::memory::access;
use crate::message::Line;
use crate::syscalls::{Bounce, Buffer, is_filtered};

const NAME: &str = "CFX_HANDOVER=";

const LEDGER: u8 = b'l';
const SECRET_OBJECT: u8 = b's';
const PUBLIC_DESCRIPTOR: u8 = b'p';
/// The secret bytes of an argument, counting those from the last, or of a variable: `NUMBER,START,END`.
const ARGUMENT: u8 = b'a';
const VARIABLE: u8 = b'v';
/// What the operator has named.
const ADDED: [(u8, Kind); 4] = [
    (b'F', Kind::SecretFile),
    (b'S', Kind::SecretSocket),
    (b'V', Kind::SecretVariable),
    (b'P', Kind::PublicFile),
];

pub fn is_part(string: &CStr) -> bool {
    linux::starts_with(string, NAME.as_bytes())
}

fn parts<'a>(environment: impl Iterator<Item = &'a CStr>) -> impl Iterator<Item = (u8, &'a [u8])> {
    let parts = environment.filter(|string| is_part(string));
    parts
        .filter_map(|string| string.to_bytes()[NAME.len()..].split_first())
        .map(|(letter, value)| (*letter, value))
}

/// Returns the identity of the earlier program's ledger, if there was such a program.
pub(super) fn receive<'a>(
    rules: &mut Rules,
    environment: impl Iterator<Item = &'a CStr>,
) -> Option<u64> {
    let mut ledger = None;
    for (letter, value) in parts(environment) {
        match (letter, number(value)) {
            (LEDGER, identity) => ledger = identity,
            (SECRET_OBJECT, Some(identity)) => rules.secret.insert(identity),
            (PUBLIC_DESCRIPTOR, Some(identity)) => rules.public_descriptors.insert(identity),
            _ => ADDED
                .iter()
                .filter(|(known, _)| *known == letter)
                .for_each(|(_, kind)| rules.add(*kind, value)),
        }
    }
    ledger
}

/// A string on the first stack.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Slot {
    ArgumentFromLast(u64),
    Variable(u64),
}

/// The offsets of the secret bytes in `string`, whose NUL counts.
pub fn secret_part<'a>(
    slot: Slot,
    string: &CStr,
    handed_over: impl Iterator<Item = &'a CStr>,
) -> Range<usize> {
    let (length, mut rules) = (string.count_bytes() + 1, RULES.lock());
    let is_named = |name: &&CStr| {
        linux::starts_with(string, name.to_bytes())
            && linux::starts_with(&string[name.count_bytes()..], b"=")
    };
    let named = rules
        .all(Kind::SecretVariable)
        .filter(|_| matches!(slot, Slot::Variable(_)))
        .find(is_named);
    let tagged = parts(handed_over).filter_map(|(letter, value)| {
        let mut numbers = value.split(|byte| *byte == b',').map(number);
        let (position, start, end) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let is_it = (letter, slot) == (ARGUMENT, Slot::ArgumentFromLast(position))
            || (letter, slot) == (VARIABLE, Slot::Variable(position));
        is_it.then_some(start as usize..end as usize)
    });
    let all = named.map(|name| name.count_bytes() + 1..length).into_iter().chain(tagged);
    let hull = all.reduce(|one, other| one.start.min(other.start)..one.end.max(other.end));
    rules.has_secret_strings |= hull.is_some();
    hull.map_or(0..0, |hull| hull.start.min(hull.end).min(length)..hull.end.min(length))
}

/// The pointers in the program's null-terminated `list`.
fn strings(list: u64) -> impl Iterator<Item = u64> {
    let pointers = (list..).step_by(8).map(|at| access::read::<u64>(at).unwrap_or(0));
    pointers.take_while(|pointer| *pointer != 0)
}

/// Calls `visit` with the two pieces of each variable's value.
fn describe(
    [arguments, variables]: [u64; 2],
    mut visit: impl FnMut(fmt::Arguments<'_>, &[u8]) -> Result<()>,
) -> Result<()> {
    let rules = RULES.lock();
    let mut one = |letter: u8, value: fmt::Arguments<'_>, rest: &[u8]| {
        visit(format_args!("{}{value}", char::from(letter)), rest)
    };
    one(LEDGER, format_args!("{}", ledger::own_identity()), &[])?;
    for (letter, identities) in
        [(SECRET_OBJECT, &rules.secret), (PUBLIC_DESCRIPTOR, &rules.public_descriptors)]
    {
        identities
            .all()
            .iter()
            .try_for_each(|identity| one(letter, format_args!("{identity}"), &[]))?;
    }
    for (letter, wanted) in ADDED {
        let mut added = rules.added().filter(|(kind, _)| *kind == wanted);
        added.try_for_each(|(_, content)| one(letter, format_args!(""), content.to_bytes()))?;
    }
    drop(rules);
    for (letter, list) in [(ARGUMENT, arguments), (VARIABLE, variables)] {
        let count = strings(list).count();
        for (position, string) in strings(list).enumerate() {
            let length = access::string_length(string, Bounce::LONGEST_STRING)? as u64 + 1;
            if let Some(Range { start, end }) = access::secret_extent(string, length) {
                let position = if letter == ARGUMENT { count - 1 - position } else { position };
                one(letter, format_args!("{position},{start},{end}"), &[])?;
            }
        }
    }
    Ok(())
}

/// The `copy` of an environment with the handover after it. `lists` are the program's arguments and variables.
pub fn append(bounce: &mut Bounce, mut copy: Buffer, lists: [u64; 2]) -> Result<Buffer> {
    if !is_filtered() && !ledger::outlasts_exec() {
        assume_all_shared_are_secret();
    }
    let mut count = 0;
    describe(lists, |_, _| {
        count += 1;
        Ok(())
    })?;
    let mut at = copy.length.saturating_sub(8) as usize;
    let mut pointers = bounce.zeroed(at as u64 + 8 * (count + 1))?;
    pointers.bytes()[..at].copy_from_slice(&copy.bytes()[..at]);
    describe(lists, |start, rest| {
        let mut line = Line::default();
        let _ = write!(line, "{NAME}{start}");
        pointers.put(at, bounce.joining(&[line.as_bytes(), rest, &[0]])?.address);
        at += 8;
        Ok(())
    })?;
    Ok(pointers)
}
