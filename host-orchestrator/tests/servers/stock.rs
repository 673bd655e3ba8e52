//! Large stock programs are protected at the first try, with default settings.

use cfx_formats::report::Verdict;

use crate::harness::Sandbox;
use crate::site::{Site, free_port};

/// The original is the control.
#[track_caller]
pub fn assert_first_try(sandbox: &Sandbox) {
    let verification = sandbox.report().verification;
    assert_eq!(
        verification.verdict,
        Verdict::Protected,
        "{:x?}",
        verification.after.map(|it| it.sites)
    );
    assert!(verification.before.leaks());
}

/// A folder with a TLS key and its certificate in `staging/`.
fn site() -> Site {
    Site::of("nginx")
}

/// Starts a script in which `$user` runs a command as one that PostgreSQL accepts, which root is not.
pub const FOR_POSTGRESQL: &str = r#"set -e
    [ "$UID" != 0 ] || { chown -R nobody .; user='setpriv --reuid nobody --regid nogroup --clear-groups'; }
    export PATH=$(echo /usr/lib/postgresql/*/bin):$PATH HOME=$PWD CFX_CACHE_DIR=$PWD/cache PGPASSWORD=throwaway
    "#;

/// With a cluster in `data`, hardened. Also returns the server's arguments and what a client connects to.
pub fn postgresql_site() -> (Site, String, String) {
    let site = site();
    let Site { sandbox, port } = &site;
    let query = "create extension if not exists pgcrypto; \
        select pgp_sym_decrypt(pgp_sym_encrypt('text', 'phrase'), 'phrase'), hmac('a', 'b', 'sha256')";
    sandbox.write("query.sql", query);
    sandbox.write("password", "throwaway\n");
    let arguments = format!(
        "-D data -h 127.0.0.1 -p {port} -k '' -l -c ssl_key_file=$PWD/staging/tls.key \
         -c ssl_cert_file=$PWD/staging/tls.crt"
    );
    let database = format!("host=127.0.0.1 port={port} user=admin dbname=postgres sslmode=require");
    sandbox.shell(
        0,
        &format!(
            r#"cp "$CFXCTL" cfxctl; {FOR_POSTGRESQL}
            $user initdb -D data -U admin -A scram-sha-256 --pwfile password --no-sync
            $user ./cfxctl harden --out out --secret-file staging/tls.key --stop-signal INT \
                --ready-run 'pg_isready -t 600 -h 127.0.0.1 -p {port}' \
                --exercise 'psql -qX -v ON_ERROR_STOP=1 -f query.sql "{database}"' -- postgres {arguments}"#
        ),
    );
    (site, arguments, database)
}

#[test]
#[ignore = "a long run"]
fn soak_postgresql_with_tls_scram_and_pgcrypto() {
    assert_first_try(&postgresql_site().0.sandbox);
}

#[test]
#[ignore = "a long run"]
fn soak_gpg_encrypts_with_a_passphrase() {
    let sandbox = Sandbox::new();
    sandbox.write("phrase", "a throwaway phrase\n");
    sandbox.run(0, "mkdir -m 700 home");
    sandbox.harden(
        "--secret-file phrase -- gpg --homedir home --batch --no-autostart --s2k-count 65536 \
         --passphrase-file phrase --pinentry-mode loopback --symmetric --output - message1",
    );
    assert_first_try(&sandbox);
}

#[test]
#[ignore = "a long run"]
fn soak_sshd_with_a_login_shell() {
    let (sandbox, port) = (site().sandbox, free_port());
    let folder = sandbox.path("").display().to_string();
    for key in ["host", "client"] {
        sandbox.run(0, &format!("ssh-keygen -q -t ed25519 -N '' -f {key}"));
    }
    sandbox.write(
        "sshd.conf",
        format!(
            "ListenAddress 127.0.0.1:{port}\nHostKey {folder}host\nPidFile none\nStrictModes no\n\
             AuthorizedKeysFile {folder}client.pub\nLoginGraceTime 0\nSetEnv HOME={folder}\n"
        ),
    );
    // Root's server wants a folder for its unprivileged child.
    sandbox.shell(0, r#"[ "$UID" != 0 ] || mkdir -p /run/sshd"#);
    let login = format!(
        "echo id | ssh -F none -T -p {port} -i client -o BatchMode=yes -o StrictHostKeyChecking=no \
         -o UserKnownHostsFile=/dev/null 127.0.0.1"
    );
    sandbox.harden(&format!(
        "--secret-file host --ready tcp:{port} --exercise '{login}' \
         -- /usr/sbin/sshd -D -e -f {folder}sshd.conf"
    ));
    assert_first_try(&sandbox);
}

#[test]
#[ignore = "a long run"]
fn soak_ripgrep_searches_a_secret_folder() {
    let sandbox = Sandbox::new();
    sandbox.shell(0, "mkdir notes; for n in 1 2 3 4; do seq $n 7 9000 > notes/$n; done");
    sandbox.harden("--secret-file notes -- rg --no-config --sort path '4[0-9]+2$' notes");
    assert_first_try(&sandbox);
}

#[test]
#[ignore = "a long run"]
fn soak_python_serves_tls() {
    assert_first_try(&python_site().sandbox);
}

/// With `server.py`, hardened.
pub fn python_site() -> Site {
    let site = site();
    let server = format!(
        "import http.server, ssl\n\
         context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)\n\
         context.load_cert_chain('staging/tls.crt', 'staging/tls.key')\n\
         server = http.server.HTTPServer(('127.0.0.1', {}), http.server.SimpleHTTPRequestHandler)\n\
         server.socket = context.wrap_socket(server.socket, server_side=True)\n\
         server.serve_forever()\n",
        site.port
    );
    site.sandbox.write("server.py", server);
    site.sandbox.write("index.html", "Hello\n");
    site.harden_for_https("", "", "/usr/bin/python3 server.py");
    site
}
