//! Lets one thread of a process run at a time, since compiled rules change taint without locks.
//!
//! A thread gives its turn up for each system call, and to one that waits whenever it passes through
//! DynamoRIO's dispatcher. Threads are served in order.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::SeqCst;
use core::time::Duration;

use crate::compiled::cache::PageCache;
use crate::platform::{Mutex, linux, recover_after_fork};

const NAP: Duration = Duration::from_millis(100);

/// A holder that takes so many is dead, or waits for the next in line in a way that cannot be seen here.
const MOST_NAPS: u32 = 50;

static NEXT_TICKET: AtomicU32 = AtomicU32::new(0);
static SERVED: AtomicU32 = AtomicU32::new(0);

/// By ticket. Each changes when its owners are to look at [`SERVED`] again.
static BELLS: [AtomicU32; 64] = [const { AtomicU32::new(0) }; _];

/// Between turns.
static PAGE_CACHE: Mutex<Option<PageCache>> = Mutex::new(None);

pub struct Turn {
    ticket: u32,
    pub page_cache: PageCache,
}

fn bell(ticket: u32) -> &'static AtomicU32 {
    &BELLS[ticket as usize % BELLS.len()]
}

/// Does nothing if the ticket has been passed over.
fn pass_on(ticket: u32) {
    let next = ticket.wrapping_add(1);
    if SERVED.compare_exchange(ticket, next, SeqCst, SeqCst).is_ok()
        && NEXT_TICKET.load(SeqCst) != next
    {
        bell(next).fetch_add(1, SeqCst);
        linux::wake(bell(next));
    }
}

impl Turn {
    pub fn take() -> Self {
        let ticket = NEXT_TICKET.fetch_add(1, SeqCst);
        let (mut watched, mut naps) = (ticket, 0);
        loop {
            let (rung, served) = (bell(ticket).load(SeqCst), SERVED.load(SeqCst));
            if ticket.wrapping_sub(served).cast_signed() <= 0 {
                let page_cache = PAGE_CACHE.lock().take().unwrap_or_else(PageCache::new);
                return Self { ticket, page_cache };
            }
            naps = if core::mem::replace(&mut watched, served) == served { naps + 1 } else { 0 };
            if naps < MOST_NAPS {
                linux::sleep(bell(ticket), rung, NAP);
            } else {
                pass_on(served);
            }
        }
    }

    pub fn is_wanted(&self) -> bool {
        NEXT_TICKET.load(SeqCst) != self.ticket.wrapping_add(1)
    }

    pub fn give_up(self) {
        *PAGE_CACHE.lock() = Some(self.page_cache);
        pass_on(self.ticket);
    }
}

/// The thread that forked holds the turn, if threads take any, and those that waited are gone.
pub fn after_fork(held: Option<&Turn>) {
    recover_after_fork(&PAGE_CACHE);
    let served = held.map_or(0, |turn| turn.ticket);
    SERVED.store(served, SeqCst);
    NEXT_TICKET.store(served.wrapping_add(held.is_some().into()), SeqCst);
}
