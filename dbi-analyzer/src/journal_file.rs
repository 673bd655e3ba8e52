//! Writes the client's orders into a new journal, and reads the journal back.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;

use cfx_formats::settings::Secrets;
use cfx_journal::records::{Header, Source, SourceKind};
use cfx_journal::{COMMONS_SIZE, FILE_SIZE, Journal, Word};

use crate::{Error, Subject};

/// A process that is killed leaves at most one entry unwritten. More zeros in a row are a wrong length.
const LONGEST_GAP_WORDS: usize = 1 << 20;

pub struct NamedSource<'a> {
    kind: SourceKind,
    number: u32,
    path: &'a [u8],
}

/// In the order of [`Secrets::names`], and then the suspects.
pub fn sources<'a>(
    secrets: &'a Secrets,
    suspects: &'a [String],
) -> Result<Vec<NamedSource<'a>>, Error> {
    let mut sources = Vec::new();
    let mut add = |kind, number, path| sources.push(NamedSource { kind, number, path });
    for file in &secrets.files {
        add(SourceKind::File, 0, file.as_os_str().as_encoded_bytes());
    }
    for socket in &secrets.sockets {
        match socket.strip_prefix("tcp:").map(str::parse::<u16>) {
            Some(Ok(port @ 1..)) => add(SourceKind::TcpPort, port.into(), &[]),
            None if !socket.is_empty() => add(SourceKind::UnixSocket, 0, socket.as_bytes()),
            _ => return Err(Error::BadSocket(socket.clone())),
        }
    }
    secrets.descriptors.iter().for_each(|&number| add(SourceKind::Descriptor, number, &[]));
    secrets.variables.iter().for_each(|name| add(SourceKind::Variable, 0, name.as_bytes()));
    suspects.iter().for_each(|name| add(SourceKind::Suspect, 0, name.as_bytes()));
    Ok(sources)
}

pub fn create(
    path: &Path,
    sources: &[NamedSource],
    secret_randomness: bool,
    subject: Subject,
) -> io::Result<()> {
    let entry_size = |source: &NamedSource| size_of::<Source>() + source.path.len() + 16;
    let size = size_of::<Header>() + sources.iter().map(entry_size).sum::<usize>();
    let words: Vec<_> = (0..size / 8).map(|_| Word::default()).collect();
    let journal = Journal::create(&words).ok_or(io::ErrorKind::StorageFull)?;
    let header = journal.header;
    header.hardened.set((subject == Subject::Hardened).into());
    header.secret_randomness.set(secret_randomness.into());
    header.sources.set(sources.len() as u64);
    for source in sources {
        let entry = journal.append::<Source>(source.path).ok_or(io::ErrorKind::StorageFull)?;
        entry.kind.set(source.kind as u64);
        entry.number.set(source.number.into());
    }
    let mut file = File::create(path)?;
    file.write_all(&words.iter().flat_map(|word| word.get().to_le_bytes()).collect::<Vec<_>>())?;
    file.set_len((FILE_SIZE + COMMONS_SIZE) as u64)
}

/// Before any process has run.
/// `option` is the offset of a field of the [`Header`].
pub fn set(path: &Path, option: usize) -> io::Result<()> {
    let file = File::options().write(true).open(path)?;
    file.write_all_at(&1_u64.to_le_bytes(), option as u64)
}

/// The part of the journal that is in use.
pub fn read(path: &Path) -> Result<Vec<Word>, Error> {
    let mut file = BufReader::new(File::open(path).map_err(Error::at(path))?);
    let (mut words, mut gap) = (Vec::new(), 0);
    let mut read_up_to = |words: &mut Vec<Word>, count: usize| {
        while words.len() < count {
            let mut bytes = [0; 8];
            file.read_exact(&mut bytes).map_err(Error::at(path))?;
            gap = if bytes == [0; 8] { gap + 1 } else { 0 };
            if gap > LONGEST_GAP_WORDS {
                return Err(damaged());
            }
            words.push(Word::new(u64::from_le_bytes(bytes)));
        }
        Ok(())
    };
    read_up_to(&mut words, size_of::<Header>() / 8)?;
    let used = Journal::open(&words).ok_or_else(damaged)?.header.used_words.get() as usize;
    if used > FILE_SIZE / 8 {
        let limit = FILE_SIZE >> 30;
        return Err(Error::Incomplete(format!("it outgrew {limit} GiB; analyse fewer commands")));
    }
    read_up_to(&mut words, used)?;
    Ok(words)
}

pub fn damaged() -> Error {
    Error::Incomplete("something overwrote its journal".into())
}
