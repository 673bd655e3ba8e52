//! A guest that a pod has launched. All that we have of it is its agent's port, which the pod relays.

use std::net::{SocketAddrV4, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Error;
use super::guest::Instance;

const PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Relayed {
    pub address: SocketAddrV4,
    pub boot: u64,
}

/// Links only read, write and set timeouts, which are the same for every kind of stream socket.
pub fn as_stream(socket: TcpStream) -> UnixStream {
    OwnedFd::from(socket).into()
}

impl Instance for Relayed {
    /// The address of a pod that is gone leads nowhere, so silence counts as that.
    fn is_up(&self) -> Result<bool, Error> {
        Ok(self.connect().is_ok())
    }

    fn connect(&self) -> Result<UnixStream, Error> {
        let socket = TcpStream::connect_timeout(&self.address.into(), PATIENCE);
        socket.and_then(|it| it.set_nodelay(true).map(|()| as_stream(it))).map_err(Error::Connect)
    }

    fn console(&self) -> Result<Vec<u8>, Error> {
        Err(Error::Pod("`kubectl logs` shows the end of its console once it is down"))
    }

    fn destroy(&self) -> Result<(), Error> {
        Err(Error::Pod("scale or delete its Deployment or StatefulSet to end it"))
    }
}
