//! A staging guest: it holds only throwaway secrets, and answers the host's requests in the clear.

use std::convert::Infallible;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::path::Path;
use std::thread;
use std::time::Duration;

use cfx_formats::agent::{Reply, Request};
use cfx_formats::frames::{self, FrameError};
use cfx_formats::listeners::Listeners;
use rustix::process::Signal;

use crate::container::Container;
use crate::context::Context;
use crate::files::{self, IMAGE, Loaded};
use crate::network::Network;
use crate::port::RECONNECT_INTERVAL;
use crate::reports;

pub fn serve(mut port: &File) -> io::Result<Infallible> {
    let mut requests = BufReader::with_capacity(frames::MAX_PAYLOAD, port);
    let mut agent = Agent { loaded: Vec::new(), container: None, network: Network::closed()? };
    reports::offer(|_| Err(io::Error::other("a staging guest is not attested")))?;
    loop {
        match agent.answer_next(&mut requests, port) {
            Ok(()) => {}
            Err(FrameError::Io(_)) => thread::sleep(RECONNECT_INTERVAL),
            Err(error) => {
                // The header of this reply tells a client of another version which one is spoken here.
                let _ = frames::send(&mut port, 0, &Reply::Failed(error.to_string()), |_| Ok(()));
            }
        }
    }
}

struct Agent {
    loaded: Vec<Loaded>,
    container: Option<Container>,
    network: Network,
}

impl Agent {
    fn answer_next(
        &mut self,
        requests: &mut BufReader<&File>,
        mut port: &File,
    ) -> Result<(), FrameError> {
        let mut received = frames::receive(requests)?;
        let mut output = Vec::new();
        let reply = received
            .message()
            .map_err(io::Error::other)
            .and_then(|request| self.answer(request, &mut received.attachment, &mut output))
            .unwrap_or_else(|error| Reply::Failed(error.to_string()));
        io::copy(&mut received.attachment, &mut io::sink())?;
        frames::send(&mut port, received.exchange, &reply, |out| out.write_all(&output))
    }

    fn answer(
        &mut self,
        request: Request,
        attachment: &mut impl Read,
        output: &mut Vec<u8>,
    ) -> io::Result<Reply> {
        match request {
            Request::Hello => {}
            Request::LoadRoot => files::load_root(attachment)?,
            Request::LoadFile(file) => self.loaded.push(files::load_file(&file, attachment)?),
            Request::AddVolume { path, owner } => {
                self.loaded.push(files::load_volume(&path, &owner)?)
            }
            Request::OpenNetwork(firewall) => self.network.open(&firewall)?,
            Request::LoadAnalysis => self.loaded.push(files::load_analysis(attachment)?),
            Request::FetchAnalysis => files::pack_analysis(output).cannot("pack the analysis")?,
            Request::CreateContainer => {
                let binds = self.loaded.iter().map(|it| it.0.clone()).collect();
                self.container = Some(Container::create(Path::new(IMAGE), binds)?);
            }
            Request::Spawn { slot, process } => {
                let mut input = Vec::new();
                attachment.read_to_end(&mut input)?;
                self.container()?.spawn(slot, &process, input)?;
            }
            Request::Wait { slot, milliseconds } => {
                let patience = Duration::from_millis(milliseconds.into());
                let outcome = self.container()?.process(slot)?.wait(patience)?;
                return Ok(outcome.map_or(Reply::Running, Reply::Ended));
            }
            Request::ReadOutput { slot, stream, from } => {
                let (bytes, end) = self.container()?.process(slot)?.output(stream).since(from)?;
                *output = bytes;
                return Ok(Reply::Output { end });
            }
            Request::ListListeners => return Listeners::now().map(Reply::Listeners),
            Request::StopContainer { signal, grace_seconds } => {
                let signal = Signal::from_named_raw(signal).unwrap_or(Signal::TERM);
                let grace = Duration::from_secs(grace_seconds.into());
                return Ok(Reply::Stopped { killed: self.container()?.stop(signal, grace)? });
            }
        }
        Ok(Reply::Done)
    }

    fn container(&mut self) -> io::Result<&mut Container> {
        self.container.as_mut().ok_or_else(|| io::Error::other("no container was created"))
    }
}
