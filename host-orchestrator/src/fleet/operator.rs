//! The operator's keys, which sign releases, open sessions and yield the volumes' keys.
//!
//! Their file holds PKCS#8 blocks in PEM: the current key, and then those that it has replaced. A guest
//! obeys the key that it was launched for, and a volume needs the one that it was made under.
//!
//! A nightly job in a cluster gets a key that follows from the operator's, with the operator's public key
//! after it. Each of the two accepts what the other has put into a registry. No guest obeys the job.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{fs, io, iter};

use cfx_channel::keys::{self, PrivateKey, PublicKey};
use pem::Pem;
use pkcs8::pkcs5::pbes2::Parameters;
use pkcs8::{EncryptedPrivateKeyInfo, PrivateKeyInfo};

use super::Error;
use super::state::{State, files};
use crate::system::{environment, secret};

const FILE_NAME: &str = "operator.key";
const PASSPHRASE_COMMAND: &str = "CFX_PASSPHRASE_COMMAND";
const PLAIN: &str = "PRIVATE KEY";
const PUBLIC: &str = "PUBLIC KEY";
const ENCRYPTED: &str = "ENCRYPTED PRIVATE KEY";

/// Of PBKDF2 with SHA-256, which OpenSSL reads with its default limits.
const ROUNDS: u32 = 600_000;

pub struct Keyring {
    pub path: PathBuf,
    pub current: PrivateKey,
    /// The newest first.
    pub retired: Vec<PrivateKey>,
    /// Present if these are a job's keys.
    operator: Option<PublicKey>,
    /// Present if the file is encrypted.
    pub passphrase: Option<Vec<u8>>,
    /// The file as it was read.
    text: Vec<u8>,
}

impl Keyring {
    /// That in `CFX_OPERATOR_KEY`, or else the state's own, which is made on first use.
    pub fn of(state: &State) -> Result<Self, Error> {
        let named = environment::variable("CFX_OPERATOR_KEY").map(PathBuf::from);
        let path = named.clone().unwrap_or_else(|| state.folder().join(FILE_NAME));
        // A new key would hide the loss of the one that the recorded guests obey.
        if named.is_none() && !path.exists() && !state.is_in_use()? {
            let passphrase = environment::variable(PASSPHRASE_COMMAND).map(|_| passphrase());
            let text = encode(&PrivateKey::generate()?, passphrase.transpose()?.as_deref())?;
            files::write_once(&path, text.as_bytes())?;
        }
        let text =
            secret::read(&path).map_err(|cause| Error::NoKey { path: path.clone(), cause })?;
        let (public, mut blocks): (Vec<_>, Vec<_>) =
            pem::parse_many(&text).into_iter().flatten().partition(|it| it.tag() == PUBLIC);
        let operator = public.first().and_then(|it| PublicKey::from_info(it.contents()));
        if blocks.is_empty() {
            blocks.push(Pem::new(PLAIN, &text[..]));
        }
        let passphrase =
            blocks.iter().any(|it| it.tag() == ENCRYPTED).then(passphrase).transpose()?;
        let decode = |block| decode(block, passphrase.as_deref()).map_err(Error::at(&path));
        let mut retired = blocks.iter().map(decode).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { current: retired.remove(0), retired, operator, path, passphrase, text })
    }

    /// The other key that may sign what is in a registry: the job's for the operator, and the reverse.
    pub fn partner(&self) -> Result<PublicKey, Error> {
        self.operator.map_or_else(|| Ok(self.job_key()?.public()), Ok)
    }

    /// The file that a job takes for the operator's.
    pub fn for_job(&self) -> Result<String, Error> {
        if self.operator.is_some() {
            let cause = io::Error::other("it is a job's key, and not the operator's");
            return Err(Error::at(&self.path)(cause));
        }
        Ok(encode(&self.job_key()?, None)? + &encode_public(self.current.public()))
    }

    fn job_key(&self) -> Result<PrivateKey, Error> {
        Ok(self.current.derive_key("nightly jobs")?)
    }

    pub fn all(&self) -> impl Iterator<Item = &PrivateKey> {
        iter::once(&self.current).chain(&self.retired)
    }

    /// Records that name no key are from before any rotation.
    pub fn find(&self, public: Option<[u8; 32]>) -> Result<&PrivateKey, Error> {
        let Some(public) = public else { return Ok(self.retired.last().unwrap_or(&self.current)) };
        let found = self.all().find(|key| key.public() == PublicKey(public));
        found.ok_or_else(|| Error::OtherKey { key: hex::encode(public), path: self.path.clone() })
    }

    pub fn is_outdated(&self) -> bool {
        self.path.is_file() && fs::read(&self.path).is_ok_and(|text| text != self.text)
    }

    pub fn rotate(&mut self) -> Result<(), Error> {
        self.retired.insert(0, std::mem::replace(&mut self.current, PrivateKey::generate()?));
        self.save()
    }

    /// A link to the file stays one.
    pub fn save(&self) -> Result<(), Error> {
        let blocks = self.all().map(|key| encode(key, self.passphrase.as_deref()));
        let mut text = blocks.collect::<Result<String, _>>()?;
        text.extend(self.operator.map(encode_public));
        let file: &Path = &self.path.canonicalize().map_err(Error::at(&self.path))?;
        files::write(file, text.as_bytes())
    }
}

/// The first line that the command prints.
pub fn passphrase() -> Result<Vec<u8>, Error> {
    let script = environment::variable(PASSPHRASE_COMMAND).ok_or(Error::NoPassphrase)?;
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(script);
    let printed = secret::printed_by(shell).map_err(Error::Passphrase)?;
    let line = printed.split(|byte| b"\r\n".contains(byte)).next().filter(|line| !line.is_empty());
    line.map(Vec::from)
        .ok_or_else(|| Error::Passphrase(io::Error::other("its first line is empty")))
}

pub fn encode_public(key: PublicKey) -> String {
    pem::encode(&Pem::new(PUBLIC, key.info()))
}

fn encode(key: &PrivateKey, passphrase: Option<&[u8]>) -> Result<String, Error> {
    let Some(passphrase) = passphrase else {
        return Ok(pem::encode(&Pem::new(PLAIN, key.pkcs8())));
    };
    let (salt, iv) = (keys::random::<16>()?, keys::random()?);
    let encrypt = || {
        let parameters = Parameters::pbkdf2_sha256_aes256cbc(ROUNDS, &salt, &iv)?;
        PrivateKeyInfo::try_from(key.pkcs8())?.encrypt_with_params(parameters, passphrase)
    };
    Ok(pem::encode(&Pem::new(ENCRYPTED, encrypt().map_err(io::Error::other)?.as_bytes())))
}

fn decode(block: &Pem, passphrase: Option<&[u8]>) -> io::Result<PrivateKey> {
    let Some(passphrase) = passphrase.filter(|_| block.tag() == ENCRYPTED) else {
        return PrivateKey::from_pkcs8(block.contents()).map_err(io::Error::other);
    };
    let plain =
        EncryptedPrivateKeyInfo::try_from(block.contents()).and_then(|it| it.decrypt(passphrase));
    let key = plain.ok().and_then(|plain| PrivateKey::from_pkcs8(plain.as_bytes()).ok());
    key.ok_or_else(|| {
        io::Error::other(format!("the passphrase from {PASSPHRASE_COMMAND} does not open it"))
    })
}
