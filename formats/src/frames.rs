//! The framing of the agent protocol.
//!
//! A message is one frame of JSON, then its attachment in any number of frames, then an empty frame.
//! A frame is the magic, three little-endian 32-bit words (version, exchange, length) and the payload.
//!
//! A serial port has no connections: what one client left half sent or unread reaches the next. So a
//! reader skips to the next magic, and a reply repeats the exchange number of its request.

use std::io::{self, BufRead, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

pub const VERSION: u32 = 1;
pub const MAX_PAYLOAD: usize = 1 << 20;

const MESSAGE_MAGIC: [u8; 4] = *b"\xf5cfM";
const ATTACHMENT_MAGIC: [u8; 4] = *b"\xf5cfA";

#[derive(Debug, thiserror::Error)]
pub enum FrameError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the peer speaks version {0} of the agent protocol, and this cfx speaks {VERSION}")]
    Version(u32),
    #[error("a frame of {0} bytes exceeds the agent protocol's limit of {MAX_PAYLOAD}")]
    TooLarge(usize),
    #[error("an attachment was cut short")]
    CutShort,
    #[error("malformed agent message: {0}")]
    Malformed(#[from] serde_json::Error),
}

/// Sends `message`, with whatever `attach` writes as its attachment.
pub fn send<W: Write>(
    port: &mut W,
    exchange: u32,
    message: &impl Serialize,
    attach: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> Result<(), FrameError> {
    write_frame(port, MESSAGE_MAGIC, exchange, &serde_json::to_vec(message)?)?;
    let mut chunks = io::BufWriter::with_capacity(MAX_PAYLOAD, Chunks { port, exchange });
    attach(&mut chunks)?;
    chunks.flush()?;
    drop(chunks);
    write_frame(port, ATTACHMENT_MAGIC, exchange, &[])
}

pub struct Received<'a, R> {
    pub exchange: u32,
    json: Vec<u8>,
    pub attachment: Attachment<'a, R>,
}

impl<R> Received<'_, R> {
    pub fn message<M: DeserializeOwned>(&self) -> Result<M, FrameError> {
        Ok(serde_json::from_slice(&self.json)?)
    }
}

/// Reads the next message, skipping whatever precedes it.
pub fn receive<R: BufRead>(port: &mut R) -> Result<Received<'_, R>, FrameError> {
    let mut window = [0; 4];
    while window != MESSAGE_MAGIC {
        window.rotate_left(1);
        port.read_exact(&mut window[3..])?;
    }
    let (exchange, length) = read_header(port)?;
    let mut json = vec![0; length];
    port.read_exact(&mut json)?;
    Ok(Received { exchange, json, attachment: Attachment { port, left: 0, ended: false } })
}

pub struct Attachment<'a, R> {
    port: &'a mut R,
    /// The unread bytes of the current frame.
    left: usize,
    ended: bool,
}

impl<R: Read> Read for Attachment<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.left == 0 && !self.ended {
            let mut magic = [0; 4];
            self.port.read_exact(&mut magic)?;
            if magic != ATTACHMENT_MAGIC {
                return Err(io::Error::other(FrameError::CutShort));
            }
            (_, self.left) = read_header(self.port).map_err(io::Error::other)?;
            self.ended = self.left == 0;
        }
        let wanted = buffer.len().min(self.left);
        if wanted == 0 {
            return Ok(0);
        }
        match self.port.read(&mut buffer[..wanted])? {
            0 => Err(io::Error::other(FrameError::CutShort)),
            count => {
                self.left -= count;
                Ok(count)
            }
        }
    }
}

struct Chunks<'a, W> {
    port: &'a mut W,
    exchange: u32,
}

impl<W: Write> Write for Chunks<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let chunk = &bytes[..bytes.len().min(MAX_PAYLOAD)];
        if !chunk.is_empty() {
            write_frame(self.port, ATTACHMENT_MAGIC, self.exchange, chunk)
                .map_err(io::Error::other)?;
        }
        Ok(chunk.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.port.flush()
    }
}

fn write_frame(
    port: &mut impl Write,
    magic: [u8; 4],
    exchange: u32,
    payload: &[u8],
) -> Result<(), FrameError> {
    if payload.len() > MAX_PAYLOAD {
        return Err(FrameError::TooLarge(payload.len()));
    }
    let [version, exchange, length] =
        [VERSION, exchange, payload.len() as u32].map(u32::to_le_bytes);
    Ok(port.write_all(&[&magic, &version, &exchange, &length, payload].concat())?)
}

/// Reads what follows the magic, and returns the exchange number and the payload's length.
fn read_header(port: &mut impl Read) -> Result<(u32, usize), FrameError> {
    let mut words = [[0; 4]; 3];
    port.read_exact(words.as_flattened_mut())?;
    match words.map(u32::from_le_bytes) {
        [VERSION, exchange, length] if length as usize <= MAX_PAYLOAD => {
            Ok((exchange, length as usize))
        }
        [VERSION, _, length] => Err(FrameError::TooLarge(length as usize)),
        [version, ..] => Err(FrameError::Version(version)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sent(exchange: u32, attachment: &[u8]) -> Vec<u8> {
        let mut wire = Vec::new();
        send(&mut wire, exchange, &"text", |out| out.write_all(attachment)).unwrap();
        wire
    }

    fn received(mut wire: &[u8]) -> Result<(u32, String, Vec<u8>), FrameError> {
        let mut received = receive(&mut wire)?;
        let mut attachment = Vec::new();
        received.attachment.read_to_end(&mut attachment)?;
        Ok((received.exchange, received.message()?, attachment))
    }

    #[test]
    fn an_attachment_may_span_frames() {
        let attachment: Vec<u8> = (0..2 * MAX_PAYLOAD + 5).map(|index| index as u8).collect();
        assert_eq!(received(&sent(7, &attachment)).unwrap(), (7, "text".into(), attachment));
    }

    #[test]
    fn the_remains_of_an_earlier_message_are_skipped() {
        let earlier = sent(1, b"unread");
        for start in 1..earlier.len() {
            let wire = [&earlier[start..], &sent(2, b"new")].concat();
            assert_eq!(received(&wire).unwrap(), (2, "text".into(), b"new".into()));
        }
    }

    #[test]
    fn a_truncated_message_is_never_taken_for_a_whole_one() {
        let wire = sent(1, b"attachment");
        assert!((0..wire.len()).all(|length| received(&wire[..length]).is_err()));
    }

    #[test]
    fn other_versions_and_oversized_frames_are_refused() {
        let mut wire = sent(1, b"");
        wire[12..16].copy_from_slice(&u32::MAX.to_le_bytes());
        assert!(matches!(received(&wire), Err(FrameError::TooLarge(_))));
        wire[4] = 2;
        assert!(matches!(received(&wire), Err(FrameError::Version(2))));
        let long = "x".repeat(MAX_PAYLOAD);
        assert!(matches!(send(&mut wire, 1, &long, |_| Ok(())), Err(FrameError::TooLarge(_))));
    }
}
