//! Gives every run of a command the same bytes on a descriptor that cfxctl inherited.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Seek, SeekFrom, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};
use rustix::io::{FdFlags, fcntl_getfd, ioctl_fionread};

use super::capture::wait_for;

pub const CHUNK: usize = 1 << 16;

pub struct Input {
    pub number: RawFd,
    source: Source,
    /// The most that one run has read.
    consumed: u64,
}

enum Source {
    /// Rewound for each run.
    File { file: File, start: u64 },
    /// Recorded only as fast as runs take it, so that an idle or endless pipe holds up nothing.
    Stream(Stream),
    /// Passed on as it is.
    Device(File),
}

struct Stream {
    /// `None` after the end of the input.
    upstream: Option<File>,
    recorded: Vec<u8>,
    /// The current run's pipe. The reader stays open to tell how much the run left unread.
    reader: Option<PipeReader>,
    writer: Option<PipeWriter>,
    sent: usize,
}

impl Input {
    /// `None` if cfxctl did not inherit `number` open for reading. A terminal counts as empty.
    pub fn inherited(number: RawFd) -> io::Result<Option<Self>> {
        if !Path::new(&format!("/proc/self/fd/{number}")).is_symlink() {
            return Ok(None);
        }
        // SAFETY: the descriptor is open, and no other thread runs that could close it.
        let descriptor = unsafe { BorrowedFd::borrow_raw(number) };
        let is_ours = fcntl_getfd(descriptor)?.contains(FdFlags::CLOEXEC);
        if is_ours || fcntl_getfl(descriptor)? & OFlags::ACCMODE == OFlags::WRONLY {
            return Ok(None);
        }
        let file = match io::IsTerminal::is_terminal(&descriptor) {
            true => File::open("/dev/null")?,
            false => descriptor.try_clone_to_owned()?.into(),
        };
        Self::new(number, file).map(Some)
    }

    pub fn new(number: RawFd, mut file: File) -> io::Result<Self> {
        let kind = file.metadata()?.file_type();
        let source = if kind.is_file() {
            Source::File { start: file.stream_position()?, file }
        } else if kind.is_fifo() || kind.is_socket() {
            let (upstream, recorded) = (Some(file), Vec::new());
            Source::Stream(Stream { upstream, recorded, reader: None, writer: None, sent: 0 })
        } else {
            Source::Device(file)
        };
        Ok(Self { number, source, consumed: 0 })
    }

    /// Whether there is a byte to read, or one arrives within `patience`.
    pub fn offers_data(&mut self, patience: Duration) -> io::Result<bool> {
        match &mut self.source {
            Source::File { file, start } => Ok(file.metadata()?.len() > *start),
            Source::Stream(stream) => stream.record(patience).map(|()| !stream.recorded.is_empty()),
            Source::Device(_) => Ok(false),
        }
    }

    /// The descriptor to hand to a new run.
    pub fn begin_run(&mut self) -> io::Result<OwnedFd> {
        match &mut self.source {
            Source::File { file, start } => {
                file.seek(SeekFrom::Start(*start))?;
                Ok(file.try_clone()?.into())
            }
            Source::Stream(stream) => {
                let (reader, writer) = io::pipe()?;
                fcntl_setfl(&writer, OFlags::NONBLOCK)?;
                (stream.reader, stream.writer) = (Some(reader.try_clone()?), Some(writer));
                stream.sent = 0;
                stream.pump()?;
                Ok(reader.into())
            }
            Source::Device(file) => Ok(file.try_clone()?.into()),
        }
    }

    /// What has to happen before [`Input::pump`] can do more.
    pub fn awaited(&self) -> Option<PollFd<'_>> {
        let Source::Stream(stream) = &self.source else { return None };
        let writer = stream.writer.as_ref()?;
        match stream.sent < stream.recorded.len() {
            true => Some(PollFd::new(writer, PollFlags::OUT)),
            false => Some(PollFd::new(stream.upstream.as_ref()?, PollFlags::IN)),
        }
    }

    /// Feeds the run what can be fed without blocking.
    pub fn pump(&mut self) -> io::Result<()> {
        match &mut self.source {
            Source::Stream(stream) => stream.pump(),
            _ => Ok(()),
        }
    }

    pub fn end_run(&mut self) -> io::Result<()> {
        let consumed = match &mut self.source {
            Source::File { file, start } => file.stream_position()?.saturating_sub(*start),
            Source::Stream(stream) => {
                stream.writer = None;
                let unread = stream.reader.take().map_or(Ok(0), ioctl_fionread)?;
                (stream.sent as u64).saturating_sub(unread)
            }
            Source::Device(_) => 0,
        };
        self.consumed = self.consumed.max(consumed);
        Ok(())
    }

    /// The bytes that the runs have read.
    pub fn consumed(&self) -> io::Result<Vec<u8>> {
        let length = usize::try_from(self.consumed).map_err(io::Error::other)?;
        match &self.source {
            Source::File { file, start } => {
                let available = file.metadata()?.len().saturating_sub(*start);
                let mut bytes = vec![0; length.min(available.try_into().unwrap_or(length))];
                file.read_exact_at(&mut bytes, *start).map(|()| bytes)
            }
            Source::Stream(stream) => Ok(stream.recorded[..length].to_vec()),
            Source::Device(_) => Ok(Vec::new()),
        }
    }
}

impl Stream {
    fn record(&mut self, patience: Duration) -> io::Result<()> {
        let Some(upstream) = &mut self.upstream else { return Ok(()) };
        if wait_for(&mut [PollFd::new(&upstream.as_fd(), PollFlags::IN)], patience)? {
            let mut chunk = vec![0; CHUNK];
            match upstream.read(&mut chunk)? {
                0 => self.upstream = None,
                length => self.recorded.extend_from_slice(&chunk[..length]),
            }
        }
        Ok(())
    }

    fn pump(&mut self) -> io::Result<()> {
        if self.sent == self.recorded.len() {
            self.record(Duration::ZERO)?;
        }
        let Some(writer) = &mut self.writer else { return Ok(()) };
        match writer.write(&self.recorded[self.sent..]) {
            Ok(length) => self.sent += length,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            Err(error) => return Err(error),
        }
        if self.sent == self.recorded.len() && self.upstream.is_none() {
            self.writer = None;
        }
        Ok(())
    }
}
