//! Lets the threads of one process share a commit.
//!
//! A commit waits for the disk several times, and locks every reader out meanwhile. So the thread whose
//! turn it is commits what all the others have come with, and then wakes those that wait.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use rusqlite::params_from_iter;
use rusqlite::types::Value;

use super::State;
use crate::fleet::Error;

/// Another process's commit wakes nobody.
const LONGEST_NAP: Duration = Duration::from_millis(10);
/// About a minute. No transaction waits for a guest, so none is long.
const MOST_NAPS: i32 = 6000;

static COMMITTED: (Mutex<()>, Condvar) = (Mutex::new(()), Condvar::new());

/// For SQLite, when the database is locked. Returns whether to try again.
pub fn wait_for_commit(naps: i32) -> bool {
    drop(COMMITTED.0.lock().map(|lock| drop(COMMITTED.1.wait_timeout(lock, LONGEST_NAP))));
    naps < MOST_NAPS
}

/// Common to the connections to one database.
#[derive(Default)]
pub struct Batches {
    waiting: Mutex<Vec<Arc<Write>>>,
    turn: Mutex<()>,
}

struct Write {
    query: &'static str,
    values: Vec<Value>,
    is_done: AtomicBool,
}

impl State {
    /// Returns once the statement is committed, or is part of the caller's own transaction.
    pub(super) fn write(&self, query: &'static str, values: Vec<Value>) -> Result<(), Error> {
        let execute = |write: &Arc<Write>| {
            self.database.prepare_cached(write.query)?.execute(params_from_iter(&write.values))?;
            Ok(())
        };
        let own = Arc::new(Write { query, values, is_done: false.into() });
        if !self.database.is_autocommit() {
            return execute(&own);
        }
        let waiting = || self.batches.waiting.lock().unwrap_or_else(PoisonError::into_inner);
        waiting().push(Arc::clone(&own));
        let _turn = self.batches.turn.lock().unwrap_or_else(PoisonError::into_inner);
        if !own.is_done.load(Ordering::Relaxed) {
            let batch = mem::take(&mut *waiting());
            if batch.len() > 1 && self.atomically(|| batch.iter().try_for_each(execute)).is_ok() {
                batch.iter().for_each(|write| write.is_done.store(true, Ordering::Relaxed));
            }
        }
        // If a batch fails, each thread tries alone, and so gets an error of its own.
        let outcome = if own.is_done.load(Ordering::Relaxed) { Ok(()) } else { execute(&own) };
        COMMITTED.1.notify_all();
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn a_write_that_fails_takes_no_other_with_it() {
        let folder = tempfile::tempdir().unwrap();
        let state = State::open(folder.path()).unwrap();
        let turn = state.batches.turn.lock().unwrap();
        let writers = [Value::Integer(1), Value::Null, Value::Integer(3)].map(|at| {
            let (state, query) =
                (state.duplicate().unwrap(), "INSERT INTO history VALUES (NULL, ?, '', '')");
            thread::spawn(move || state.write(query, vec![at]).is_ok())
        });
        while state.batches.waiting.lock().unwrap().len() < writers.len() {
            thread::sleep(LONGEST_NAP);
        }
        drop(turn);
        assert_eq!(writers.map(|it| it.join().unwrap()), [true, false, true]);
        assert_eq!(state.history(9).unwrap().iter().map(|it| it.at).sum::<u64>(), 4);
    }
}
