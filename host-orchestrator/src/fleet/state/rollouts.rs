//! How far each rollout has come.

use std::path::{Path, PathBuf};

use cfx_formats::rollout::Plan;
use rusqlite::params;
use serde::{Deserialize, Serialize};

use super::{State, json, json_in, key};
use crate::fleet::Error;
use crate::fleet::revision::short;
use crate::terminal::counted;

pub struct Rollout {
    number: i64,
    pub workload: PathBuf,
    pub target: i64,
    /// The revision that most of its guests ran before.
    pub replaced: Option<i64>,
    pub is_rollback: bool,
    pub phase: Phase,
    pub failure: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Advancing,
    Reverting,
    Done,
    Reverted,
}

pub struct Step {
    pub guest: String,
    /// The revision to go back to.
    pub earlier: Option<i64>,
    pub earlier_values: Option<String>,
    pub canary: bool,
    pub state: StepState,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum StepState {
    /// Not begun, or undone.
    Pending,
    Started,
    Done,
    Reverting,
}

impl State {
    /// It takes the place of any rollout that is unfinished. If that one has failed, the guests that it
    /// has left changed keep their way back.
    pub fn begin_rollout(
        &self,
        workload: &Path,
        target: i64,
        plan: &Plan,
        is_rollback: bool,
    ) -> Result<Rollout, Error> {
        self.atomically(|| {
            let unfinished = self.unfinished_rollout(workload)?;
            unfinished.iter().try_for_each(|it| self.set_phase(it, Phase::Reverted))?;
            let query = "INSERT INTO rollouts (workload, target, is_rollback, phase) VALUES (?, ?, ?, ?)";
            self.database.execute(query, params![key(workload), target, is_rollback, json(&Phase::Advancing)?])?;
            let number = self.database.last_insert_rowid();
            let query = "INSERT INTO steps SELECT ?, name, revision, ?, ?, values_hash FROM guests WHERE name = ?";
            let mut add = self.database.prepare(query)?;
            for step in &plan.steps {
                add.execute(params![number, step.canary, json(&StepState::Pending)?, step.guest])?;
            }
            if let Some(failed) = unfinished.filter(|it| it.failure.is_some()) {
                self.inherit_steps(number, &failed)?;
            }
            let query = "UPDATE rollouts SET replaced = (SELECT earlier FROM steps WHERE rollout = ?1 \
                         AND earlier != ?2 GROUP BY earlier ORDER BY count(*) DESC) WHERE number = ?1";
            self.database.execute(query, [number, target])?;
            let (verb, release) = (if is_rollback { "back" } else { "out" }, short(&plan.release));
            let guests = counted(plan.steps.len() as u64, "guest");
            self.note(format_args!("began to roll {verb} {} to release {release} on {guests}", workload.display()))?;
            self.unfinished_rollout(workload)?.ok_or_else(|| Error::NothingToResume(workload.into()))
        })
    }

    /// A guest that is not in the new plan has the target already. One that is counts as touched.
    fn inherit_steps(&self, heir: i64, failed: &Rollout) -> Result<(), Error> {
        let query = "INSERT INTO steps SELECT ?1, guest, earlier, 0, ?3, earlier_values_hash FROM steps \
                     WHERE rollout = ?2 AND state != ?4 ON CONFLICT (rollout, guest) \
                     DO UPDATE SET earlier = coalesce(excluded.earlier, earlier), state = ?5, \
                     earlier_values_hash = coalesce(excluded.earlier_values_hash, earlier_values_hash)";
        let [done, pending, reverting] =
            [StepState::Done, StepState::Pending, StepState::Reverting].map(|it| json(&it));
        self.database.execute(query, params![heir, failed.number, done?, pending?, reverting?])?;
        Ok(())
    }

    /// The newest first.
    pub fn rollouts(&self, workload: &Path) -> Result<Vec<Rollout>, Error> {
        let query = "SELECT number, target, replaced, is_rollback, phase, failure FROM rollouts \
                     WHERE workload = ? ORDER BY 1 DESC";
        self.rows(query, [key(workload)], |row| {
            Ok(Rollout {
                number: row.get(0)?,
                workload: workload.into(),
                target: row.get(1)?,
                replaced: row.get(2)?,
                is_rollback: row.get(3)?,
                phase: json_in(row, 4)?,
                failure: row.get(5)?,
            })
        })
    }

    pub fn unfinished_rollout(&self, workload: &Path) -> Result<Option<Rollout>, Error> {
        let is_unfinished = |it: &Rollout| matches!(it.phase, Phase::Advancing | Phase::Reverting);
        Ok(self.rollouts(workload)?.into_iter().find(is_unfinished))
    }

    /// In the order of the plan.
    pub fn steps(&self, rollout: &Rollout) -> Result<Vec<Step>, Error> {
        let query = "SELECT guest, earlier, canary, state, earlier_values_hash FROM steps WHERE rollout = ? ORDER BY guest";
        self.rows(query, [rollout.number], |row| {
            Ok(Step {
                guest: row.get(0)?,
                earlier: row.get(1)?,
                earlier_values: row.get(4)?,
                canary: row.get(2)?,
                state: json_in(row, 3)?,
            })
        })
    }

    pub fn set_step(&self, rollout: &Rollout, guest: &str, state: StepState) -> Result<(), Error> {
        let query = "UPDATE steps SET state = ? WHERE rollout = ? AND guest = ?";
        self.database.execute(query, params![json(&state)?, rollout.number, guest])?;
        Ok(())
    }

    pub fn fail_rollout(&self, rollout: &Rollout, reason: &str) -> Result<(), Error> {
        let query = "UPDATE rollouts SET phase = ?, failure = ? WHERE number = ?";
        self.database.execute(query, params![json(&Phase::Reverting)?, reason, rollout.number])?;
        self.note(format_args!(
            "began to undo the rollout of {}: {reason}",
            rollout.workload.display()
        ))
    }

    pub fn end_rollout(&self, rollout: &Rollout, phase: Phase) -> Result<(), Error> {
        self.set_phase(rollout, phase)?;
        let verb = if phase == Phase::Done { "finished" } else { "undid" };
        self.note(format_args!("{verb} the rollout of {}", rollout.workload.display()))?;
        self.prune(&rollout.workload)
    }

    fn set_phase(&self, rollout: &Rollout, phase: Phase) -> Result<(), Error> {
        let query = "UPDATE rollouts SET phase = ? WHERE number = ?";
        self.database.execute(query, params![json(&phase)?, rollout.number])?;
        Ok(())
    }
}
