//! The shared file through which the DynamoRIO client gets its orders and reports.
//!
//! Every analysed process maps the one journal and counts directly in it. Nothing is ever flushed, so
//! no way of ending, and no loss of privileges or descriptors, loses what a process saw.
//!
//! The file is an array of words: a [`Header`], then entries. An entry is a tag, the fields of a
//! [`Record`], and a tail of any length.

#![no_std]

extern crate alloc;

pub mod records;
pub mod sampling;

use alloc::vec::Vec;
use core::ops::Deref;
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

use records::{Header, Record};

pub const FILE_NAME: &str = "journal";

/// The file is sparse: only what is used takes space.
pub const FILE_SIZE: usize = 2 << 30;

/// After [`FILE_SIZE`], the file has this many more bytes in which the clients share their state.
pub const COMMONS_SIZE: usize = (2 << 30) + (64 << 20);

/// Where DynamoRIO is told to keep its code cache: clear of every range in `cfx_abi::layout`.
pub const CODE_CACHE_BASE: u64 = 0x6000_0000_0000;

/// The last byte is the format's version.
const MAGIC: u64 = u64::from_le_bytes(*b"cfxjrnl\x01");

/// A number that several processes may update at once.
#[derive(Debug, Default)]
#[repr(transparent)]
pub struct Word(AtomicU64);

impl Word {
    pub const fn new(value: u64) -> Self {
        Self(AtomicU64::new(value))
    }

    pub fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub fn is_set(&self) -> bool {
        self.get() != 0
    }

    pub fn set(&self, value: u64) {
        self.0.store(value, Relaxed);
    }

    /// Returns the earlier value.
    pub fn add(&self, amount: u64) -> u64 {
        self.0.fetch_add(amount, Relaxed)
    }

    pub fn add_bits(&self, bits: u64) {
        self.0.fetch_or(bits, Relaxed);
    }

    /// Makes the word at least `value`.
    #[inline]
    pub fn raise(&self, value: u64) {
        if self.get() < value {
            self.0.fetch_max(value, Relaxed);
        }
    }

    /// Sets the word if it still holds `expected`.
    pub fn replace(&self, expected: u64, value: u64) -> bool {
        self.0.compare_exchange(expected, value, Relaxed, Relaxed).is_ok()
    }
}

/// The least and the most of some numbers. Both words only grow, and zeros stand for no numbers.
#[repr(C)]
pub struct Bounds {
    inverted_least: Word,
    most: Word,
}

impl Bounds {
    /// Flipping it puts signed numbers in the order of unsigned ones.
    const SIGN: u64 = 1 << 63;

    #[inline]
    pub fn include(&self, number: i64) {
        self.inverted_least.raise(!(number as u64 ^ Self::SIGN));
        self.most.raise(number as u64 ^ Self::SIGN);
    }

    pub fn get(&self) -> Option<(i64, i64)> {
        let [least, most] = [!self.inverted_least.get(), self.most.get()];
        (least <= most).then_some(((least ^ Self::SIGN) as i64, (most ^ Self::SIGN) as i64))
    }
}

/// Where an entry starts. No entry has the id 0.
pub type Id = u64;

pub struct Entry<'a, R> {
    pub id: Id,
    pub fields: &'a R,
    tail: &'a [Word],
    tail_bytes: usize,
}

impl<R> Entry<'_, R> {
    pub fn tail_words(&self) -> impl Iterator<Item = u64> {
        self.tail.iter().map(Word::get)
    }

    pub fn tail(&self) -> Vec<u8> {
        self.tail_words().flat_map(u64::to_le_bytes).take(self.tail_bytes).collect()
    }
}

impl<R> Deref for Entry<'_, R> {
    type Target = R;

    fn deref(&self) -> &R {
        self.fields
    }
}

#[derive(Clone, Copy)]
pub struct Journal<'a> {
    pub header: &'a Header,
    words: &'a [Word],
}

impl<'a> Journal<'a> {
    /// Starts a journal in zeroed words.
    pub fn create(words: &'a [Word]) -> Option<Self> {
        let header: &Header = view(words)?;
        header.magic.set(MAGIC);
        header.used_words.set(words_of::<Header>() as u64);
        Some(Self { header, words })
    }

    pub fn open(words: &'a [Word]) -> Option<Self> {
        let header: &Header = view(words)?;
        (header.magic.get() == MAGIC).then_some(Self { header, words })
    }

    /// Adds an entry whose fields are zero. Without room it returns `None`, and `used_words` stays
    /// beyond the end to show that.
    pub fn append<R: Record>(&self, tail: &[u8]) -> Option<Entry<'a, R>> {
        let tag = Tag { kind: R::KIND, field_words: words_of::<R>(), tail_bytes: tail.len() };
        let id = self.header.used_words.add(tag.entry_words() as u64);
        self.words.get(id as usize)?.set(tag.pack());
        let entry = self.get::<R>(id)?;
        for (word, chunk) in entry.tail.iter().zip(tail.chunks(8)) {
            word.set(chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
        Some(entry)
    }

    pub fn get<R: Record>(&self, id: Id) -> Option<Entry<'a, R>> {
        let (tag, rest) = self.words.get(id as usize..)?.split_first()?;
        let Tag { kind, tail_bytes, .. } = Tag::unpack(tag.get());
        if id == 0 || kind != R::KIND {
            return None;
        }
        let tail = rest.get(words_of::<R>()..)?.get(..tail_bytes.div_ceil(8))?;
        Some(Entry { id, fields: view(rest)?, tail, tail_bytes })
    }

    /// The id of the entry with these fields.
    pub fn id_of<R: Record>(&self, fields: &R) -> Id {
        let offset = core::ptr::from_ref(fields).addr().wrapping_sub(self.words.as_ptr().addr());
        (offset / size_of::<Word>()).saturating_sub(1) as Id
    }

    /// The entries of one kind, oldest first.
    pub fn entries<R: Record>(self) -> impl Iterator<Item = Entry<'a, R>> {
        // A process that was killed before it wrote its tag left zeros, which read as empty entries.
        let after = move |&id: &usize| {
            let next = id + Tag::unpack(self.words.get(id)?.get()).entry_words();
            ((next as u64) < self.header.used_words.get()).then_some(next)
        };
        core::iter::successors(Some(words_of::<Header>()), after)
            .filter_map(move |id| self.get(id as Id))
    }
}

struct Tag {
    kind: u8,
    field_words: usize,
    tail_bytes: usize,
}

impl Tag {
    fn pack(&self) -> u64 {
        u64::from(self.kind) | (self.field_words as u64) << 8 | (self.tail_bytes as u64) << 16
    }

    fn unpack(word: u64) -> Self {
        Self {
            kind: word as u8,
            field_words: usize::from((word >> 8) as u8),
            tail_bytes: (word >> 16) as usize,
        }
    }

    fn entry_words(&self) -> usize {
        1 + self.field_words + self.tail_bytes.div_ceil(8)
    }
}

const fn words_of<R: Record>() -> usize {
    size_of::<R>() / size_of::<Word>()
}

fn view<R: Record>(words: &[Word]) -> Option<&R> {
    let fields = words.get(..words_of::<R>())?;
    // SAFETY: a `Record` consists of `Word`s alone, and `fields` holds as many as it has.
    Some(unsafe { &*fields.as_ptr().cast::<R>() })
}

#[cfg(test)]
mod tests {
    use super::records::{File, Run};
    use super::*;

    #[test]
    fn entries_are_found_past_a_gap_and_a_full_journal_refuses_more() {
        let words: Vec<_> = (0..42).map(|_| Word::default()).collect();
        assert!(Journal::open(&words).is_none());
        let journal = Journal::create(&words).unwrap();
        let first = journal.append::<File>(b"/usr/bin/true").unwrap();
        journal.header.used_words.add(3);
        journal.append::<Run>(&[]).unwrap().file.set(first.id);
        journal.append::<File>(b"/b").unwrap();
        assert!(journal.append::<File>(&[1; 400]).is_none());

        let paths: Vec<_> = journal.entries::<File>().map(|file| file.tail()).collect();
        assert_eq!(paths[..2], [&b"/usr/bin/true"[..], b"/b"]);
        assert_eq!(journal.entries::<Run>().next().unwrap().file.get(), first.id);
        assert!(journal.get::<Run>(first.id).is_none());
        assert!(journal.header.used_words.get() > 42);
    }
}
