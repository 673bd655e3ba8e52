//! Staging secrets, made on the spot so that no two users share one.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::process::Command;

use super::Error;
use crate::system::tool;

#[derive(Clone, Copy, Debug)]
pub enum Throwaway {
    /// `tls.key` on P-256, and `tls.crt` for this machine's loopback.
    Tls,
    /// `passwords`, with one user named `staging`.
    Password,
    /// `password` of the database role `postgres`, and the same in `users` for PgBouncer.
    Role,
    /// `minisign.key` and `minisign.pub`.
    Minisign,
}

impl Throwaway {
    pub fn make(self, folder: &Path) -> Result<(), Error> {
        fs::create_dir_all(folder)?;
        let run = |program, arguments: &str| {
            let mut command = Command::new(program);
            command.args(arguments.split(' ')).current_dir(folder);
            Ok(tool::run(&mut command, program, |_| {}).map(drop)?)
        };
        match self {
            Self::Tls => run(
                "openssl",
                "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 3650 \
                 -subj /CN=staging -addext subjectAltName=DNS:localhost,IP:127.0.0.1 \
                 -keyout tls.key -out tls.crt",
            ),
            Self::Minisign => run("minisign", "-G -W -s minisign.key -p minisign.pub"),
            Self::Password => {
                write_secret(&folder.join("passwords"), &format!("staging:{}", password()?))
            }
            Self::Role => {
                let password = password()?;
                write_secret(&folder.join("users"), &format!(r#""postgres" "{password}""#))?;
                write_secret(&folder.join("password"), &password)
            }
        }
    }
}

fn password() -> Result<String, Error> {
    let mut random = [0; 16];
    File::open("/dev/urandom")?.read_exact(&mut random)?;
    Ok(hex::encode(random))
}

fn write_secret(path: &Path, line: &str) -> Result<(), Error> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    Ok(writeln!(file, "{line}")?)
}
