//! A `workload.toml` on this machine, and the files that it names.

use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{fs, io};

use cfx_attestation::collateral::KeyServer;
use cfx_attestation::encoding::hex_array;
use cfx_attestation::verify::Policy;
use cfx_formats::profile::sha256_hex;
pub use cfx_formats::workload::Stage;
use cfx_formats::workload::{File, Seconds, Source, Workload, variables};

use super::Error;
use crate::oci::{self, Image};
use crate::system::environment;
use crate::system::secret::{self, read};

const SECRET_MODE: u32 = 0o400;
const PUBLIC_MODE: u32 = 0o444;

#[derive(Clone)]
pub struct WorkloadFile {
    /// Absolute.
    pub path: PathBuf,
    pub text: Vec<u8>,
    pub settings: Workload,
}

/// A file for the container.
#[derive(Clone)]
pub struct Mount {
    pub path: PathBuf,
    pub mode: u32,
    pub contents: Vec<u8>,
}

impl WorkloadFile {
    /// `path` is the file, or a folder that holds a `workload.toml`.
    pub fn load(path: &Path) -> Result<Self, Error> {
        let path = Self::identify(path)?;
        let text = read(&path).map_err(|cause| match cause.kind() {
            io::ErrorKind::NotFound => Error::Missing(path.clone()),
            _ => Error::Read { path: path.clone(), cause },
        })?;
        if path.to_str().is_none() {
            return Err(Error::PathEncoding(path));
        }
        let file = Self::parse(path, text)?;
        file.check_attestation()?;
        Ok(file)
    }

    /// These are next read once a guest has been relaunched, when it is too late to keep the old one.
    fn check_attestation(&self) -> Result<(), Error> {
        let demands = &self.settings.attestation;
        let invalid = |key, cause| Error::Demand { path: self.path.clone(), key, cause };
        Policy::demanding(demands).map_err(|bad| invalid(bad.key, bad.cause))?;
        if let Some(Err(cause)) = demands.firmware_sha256.as_deref().map(hex_array::<32>) {
            return Err(invalid("firmware_sha256", cause.to_string()));
        }
        match demands.key_server.as_deref().map(KeyServer::new) {
            Some(Err(cause)) => Err(invalid("key_server", cause.to_string())),
            _ => Ok(()),
        }
    }

    /// The one spelling of the file's path that records use. The file need not exist.
    pub fn identify(path: &Path) -> Result<PathBuf, Error> {
        let path = if path.is_dir() { path.join("workload.toml") } else { path.into() };
        let path = path::absolute(&path).map_err(|cause| Error::Read { path, cause })?;
        let folder = path.parent().and_then(|folder| folder.canonicalize().ok());
        Ok(folder.zip(path.file_name()).map_or(path.clone(), |(folder, name)| folder.join(name)))
    }

    pub fn parse(path: PathBuf, text: Vec<u8>) -> Result<Self, Error> {
        match Workload::parse(&text) {
            Ok(settings) => Ok(Self { path, text, settings }),
            Err(cause) => Err(Error::Invalid { path, cause }),
        }
    }

    /// Applies the command line's `--timeout`.
    pub fn with_timeout(mut self, seconds: Option<u64>) -> Self {
        if let Some(seconds) = seconds.map(|it| Seconds(it.try_into().unwrap_or(u32::MAX))) {
            (self.settings.timeouts.ready, self.settings.timeouts.exercise) = (seconds, seconds);
        }
        self
    }

    pub fn folder(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Where a path is that the file names.
    pub fn locate(&self, path: &Path) -> PathBuf {
        self.folder().join(environment::with_home(path))
    }

    pub fn default_release(&self) -> PathBuf {
        Self::release_of(&self.path)
    }

    /// Where the workload at `path` has its release, unless `harden` was given another folder.
    pub fn release_of(path: &Path) -> PathBuf {
        path.with_extension("release")
    }

    pub fn open_image(&self, scratch: &Path) -> Result<Image, Error> {
        let name = &self.settings.image;
        oci::Source::parse(name, |path| self.locate(path))
            .and_then(|source| Image::open(&source, scratch))
            .map_err(|cause| Error::Image { name: name.clone(), cause })
    }

    pub fn kernel(&self) -> Result<Option<PathBuf>, Error> {
        let Some(kernel) = &self.settings.guest.kernel else { return Ok(None) };
        let path = self.locate(kernel);
        fs::File::open(&path).map_err(|cause| Error::Read { path: path.clone(), cause })?;
        Ok(Some(path))
    }

    /// Covers what decides which code runs and what in it is secret. Ports, values of files, exercises,
    /// timeouts and the guest's size may change without a new release.
    ///
    /// Releases store it, so a new setting must leave it as it is while that setting has its default.
    pub fn settings_sha256(&self) -> String {
        let it = &self.settings;
        let process = (&it.image, &it.command, &it.args, &it.user, &it.workdir, &it.env);
        let covered =
            serde_json::json!([process, it.secret_sources(), it.masking(), it.tolerance()]);
        sha256_hex(covered.to_string().as_bytes())
    }

    /// Covers what decides the paths that an analysis sees, and the modules that are hardened. It is
    /// compared only with one that the same `cfxctl` has made.
    pub fn exercises_sha256(&self) -> Result<String, Error> {
        let it = &self.settings;
        let mut covered = format!("{:?}", (&it.exercises, &it.ready, &it.modules));
        for file in &it.files {
            if file.staging.as_ref().is_some_and(|source| self.is_plain_file(source)) {
                let Mount { path, contents, .. } = self.mount(file, false, Stage::Staging)?;
                covered += &format!("{path:?} {}", sha256_hex(&contents));
            }
        }
        Ok(sha256_hex(covered.as_bytes()))
    }

    pub fn mounts(&self, stage: Stage) -> Result<Vec<Mount>, Error> {
        self.mounted().map(|(file, is_secret)| self.mount(file, is_secret, stage)).collect()
    }

    /// Each file that is mounted, and whether it is secret.
    pub fn mounted(&self) -> impl Iterator<Item = (&File, bool)> {
        let secrets = &self.settings.secrets;
        let secret = secrets.files.iter().chain(&secrets.env).map(|file| (file, true));
        let public = self.settings.files.iter().map(|file| (file, false));
        secret.chain(public).filter(|(file, _)| file.staging.is_some())
    }

    /// A command runs in the workload's folder.
    pub fn value(&self, source: &Source) -> io::Result<Vec<u8>> {
        match source {
            Source::File(path) => read(&self.locate(path)),
            Source::Command { command } => {
                let words = command.words();
                let (program, arguments) =
                    words.split_first().ok_or_else(|| io::Error::other("it is empty"))?;
                let mut command = Command::new(program);
                command.args(arguments).current_dir(self.folder());
                secret::printed_by(command)
            }
        }
    }

    /// Whether reading it has no effect, and gives the same again. A pipe gives its value only once.
    fn is_plain_file(&self, source: &Source) -> bool {
        matches!(source, Source::File(path) if self.locate(path).is_file())
    }

    pub fn mount(&self, file: &File, is_secret: bool, stage: Stage) -> Result<Mount, Error> {
        let path = file.path.0.clone();
        let (value, other) = match stage {
            Stage::Staging => (&file.staging, &file.production),
            Stage::Production => (&file.production, &file.staging),
        };
        let value = value.as_ref().ok_or(Error::NoProductionValue(path.clone()))?;
        let contents = self.value(value).map_err(|cause| {
            let from = match value {
                Source::File(named) => Source::File(self.locate(named)),
                command => command.clone(),
            };
            Error::Value { path: path.clone(), stage, from, cause }
        })?;
        if let (Some(name), Err(fault)) =
            (variables::name_at(&path), variables::value_in(&contents))
        {
            return Err(Error::BadVariable { name: name.into(), stage, fault });
        }
        // The other stage's value may well be on another machine.
        let is_same = |other: &Source| match self.is_plain_file(other) {
            true => self.value(other).is_ok_and(|other| other == contents),
            false => other == value && matches!(value, Source::Command { .. }),
        };
        if is_secret && other.as_ref().is_some_and(is_same) {
            return Err(Error::SameSecret(path));
        }
        Ok(Mount { path, mode: mode_of(file, is_secret), contents })
    }
}

pub fn mode_of(file: &File, is_secret: bool) -> u32 {
    file.mode.map_or(if is_secret { SECRET_MODE } else { PUBLIC_MODE }, |mode| mode.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stored_releases_keep_matching_their_settings() {
        let text = "version = 1\nimage = 'image'\ncommand = ['a']\nenv.B = 'c'\n\
                    [[secrets.files]]\npath = '/key'";
        let workload = WorkloadFile::parse("/workload.toml".into(), text.into()).unwrap();
        assert_eq!(
            workload.settings_sha256(),
            "3d482da22f2109c6c33df51109238e09868def143ea8b5579fd0057b08b222b1"
        );
    }
}
