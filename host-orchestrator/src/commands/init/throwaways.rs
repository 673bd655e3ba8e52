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
                let mut random = [0; 16];
                File::open("/dev/urandom")?.read_exact(&mut random)?;
                let mut options = File::options();
                options.write(true).create_new(true).mode(0o600);
                let mut file = options.open(folder.join("passwords"))?;
                Ok(writeln!(file, "staging:{:032x}", u128::from_ne_bytes(random))?)
            }
        }
    }
}
