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
mod launch;
mod operator;
pub mod plan;
mod registry;
mod revision;
mod rollout;
pub mod session;
mod simulator;
pub mod state;
pub mod trust;

use cfx_channel::keys::PrivateKey;

pub use self::error::Error;
use self::session::Session;
use self::state::{GuestRecord, State};
use self::trust::Expectation;

/// The operator's side: their records and their key.
pub struct Fleet {
    pub state: State,
    pub key: PrivateKey,
}

impl Fleet {
    pub fn of_user() -> Result<Self, Error> {
        Self::with(State::of_user()?)
    }

    /// Makes neither records nor a key for a name that is unknown.
    pub fn of_guest(name: &str) -> Result<Self, Error> {
        let state = State::of_user_or_empty()?;
        state.guest(name)?;
        Self::with(state)
    }

    pub fn with(state: State) -> Result<Self, Error> {
        Ok(Self { key: operator::key(&state)?, state })
    }

    /// What the guest's reports have to show.
    pub fn expectation(&self, guest: &GuestRecord) -> Result<Expectation, Error> {
        let root = guest.handle.simulated.then(|| simulator::Simulator::of(&self.state)?.root());
        Ok(Expectation {
            operator: self.key.public(),
            name: guest.name.clone(),
            measurement: guest.launch.measurement,
            demands: guest.launch.demands.clone(),
            development_root: root.transpose()?,
            history: Some(trust::History {
                pins: self.state.pin_file(&guest.workload, guest.handle.simulated),
                is_new: guest.revision.is_none(),
            }),
        })
    }

    /// Attests a guest that has booted.
    pub fn reach(&self, guest: &GuestRecord) -> Result<Session, Error> {
        Session::open(
            &guest.handle,
            &self.key,
            &self.expectation(guest)?,
            session::GREETING_PATIENCE,
        )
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
