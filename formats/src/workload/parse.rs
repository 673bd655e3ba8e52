//! From the file's bytes to a consistent [`Workload`].

use std::collections::BTreeSet;
use std::num::NonZeroU16;
use std::path::PathBuf;

use serde::Deserialize;

use super::{Action, Ready, Stage, Workload, hints};
use crate::network::Protocol;

const VERSION: u32 = 1;

#[derive(Debug, thiserror::Error)]
pub enum WorkloadError {
    #[error("not UTF-8 text; save it as UTF-8")]
    Encoding,
    #[error("{}", with_hint(.0))]
    Toml(#[from] toml::de::Error),
    #[error("the format version is missing; put `version = {VERSION}` on the first line")]
    NoVersion,
    #[error("the format version is {0}, and this cfx reads version {VERSION}")]
    Version(u32),
    #[error("`image` is empty")]
    NoImage,
    #[error("`{0}` is under [env], where it would be a variable; put it before the first table")]
    KeyAmongVariables(String),
    #[error("the secret variable {0} is named twice; keep only its [[secrets.env]] table")]
    RepeatedVariable(String),
    #[error("the `ready` command is empty")]
    EmptyCheck,
    #[error("`ports` names port {0} twice")]
    RepeatedPort(NonZeroU16),
    #[error("an exercise connects to port {0}, which is not in `ports`")]
    UnlistedPort(NonZeroU16),
    #[error("two files have the path {0}")]
    RepeatedFile(PathBuf),
    #[error("the file {0} needs a `staging` value")]
    NoStagingValue(PathBuf),
    #[error("`egress` names {0} twice")]
    RepeatedTarget(String),
    #[error("two volumes have the path {0}")]
    RepeatedVolume(PathBuf),
    #[error("{0} cannot be a volume; name the folder in which the workload keeps its data")]
    ReservedVolume(PathBuf),
}

fn with_hint(error: &toml::de::Error) -> String {
    let hint = hints::for_error(error).map(|hint| format!("\nhelp: {hint}"));
    error.to_string().trim_end().to_owned() + &hint.unwrap_or_default()
}

impl Workload {
    pub fn parse(bytes: &[u8]) -> Result<Self, WorkloadError> {
        #[derive(Deserialize)]
        struct Header {
            version: Option<u32>,
        }
        let text = str::from_utf8(bytes).map_err(|_| WorkloadError::Encoding)?;
        // Multi-line strings are scripts and requests, which must not depend on the editor.
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n");
        match toml::from_str::<Header>(&text)?.version {
            Some(VERSION) => {}
            Some(other) => return Err(WorkloadError::Version(other)),
            None => {
                // `version` may be what is mistyped, or stand under a table.
                let unknown = toml::from_str::<Self>(&text).err();
                let unknown = unknown.filter(|error| error.message().starts_with("unknown field"));
                return Err(unknown.map_or(WorkloadError::NoVersion, WorkloadError::Toml));
            }
        }
        let workload: Self = toml::from_str(&text)?;
        if workload.image.trim().is_empty() {
            return Err(WorkloadError::NoImage);
        }
        if matches!(&workload.ready, Some(Ready::Run(line)) if line.words().is_empty()) {
            return Err(WorkloadError::EmptyCheck);
        }
        let is_key = |name: &&String| ["user", "workdir", "command"].contains(&name.as_str());
        if let Some(key) = workload.env.keys().map(|variable| &variable.0).find(is_key) {
            return Err(WorkloadError::KeyAmongVariables(key.clone()));
        }
        workload.check_ports()?;
        let public = workload.env.keys().map(|variable| variable.0.as_str());
        if let Some(name) = first_repeated(public.chain(workload.secret_variables())) {
            return Err(WorkloadError::RepeatedVariable(name.into()));
        }
        workload.check_egress()?;
        workload.check_files()?;
        workload.check_volumes()?;
        Ok(workload)
    }

    fn check_ports(&self) -> Result<(), WorkloadError> {
        let guest = || self.ports.iter().map(|port| (port.guest, port.protocol));
        let host = self.ports.iter().filter_map(|port| Some((port.host?, port.protocol)));
        if let Some((port, _)) = first_repeated(guest()).or_else(|| first_repeated(host)) {
            return Err(WorkloadError::RepeatedPort(port));
        }
        self.exercises.iter().try_for_each(|exercise| match exercise.action {
            Action::Port(port) if !guest().any(|listed| listed == (port, Protocol::Tcp)) => {
                Err(WorkloadError::UnlistedPort(port))
            }
            _ => Ok(()),
        })
    }

    fn check_egress(&self) -> Result<(), WorkloadError> {
        [Stage::Staging, Stage::Production].into_iter().try_for_each(|stage| {
            let routes = self.firewall(stage).egress;
            let repeated = first_repeated(routes.iter().map(|route| &route.asked));
            repeated.map_or(Ok(()), |it| Err(WorkloadError::RepeatedTarget(it.to_string())))
        })
    }

    fn check_volumes(&self) -> Result<(), WorkloadError> {
        let paths = || self.volumes.iter().map(|volume| &volume.path.0);
        if let Some(path) = first_repeated(paths()) {
            return Err(WorkloadError::RepeatedVolume(path.clone()));
        }
        let is_reserved = |path: &&PathBuf| {
            let reserved = ["/proc", "/sys", "/dev", "/.cfx"];
            path.parent().is_none() || reserved.iter().any(|folder| path.starts_with(folder))
        };
        paths()
            .find(is_reserved)
            .map_or(Ok(()), |it| Err(WorkloadError::ReservedVolume(it.clone())))
    }

    fn check_files(&self) -> Result<(), WorkloadError> {
        let paths = self.files.iter().chain(&self.secrets.files).map(|file| &file.path.0);
        if let Some(path) = first_repeated(paths) {
            return Err(WorkloadError::RepeatedFile(path.clone()));
        }
        // A secret with neither value is one that the workload creates itself.
        let mounted = self.secrets.files.iter().filter(|file| file.production.is_some());
        match mounted.chain(&self.files).find(|file| file.staging.is_none()) {
            Some(file) => Err(WorkloadError::NoStagingValue(file.path.0.clone())),
            None => Ok(()),
        }
    }
}

fn first_repeated<T: Ord + Copy>(mut items: impl Iterator<Item = T>) -> Option<T> {
    let mut seen = BTreeSet::new();
    items.find(|item| !seen.insert(*item))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::settings::{Channels, Level, Optimize};

    const SERVER: &str = r#"version = 1
image = "my image"
ports = [80, "8443:443"]
ready.socket = "/run/admin.sock"
masking.level = "max"
masking.optimize = "all"
masking.channels = ["cache"]
masking.threshold = 4
masking.public = ["encode"]

[[secrets.files]]
path = "/run//key.pem"
staging = "clé.pem"

[[exercise]]
port = 80
input = """
one
two\r
"""
"#;

    fn error(lines: &str) -> String {
        let text = format!("version = 1\nimage = 'image'\n{lines}");
        Workload::parse(text.as_bytes()).unwrap_err().to_string()
    }

    #[test]
    fn a_server_is_read() {
        let workload = Workload::parse(SERVER.as_bytes()).unwrap();
        assert!(workload.is_server());
        assert_eq!(workload.ports[1].host, NonZeroU16::new(8443));
        assert_eq!(workload.masking().level, Level::Max);
        assert_eq!(workload.masking().optimize, Optimize::All);
        assert_eq!(workload.masking().channels, Channels { cache: true, timing: false });
        assert_eq!(workload.tolerance().threshold.to_string(), "4 bits");
        assert_eq!(workload.tolerance().public[0].as_str(), "encode");
        assert_eq!(workload.secret_sources().files[0].to_str(), Some("/run/key.pem"));
        assert_eq!(workload.exercises[0].input, "one\ntwo\r\n");
    }

    #[test]
    fn a_byte_order_mark_and_crlf_change_nothing() {
        let windows = format!("\u{feff}{}", SERVER.replace('\n', "\r\n"));
        let [clean, windows] = [SERVER, &windows].map(|text| Workload::parse(text.as_bytes()));
        assert_eq!(clean.unwrap(), windows.unwrap());
    }

    #[test]
    fn a_wrong_key_or_value_is_refused_with_its_line() {
        for (lines, line, cause) in [
            ("prots = [80]", 3, "unknown field `prots`"),
            ("[masking]\nlevle = 'max'", 4, "unknown field `levle`"),
            ("[[exercise]]\nrun = ['a']\nstdin = ''", 5, "unknown field `stdin`"),
            ("[[secrets.files]]\npath = 'key.pem'", 4, "must start with /"),
            ("masking.channels = ['power']", 3, "one of `ciphertext`, `cache`, `timing`"),
            ("masking.threshold = -1", 3, "0 or more"),
            ("masking.threshold = nan", 3, "0 or more"),
            ("masking.public = [' ']", 3, "expected a function"),
            ("ports = [70000]", 3, "from 1 to 65535"),
            ("ports = ['localhost:1:1']", 3, "IPV4_ADDRESS"),
            ("egress = ['db.example']", 3, "HOST:PORT"),
            ("egress = [{ prodution = 'a:1' }]", 3, "production ="),
            ("guest.dns = 'ns.example'", 3, "IPv4 address"),
            ("[[volumes]]\npath = '/data'\nsize_mib = 0", 5, "16 to"),
            ("[[files]]\npath = '/a'\nstaging = { comand = 'a' }", 5, "{ command ="),
            ("ready.prot = 1", 3, "unknown variant `prot`"),
            ("timeouts.boot = 0", 3, "at least 1 second"),
            ("secrets.sockets = ['udp:53']", 3, "tcp:PORT"),
            ("[[exercise]]\nrun = ['a']\nhost = 'b'", 3, "exactly one of"),
        ] {
            let message = error(lines);
            assert!(message.contains(&format!("line {line}")), "{message}");
            assert!(message.contains(cause), "{message}");
        }
    }

    #[test]
    fn a_mistyped_or_misplaced_word_gets_a_caret_and_a_hint() {
        for (lines, hint) in [
            ("prots = [80]", "did you mean `ports`?"),
            ("Ports = [80]", "did you mean `ports`?"),
            ("[masking]\nmask-everything = true", "did you mean `mask_everything`?"),
            ("[[exercises]]\nrun = ['a']", "did you mean `exercise`?"),
            ("masking.level = 'maxx'", "did you mean `max`?"),
            ("masking.channels = ['cahce']", "did you mean `cache`?"),
            ("ready.port = 80\nready.socket = '/s'", "`port`, `socket` and `run`"),
            ("level = 'max'", "`level` belongs under [masking]"),
            ("[guest]\nworkdir = '/'", "`workdir` belongs at the top, before the first table"),
        ] {
            let message = error(lines);
            assert!(message.contains('^') && message.ends_with(hint), "{message}");
        }
        assert!(!error("zzz = 1").contains("help"));
        let message = Workload::parse(b"verison = 1").unwrap_err().to_string();
        assert!(message.ends_with("did you mean `version`?"), "{message}");
    }

    #[test]
    fn a_secret_variable_has_a_name_and_sources_and_no_value() {
        let table = "[[secrets.env]]\nname = 'PASSWORD'\nstaging = 'a'\nproduction = 'b'\n";
        let text = format!("version = 1\nimage = 'image'\n{table}");
        let sources = Workload::parse(text.as_bytes()).unwrap().secret_sources();
        assert_eq!(sources.names(), ["variable PASSWORD"]);
        for (lines, cause) in [
            (&*format!("env.PASSWORD = 'x'\n{table}"), "PASSWORD is named twice"),
            (&table.replace("PASSWORD", "../x"), "only letters"),
            (&table.replace("staging", "value"), "unknown field `value`"),
            ("[secrets.env]\nPASSWORD = 'x'", "double brackets"),
            ("[guest]\nenv.PASSWORD = 'x'", "[[secrets.env]]"),
        ] {
            assert!(error(lines).contains(cause), "{}", error(lines));
        }
    }

    #[test]
    fn contradictions_are_refused() {
        assert!(error("ports = [80, '81:80']").contains("port 80 twice"));
        assert!(error("egress = ['a:1', 'A.:1/tcp']").contains("a:1 twice"));
        assert!(error("volumes = [{ path = '/a' }, { path = '/a/' }]").contains("two volumes"));
        assert!(error("volumes = [{ path = '/' }]").contains("cannot be a volume"));
        assert!(error("ports = ['80/udp']\n[[exercise]]\nport = 80").contains("not in `ports`"));
        assert!(error("[env]\nLOG = 'x'\nuser = '65534'").contains("`user` is under [env]"));
        assert!(error("[[exercise]]\nport = 80").contains("not in `ports`"));
        assert!(error("[[secrets.files]]\npath = '/k'\nproduction = 'k'").contains("`staging`"));
    }

    #[test]
    fn the_version_is_checked_before_anything_else() {
        let parsed = Workload::parse(b"version = 2\nnew_key = true");
        assert!(matches!(parsed, Err(WorkloadError::Version(2))));
        assert!(matches!(Workload::parse(b""), Err(WorkloadError::NoVersion)));
    }
}
