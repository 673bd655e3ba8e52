//! Production guests, and the releases that they run.
//!
//! ```text
//! release folder ──▶ revision ──▶ deploy: launch ──▶ session: attest, push ──▶ gate
//!                       │                                   │
//!                       └─────────────▶ state ◀─────────────┘
//! ```

mod changes;
pub mod commands;
mod deploy;
pub mod disk;
mod error;
mod gate;
mod health;
mod launch;
mod operator;
pub mod plan;
mod pod;
pub mod probe;
mod registry;
mod revision;
mod rollout;
mod serve;
pub mod session;
mod simulator;
pub mod state;
pub mod trust;
mod volumes;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use cfx_channel::keys::PrivateKey;

pub use self::error::Error;
use self::operator::Keyring;
use self::revision::Revision;
use self::session::Session;
use self::state::{GuestRecord, State};
use self::trust::Expectation;

/// The operator's side: their records and their keys.
pub struct Fleet {
    pub state: State,
    pub keys: Arc<Keyring>,
}

impl Fleet {
    pub fn of_user() -> Result<Self, Error> {
        Self::with(State::of_user()?)
    }

    /// With the records of the workload at `path`, wherever it was before.
    pub fn of_workload(path: &Path) -> Result<Self, Error> {
        let fleet = Self::of_user()?;
        fleet.state.follow(path).map(|()| fleet)
    }

    /// Makes neither records nor a key for a name that is unknown.
    pub fn of_guest(name: &str) -> Result<Self, Error> {
        let state = State::of_user_or_empty()?;
        state.guest(name)?;
        Self::with(state)
    }

    pub fn with(state: State) -> Result<Self, Error> {
        Ok(Self { keys: Keyring::of(&state)?.into(), state })
    }

    /// The one for all that is new.
    pub fn key(&self) -> &PrivateKey {
        &self.keys.current
    }

    /// The one that the guest obeys.
    pub fn key_of(&self, guest: &GuestRecord) -> Result<&PrivateKey, Error> {
        self.keys.find(guest.launch.operator.map(|key| key.0))
    }

    /// What the guest's reports have to show.
    pub fn expectation(&self, guest: &GuestRecord) -> Result<Expectation, Error> {
        let root = guest.handle.simulated.then(|| simulator::Simulator::of(&self.state)?.root());
        Ok(Expectation {
            operator: self.key_of(guest)?.public(),
            name: guest.name.clone(),
            measurement: guest.launch.measurement,
            demands: guest.launch.demands.clone(),
            development_root: root.transpose()?,
            history: Some(trust::History {
                pins: self.state.pin_file(&guest.workload, guest.handle.simulated)?,
                is_new: guest.revision.is_none(),
            }),
        })
    }

    /// Attests a guest that has booted.
    pub fn reach(&self, guest: &GuestRecord) -> Result<Session, Error> {
        self.reach_within(guest, session::GREETING_PATIENCE)
    }

    fn reach_within(&self, guest: &GuestRecord, patience: Duration) -> Result<Session, Error> {
        Session::open(&guest.handle, self.key_of(guest)?, &self.expectation(guest)?, patience)
    }

    /// Does `work` for each item in order, on up to `limit` threads, each with its own connection to the
    /// database. After the first error nothing more is begun.
    fn in_parallel<T: Send, E: From<Error> + Send>(
        &self,
        items: Vec<T>,
        limit: usize,
        work: impl Fn(&Self, T) -> Result<(), E> + Sync,
    ) -> Result<(), E> {
        let fleets = (0..limit.min(items.len())).map(|_| self.duplicate());
        let fleets = fleets.collect::<Result<Vec<_>, _>>()?;
        let shared = Mutex::new((items.into_iter(), Ok(())));
        let lock = || shared.lock().unwrap_or_else(PoisonError::into_inner);
        let next = || {
            let (items, outcome) = &mut *lock();
            outcome.as_ref().ok().and_then(|()| items.next())
        };
        thread::scope(|scope| {
            for fleet in fleets {
                let (next, lock, work) = (&next, &lock, &work);
                scope.spawn(move || {
                    while let Some(item) = next() {
                        let (failed, outcome) = (work(&fleet, item), &mut lock().1);
                        if outcome.is_ok() {
                            *outcome = failed;
                        }
                    }
                });
            }
        });
        shared.into_inner().unwrap_or_else(PoisonError::into_inner).1
    }

    /// For another thread.
    fn duplicate(&self) -> Result<Self, Error> {
        Ok(Self { state: self.state.duplicate()?, keys: Arc::clone(&self.keys) })
    }

    /// Sends the image's stop signal. Returns the names of the processes that had to be killed.
    fn stop_workload(&self, guest: &GuestRecord) -> Result<Vec<String>, Error> {
        let Some(number) = guest.revision else { return Ok(Vec::new()) };
        let patience = Revision::load(self, number)?.time_to_stop();
        let mut session = self.reach(guest)?;
        self.save_drift(guest, &mut session)?;
        session.allow_more_time(patience);
        session.stop()
    }

    /// The log ends with the container. One that the workload has damaged holds nothing up.
    fn save_drift(&self, guest: &GuestRecord, session: &mut Session) -> Result<(), Error> {
        match session.drift() {
            Ok(Some(drift)) => self.state.add_drift(&guest.workload, &drift),
            Ok(None) | Err(Error::Refused(_)) => Ok(()),
            Err(error) => Err(error),
        }
    }
}
