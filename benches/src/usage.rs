//! What a running process has used.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use anyhow::{Context, Result, ensure};
use cfxctl::local::running::keeper::descendants;
use rustix::process::Pid;

/// With that of its descendants, and of the children that it has reaped.
pub fn processor_time(process: Pid) -> Result<Duration> {
    let living = descendants(process).into_iter().filter_map(|it| own_time(it.pid).ok());
    Ok(own_time(process)? + living.sum() + reaped_time(process)?)
}

fn reaped_time(process: Pid) -> Result<Duration> {
    const TICK: Duration = Duration::from_millis(10);
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.as_raw_pid()))?;
    let after_name = stat.rsplit(')').next().unwrap_or_default().split_whitespace();
    // `cutime` and `cstime`.
    after_name.skip(13).take(2).map(|ticks| Ok(TICK * ticks.parse()?)).sum()
}

fn own_time(process: Pid) -> Result<Duration> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call writes only to the variable that it is given.
    let is_read = unsafe {
        libc::clock_getcpuclockid(process.as_raw_pid(), &mut clock) == 0
            && libc::clock_gettime(clock, &mut time) == 0
    };
    ensure!(is_read, "the process is gone: {}", io::Error::last_os_error());
    Ok(Duration::new(time.tv_sec.try_into()?, time.tv_nsec.try_into()?))
}

/// In KiB.
#[derive(Clone, Copy)]
pub struct Memory {
    /// The most that was resident, and the page tables.
    pub peak: f64,
    /// The resident part of the hardened files' executable mappings.
    pub translated_text: f64,
    /// What no file backs, and the page tables.
    anonymous: f64,
}

impl Memory {
    pub fn of(process: Pid, hardened_files: &Path) -> Result<Self> {
        let read = |file| fs::read_to_string(format!("/proc/{}/{file}", process.as_raw_pid()));
        let status = read("status")?;
        let sum = |names: &[&str]| {
            let field = |name: &&str| status.lines().find_map(|line| kibibytes(line, name));
            names.iter().map(field).sum::<Option<f64>>().context("the process is gone")
        };
        let folder = hardened_files.canonicalize()?.display().to_string();
        Ok(Self {
            peak: sum(&["VmHWM:", "VmPTE:"])?,
            translated_text: resident_code(&read("smaps")?, &folder),
            anonymous: sum(&["RssAnon:", "RssShmem:", "VmPTE:"])?,
        })
    }

    pub fn rows([original, hardened]: [Self; 2]) -> [Vec<String>; 3] {
        let row = |label: &str, figure: fn(Self) -> f64| {
            let (original, hardened) = (figure(original), figure(hardened));
            let [before, after] = [original, hardened].map(|it| format!("{:.1} MiB", it / 1024.0));
            vec![label.into(), before, after, format!("{:.2}", hardened / original)]
        };
        [
            row("Peak resident memory, with page tables", |it| it.peak),
            row("The same, less translated text", |it| it.peak - it.translated_text),
            row("Anonymous memory and page tables", |it| it.anonymous),
        ]
    }
}

fn kibibytes(line: &str, name: &str) -> Option<f64> {
    line.strip_prefix(name)?.split_whitespace().next()?.parse().ok()
}

fn resident_code(smaps: &str, folder: &str) -> f64 {
    let (mut is_ours, mut sum) = (false, 0.0);
    for line in smaps.lines() {
        let mut words = line.split_whitespace();
        if words.next().is_some_and(|first| !first.ends_with(':')) {
            is_ours = words.next().is_some_and(|it| it.contains('x')) && line.contains(folder);
        }
        sum += kibibytes(line, "Rss:").filter(|_| is_ours).unwrap_or(0.0);
    }
    sum
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_executable_mappings_of_hardened_files_are_translated_text() {
        let smaps = "1000-2000 r-xp 0 fe:00 7 /out/lib/a\nSize: 64 kB\nRss: 8 kB\nVmFlags: rd ex\n\
                     2000-3000 r--p 0 fe:00 7 /out/lib/a\nRss: 16 kB\n\
                     3000-4000 r-xp 0 fe:00 8 /usr/lib/b\nRss: 32 kB\n\
                     4000-5000 r-xp 0 fe:00 9 /out/lib/c\nRss: 4 kB\n";
        assert_eq!(super::resident_code(smaps, "/out"), 12.0);
    }
}
