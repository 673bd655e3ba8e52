//! Limits how long a test may keep its folder, whatever it waits for.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

const LIMIT: Duration = Duration::from_secs(10 * 60);
const SOAK_LIMIT: Duration = Duration::from_secs(4 * 3600);
/// For a test to fail by itself once its processes are gone.
const GRACE: Duration = Duration::from_secs(180);

/// At the limit, kills what runs in the test's folder and fails the test. If that does not end the test,
/// it ends the suite.
pub struct Deadline(Option<(Sender<()>, JoinHandle<bool>)>);

impl Deadline {
    pub fn over(folder: &Path) -> Self {
        let is_soak = std::env::args().any(|it| it == "--ignored" || it == "--include-ignored");
        Self::within(if is_soak { SOAK_LIMIT } else { LIMIT }, folder)
    }

    pub fn within(limit: Duration, folder: &Path) -> Self {
        let test = thread::current().name().unwrap_or("a test").to_owned();
        let (folder, (ending, ended)) = (folder.to_owned(), mpsc::channel());
        let watch = move || {
            let outlasts = |time| ended.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            if !outlasts(limit) {
                return false;
            }
            for process in processes_in(&folder) {
                let number = process.file_name().and_then(|it| it.to_str()?.parse().ok());
                let _ = number.and_then(Pid::from_raw).map(|it| kill_process(it, Signal::KILL));
            }
            if outlasts(GRACE) {
                // `eprintln!` is captured, and would be lost.
                let _ = writeln!(io::stderr(), "{test} does not end");
                std::process::exit(101);
            }
            true
        };
        Self(Some((ending, thread::spawn(watch))))
    }
}

impl Drop for Deadline {
    fn drop(&mut self) {
        let (ending, watcher) = self.0.take().unwrap();
        drop(ending);
        if watcher.join().unwrap() {
            eprintln!("the test has outlasted its limit, and its processes were killed");
            assert!(thread::panicking());
        }
    }
}

/// The folders in /proc of what runs in `folder`.
pub fn processes_in(folder: &Path) -> Vec<PathBuf> {
    let is_there = |process: &PathBuf| {
        fs::read_link(process.join("cwd")).is_ok_and(|it| it.starts_with(folder))
    };
    fs::read_dir("/proc").unwrap().flatten().map(|it| it.path()).filter(is_there).collect()
}
