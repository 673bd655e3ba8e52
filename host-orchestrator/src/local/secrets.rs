//! Checks the sources of secrets that the command line names.

use std::path::{self, Path, PathBuf};
use std::{env, fs, io};

use cfx_formats::settings::Secrets;
use walkdir::WalkDir;

use crate::cli::SecretSources;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read the secret file {path}: {cause}")]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error(
        "the secret file {0} is neither a regular file nor a folder; for a pipe, use --secret-fd"
    )]
    NotAFile(PathBuf),
    #[error("--secret-env takes a variable's name, without `=` or a value")]
    BadVariable,
    #[error(
        "the secret variable {0} is empty or not exported; give --secret-env its name, without `$`"
    )]
    Unset(String),
    #[error("the secret socket {0} is neither a path nor tcp:PORT")]
    BadSocket(String),
    #[error(
        "the command never read the secret {0}, so nothing would be protected; check its arguments"
    )]
    NeverRead(String),
}

pub fn resolve(sources: &SecretSources) -> Result<Secrets, Error> {
    let mut secrets = Secrets {
        files: Vec::new(),
        sockets: sources.sockets.iter().map(|address| socket(address)).collect::<Result<_, _>>()?,
        descriptors: sources.descriptors.clone(),
        variables: sources.variables.iter().map(|name| variable(name)).collect::<Result<_, _>>()?,
        randomness: !sources.public_randomness,
    };
    for path in &sources.files {
        match descriptor_at(path) {
            Some(number) => secrets.descriptors.push(number),
            None => secrets.files.push(file(path)?),
        }
    }
    Ok(without_duplicates(secrets))
}

pub fn without_duplicates(mut secrets: Secrets) -> Secrets {
    fn tidy<T: Ord>(list: &mut Vec<T>) {
        list.sort();
        list.dedup();
    }
    tidy(&mut secrets.files);
    tidy(&mut secrets.sockets);
    tidy(&mut secrets.descriptors);
    tidy(&mut secrets.variables);
    secrets
}

/// The inherited descriptor that a path such as `/dev/stdin` or `/dev/fd/63` stands for.
pub fn descriptor_at(path: &Path) -> Option<u32> {
    if path == Path::new("/dev/stdin") {
        return Some(0);
    }
    let number = path.strip_prefix("/dev/fd").or_else(|_| path.strip_prefix("/proc/self/fd"));
    number.ok()?.to_str()?.parse().ok()
}

/// Whether standard input that gave `bytes` may have carried a secret.
pub fn is_secret_input(secrets: &Secrets, bytes: &[u8]) -> bool {
    let contains = |whole: &[u8], part: &[u8]| {
        let part = part.trim_ascii();
        !part.is_empty() && whole.windows(part.len()).any(|window| window == part)
    };
    let overlaps = |secret: &[u8]| contains(bytes, secret) || contains(secret, bytes);
    let entries = secrets.files.iter().flat_map(|path| WalkDir::new(path).follow_links(true));
    let mut files = entries.filter(|it| !it.as_ref().is_ok_and(|it| !it.file_type().is_file()));
    let mut values = secrets.variables.iter().filter_map(env::var_os);
    secrets.descriptors.contains(&0)
        || values.any(|value| overlaps(value.as_encoded_bytes()))
        || files.any(|it| {
            it.ok().and_then(|it| fs::read(it.path()).ok()).is_none_or(|it| overlaps(&it))
        })
}

fn file(path: &Path) -> Result<PathBuf, Error> {
    let unreadable = |cause| Error::Unreadable { path: path.into(), cause };
    let canonical = fs::canonicalize(path).map_err(unreadable)?;
    if !canonical.is_file() && !canonical.is_dir() {
        return Err(Error::NotAFile(path.into()));
    }
    fs::File::open(&canonical).map_err(unreadable)?;
    Ok(canonical)
}

fn variable(name: &str) -> Result<String, Error> {
    // What is no name may be the value, and stays out of the message.
    let is_name = !name.is_empty() && !name.contains('=');
    match env::var_os(Some(name).filter(|_| is_name).ok_or(Error::BadVariable)?) {
        Some(value) if !value.is_empty() => Ok(name.into()),
        _ => Err(Error::Unset(name.into())),
    }
}

fn socket(address: &str) -> Result<String, Error> {
    let resolved = match address.strip_prefix("tcp:") {
        Some(port) => port.parse::<u16>().ok().map(|port| format!("tcp:{port}")),
        None => path::absolute(address).ok().map(|path| path.to_string_lossy().into_owned()),
    };
    resolved.ok_or_else(|| Error::BadSocket(address.into()))
}
