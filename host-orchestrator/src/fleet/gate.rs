//! Waits for a release that has just been started to prove healthy.

use std::time::{Duration, Instant};

use cfx_formats::agent::Stream;
use cfx_formats::enrollment::Health;
use cfx_formats::production::Condition;
use cfx_formats::workload::Workload;

use super::Error;
use super::session::Session;
use crate::system::interrupt;
use crate::workload::readiness;

const INTERVAL: Duration = Duration::from_millis(300);

/// A server must become ready, and stay so for `hold`, without a restart. A job must succeed.
pub fn pass(
    session: &mut Session,
    workload: &Workload,
    hold: Duration,
) -> Result<Condition, Error> {
    let (limit, setting) = match workload.is_server() {
        true => (workload.timeouts.ready, "ready"),
        false => (workload.timeouts.exercise, "exercise"),
    };
    let (start, mut ready) = (Instant::now(), None);
    let problem = loop {
        let condition = session.condition()?;
        let detail =
            condition.last_failure.clone().or(condition.detail.clone()).unwrap_or_default();
        match condition.health {
            _ if condition.last_failure.is_some() => break detail,
            Health::Completed => return Ok(condition),
            Health::Healthy if ready.get_or_insert_with(Instant::now).elapsed() >= hold => {
                return Ok(condition);
            }
            Health::Starting if start.elapsed() >= limit.duration() => {
                break format!(
                    "it was not ready within {} s (timeouts.{setting}): {detail}",
                    limit.0
                );
            }
            Health::Healthy | Health::Starting => interrupt::sleep(INTERVAL)?,
            Health::Unhealthy | Health::Down => break detail,
        }
    };
    let [stderr, stdout] = [Stream::Stderr, Stream::Stdout]
        .map(|stream| session.output(stream, 0).map(|(bytes, _)| bytes).unwrap_or_default());
    Err(Error::Unhealthy(readiness::quoting(problem, &stderr, &stdout).to_string()))
}
