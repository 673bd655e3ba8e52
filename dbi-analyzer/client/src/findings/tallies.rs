//! Counts findings by instruction and call stack.

use alloc::boxed::Box;
use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use cfx_journal::Word;
use cfx_journal::records::{Finding, Site, Tally};

use super::Place;
use super::contexts::{self, Context, ROOT};
use crate::platform::{Mutex, recover_after_fork};
use crate::process::process;

/// An instruction's further stacks in one process are counted under [`ROOT`].
const MOST_STACKS: usize = 256;

const RECENT: usize = 1 << 13;

type Stacks = Vec<(Context, &'static Tally)>;
type Entry = (Place, Context, &'static Tally);

static TALLIES: Mutex<BTreeMap<Place, Stacks>> = Mutex::new(BTreeMap::new());

/// A thread's recent tallies, which it finds without a lock. Empty until it has needed one.
#[derive(Default)]
pub struct Tallies(Box<[Option<Entry>]>);

impl Tallies {
    #[inline]
    pub fn count(&mut self, place: Place, context: Context, finding: Finding) -> &'static Word {
        let position = place.hash(context) as usize % RECENT;
        let tally = match self.0.get(position) {
            Some(&Some((at, under, tally))) if (at, under) == (place, context) => tally,
            _ => self.fetch(position, place, context),
        };
        &tally.counts[finding as usize]
    }

    #[inline]
    pub fn repeats(&mut self, site: &Site, context: Context) -> &'static Word {
        let place = Place { file: site.file.get(), offset: site.offset.get() };
        self.count(place, context, Finding::RepeatingStore)
    }

    #[inline(never)]
    fn fetch(&mut self, position: usize, place: Place, context: Context) -> &'static Tally {
        if self.0.is_empty() {
            self.0 = alloc::vec![None; RECENT].into();
        }
        let tally = find_or_add(TALLIES.lock().entry(place).or_default(), place, context);
        self.0[position] = Some((place, context, tally));
        tally
    }
}

/// `stacks` is sorted.
fn find_or_add(stacks: &mut Stacks, place: Place, context: Context) -> &'static Tally {
    match stacks.binary_search_by_key(&context, |&(known, _)| known) {
        Ok(position) => stacks[position].1,
        Err(_) if context != ROOT && stacks.len() >= MOST_STACKS => {
            find_or_add(stacks, place, ROOT)
        }
        Err(position) => {
            let frame = contexts::frame(context);
            let tally = process().append::<Tally>(&[]).fields;
            tally.file.set(place.file);
            tally.offset.set(place.offset);
            tally.frame.set(frame);
            stacks.insert(position, (context, tally));
            tally
        }
    }
}

pub fn after_fork() {
    recover_after_fork(&TALLIES);
}
