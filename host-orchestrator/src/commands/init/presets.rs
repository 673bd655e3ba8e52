//! The folders of `examples/` that `init` starts from, and what each needs besides its files.

use std::path::Path;

use super::throwaways::Throwaway;
use crate::system::carried::{File, carried};

#[derive(Debug)]
pub struct Preset {
    pub name: &'static str,
    pub about: &'static str,
    pub files: &'static [File],
    pub throwaways: &'static [Throwaway],
    /// The programs, modules and folders of the image, each with its Debian package.
    pub programs: &'static [(&'static str, &'static str)],
}

/// The presets name Debian 12's folders of PostgreSQL, and Debian 13 has version 17.
pub fn as_on_this_machine(text: &str) -> String {
    match Path::new("/usr/lib/postgresql/17/bin/postgres").exists() {
        true => text.replace("/postgresql/15", "/postgresql/17"),
        false => text.into(),
    }
}

pub static STARTER: Preset = Preset {
    name: "starter",
    about: "a commented workload.toml to fill in",
    files: &carried!("examples/starter/workload.toml"),
    throwaways: &[],
    programs: &[],
};

pub static PRESETS: [Preset; 8] = [
    Preset {
        name: "nginx",
        about: "files over TLS, from several workers with a shared session cache",
        files: &carried!(
            "examples/nginx/workload.toml",
            "examples/nginx/nginx.conf",
            "examples/nginx/index.html"
        ),
        throwaways: &[Throwaway::Tls],
        programs: &[("/usr/sbin/nginx", "nginx")],
    },
    Preset {
        name: "haproxy",
        about: "TLS in front of an application, on four threads",
        files: &carried!("examples/haproxy/workload.toml", "examples/haproxy/haproxy.cfg"),
        throwaways: &[Throwaway::Tls],
        programs: &[("/usr/sbin/haproxy", "haproxy")],
    },
    Preset {
        name: "lighttpd",
        about: "files over TLS, for the users of a password file",
        files: &carried!(
            "examples/lighttpd/workload.toml",
            "examples/lighttpd/lighttpd.conf",
            "examples/lighttpd/index.html"
        ),
        throwaways: &[Throwaway::Tls, Throwaway::Password],
        programs: &[
            ("/usr/sbin/lighttpd", "lighttpd"),
            ("/usr/lib/lighttpd/mod_auth.so", "lighttpd"),
            ("/usr/lib/lighttpd/mod_authn_file.so", "lighttpd"),
            ("/usr/lib/lighttpd/mod_openssl.so", "lighttpd-mod-openssl"),
        ],
    },
    Preset {
        name: "caddy",
        about: "files over TLS, from a server that is written in Go",
        files: &carried!(
            "examples/caddy/workload.toml",
            "examples/caddy/Caddyfile",
            "examples/caddy/index.html"
        ),
        throwaways: &[Throwaway::Tls],
        programs: &[("/usr/bin/caddy", "caddy")],
    },
    Preset {
        name: "postgres",
        about: "a database over TLS, with its data on a volume",
        files: &carried!(
            "examples/postgres/workload.toml",
            "examples/postgres/start",
            "examples/postgres/postgresql.conf",
            "examples/postgres/staging.conf",
            "examples/postgres/production.conf",
            "examples/postgres/pg_hba.conf"
        ),
        throwaways: &[Throwaway::Tls, Throwaway::Role],
        programs: &[
            ("/usr/lib/postgresql/15/bin/postgres", "postgresql"),
            ("/usr/lib/postgresql/15/bin/initdb", "postgresql"),
            ("/usr/lib/postgresql/15/lib/dict_snowball.so", "postgresql"),
            ("/usr/lib/postgresql/15/lib/plpgsql.so", "postgresql"),
            ("/usr/share/postgresql/15", "postgresql"),
            ("/usr/share/zoneinfo", "tzdata"),
            ("/usr/bin/sh", "dash"),
            ("/usr/bin/grep", "grep"),
            ("/usr/bin/cp", "coreutils"),
            ("/usr/bin/mv", "coreutils"),
            ("/usr/bin/rm", "coreutils"),
            ("/usr/bin/sync", "coreutils"),
        ],
    },
    Preset {
        name: "pgbouncer",
        about: "a TLS proxy in front of the postgres preset",
        files: &carried!("examples/pgbouncer/workload.toml", "examples/pgbouncer/pgbouncer.ini"),
        throwaways: &[Throwaway::Tls, Throwaway::Role],
        programs: &[("/usr/sbin/pgbouncer", "pgbouncer")],
    },
    Preset {
        name: "ssh-agent",
        about: "an agent whose keys arrive over its socket",
        files: &carried!("examples/ssh-agent/workload.toml"),
        throwaways: &[],
        programs: &[
            ("/usr/bin/ssh-agent", "openssh-client"),
            ("/usr/bin/ssh-add", "openssh-client"),
            ("/usr/bin/ssh-keygen", "openssh-client"),
        ],
    },
    Preset {
        name: "minisign",
        about: "a job that signs a file",
        files: &carried!("examples/minisign/workload.toml", "examples/minisign/message"),
        throwaways: &[Throwaway::Minisign],
        programs: &[("/usr/bin/minisign", "minisign")],
    },
];
