//! What `serve` looks at next. No subject is ever with two workers.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use super::lock;
use super::pods::Pod;
use crate::system::interrupt::{self, POLL_INTERVAL};

/// Anyone who reaches the port can announce pods.
const MOST_PODS: usize = 8192;
const LONGEST_PAUSE: Duration = Duration::from_secs(300);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Guest(String),
    Workload(PathBuf),
    /// One that waits to be admitted, or to leave.
    Pod(Pod),
}

impl fmt::Display for Subject {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Guest(name) => name.fmt(formatter),
            Self::Workload(path) => path.display().fmt(formatter),
            Self::Pod(pod) => write!(formatter, "the pod {} at {}", pod.name, pod.agent.address),
        }
    }
}

/// What is remembered of a subject between two looks.
pub struct Care {
    pub due: Instant,
    /// Looks in a row that found the guest silent, or the rollout abandoned.
    pub strikes: u32,
    /// Remedies since it was last well.
    pub attempts: u32,
    pause_ends: Instant,
    /// When the workload's values were last read.
    pub refreshed: Instant,
    /// The hash of values that a rollout has failed with.
    pub rejected: Option<String>,
}

impl Care {
    fn new() -> Self {
        let now = Instant::now();
        Self { due: now, strikes: 0, attempts: 0, pause_ends: now, refreshed: now, rejected: None }
    }

    /// Whether a remedy may be tried now. The pause after each is twice that after the last.
    pub fn attempt(&mut self) -> bool {
        let is_time = Instant::now() >= self.pause_ends;
        if is_time {
            self.attempts += 1;
            self.pause_ends =
                Instant::now() + LONGEST_PAUSE.min(Duration::from_secs(1 << self.attempts.min(16)));
        }
        self.due = self.due.min(self.pause_ends);
        is_time
    }
}

#[derive(Default)]
pub struct Agenda {
    lists: Mutex<Lists>,
    has_work: Condvar,
}

#[derive(Default)]
struct Lists {
    /// Without a value while it is queued or with a worker.
    known: BTreeMap<Subject, Option<Care>>,
    queue: VecDeque<(Subject, Care)>,
    /// Apart, so that neither a large fleet nor a flood of announcements holds the other up.
    announced: VecDeque<(Subject, Care)>,
    pods: usize,
}

impl Agenda {
    /// Queues those of `recorded` that are due, or urgent by their value, and drops the unrecorded.
    pub fn review(&self, recorded: BTreeMap<Subject, bool>) {
        let (Lists { known, queue, pods, .. }, now) = (&mut *lock(&self.lists), Instant::now());
        known.retain(|subject, care| match (subject, care) {
            (_, None) => true,
            (Subject::Pod(_), Some(care)) => now < care.due + LONGEST_PAUSE / 10,
            _ => recorded.contains_key(subject),
        });
        *pods = known.keys().filter(|subject| matches!(subject, Subject::Pod(_))).count();
        for (subject, is_urgent) in recorded {
            let slot = known.entry(subject.clone()).or_insert_with(|| Some(Care::new()));
            match slot.take_if(|care| is_urgent || care.due <= Instant::now()) {
                Some(care) if is_urgent => queue.push_front((subject, care)),
                Some(care) => queue.push_back((subject, care)),
                None => {}
            }
        }
        self.has_work.notify_all();
    }

    pub fn announce(&self, pod: Pod) {
        let (Lists { known, announced, pods, .. }, subject) =
            (&mut *lock(&self.lists), Subject::Pod(pod));
        if !known.contains_key(&subject) && *pods < MOST_PODS {
            *pods += 1;
            known.insert(subject.clone(), Some(Care::new()));
        }
        if let Some(care) =
            known.get_mut(&subject).and_then(|it| it.take_if(|care| care.due <= Instant::now()))
        {
            announced.push_back((subject, care));
            self.has_work.notify_one();
        }
    }

    /// Nothing once a signal has come.
    pub fn take(&self, pods_first: bool) -> Option<(Subject, Care)> {
        let mut lists = lock(&self.lists);
        while interrupt::check().is_ok() {
            let Lists { queue, announced, .. } = &mut *lists;
            let [first, second] = if pods_first { [announced, queue] } else { [queue, announced] };
            if let Some(next) = first.pop_front().or_else(|| second.pop_front()) {
                return Some(next);
            }
            (lists, _) = self
                .has_work
                .wait_timeout(lists, 10 * POLL_INTERVAL)
                .unwrap_or_else(PoisonError::into_inner);
        }
        None
    }

    pub fn give_back(&self, subject: Subject, care: Care) {
        lock(&self.lists).known.insert(subject, Some(care));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_subject_is_with_one_worker_at_a_time_and_a_remedy_waits_for_its_pause() {
        let agenda = Agenda::default();
        let review = |is_urgent| agenda.review([(Subject::Guest("a".into()), is_urgent)].into());
        let queued = || lock(&agenda.lists).queue.len();
        review(false);
        let (subject, mut care) = agenda.take(true).unwrap();
        review(true);
        assert_eq!(queued(), 0);

        care.attempts = 20;
        assert!(care.attempt() && !care.attempt());
        care.due = Instant::now() + LONGEST_PAUSE;
        agenda.give_back(subject, care);
        review(false);
        assert_eq!(queued(), 0);
        review(true);
        assert_eq!(agenda.take(false).unwrap().1.attempts, 21);
    }
}
