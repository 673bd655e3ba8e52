//! New values of secrets and of configuration, and a new key for the operator.

use std::fs;
use std::process::Command;

use cfx_formats::document::Document;
use cfx_formats::enrollment::Health;
use cfx_formats::receipts::OperatorKey;

use super::service::{SECRET, SERVER, Service};
use crate::image_builder::succeed;
use crate::project::{Project, assert_fails};

const CONFIGURATION: &str = "files = [{ path = '/conf', staging = 'conf', production = 'conf' }]\n";

fn configure(service: &Service, more: &str) {
    let source = "{ command = ['cat', 'vault'] }";
    service.configure_with(&format!("{CONFIGURATION}{more}"), |it| {
        it.replace("'production.key'", source)
    });
}

#[test]
fn a_secret_rotates_within_a_release_and_a_bad_one_changes_nothing() {
    let service = Service::new();
    service.0.write("vault", SECRET).write("conf", "password on\n");
    configure(&service, "");
    let main = format!("test \"$(cat /run/key)\" != bad || exit 4; {SERVER}");
    service.release("1", &main);
    service.run(&["enroll", "vm", "a"]);
    let (release, key) = (service.status("a").release, || service.ask("a", "cat /run/key"));
    assert_eq!(key(), SECRET);
    assert!(service.run(&["rollout"]).contains("0 to update"));

    service.0.write("vault", "second");
    assert!(service.run(&["rollout"]).contains("1 to update"));
    assert_eq!((&service.status("a").release, &*key()), (&release, "second"));

    fs::remove_file(service.0.folder.join("vault")).unwrap();
    assert_fails(&mut service.0.on_workload(&["rollout"]), 2, &["`cat vault`", "No such file"]);
    // With another size the guest would be replaced, and its copy of the old value with it.
    for (more, version) in [("", "1"), ("guest.cpus = 2", "2")] {
        configure(&service, more);
        service.release(version, &main);
        service.0.write("vault", "bad");
        assert_fails(&mut service.0.on_workload(&["rollout"]), 1, &["was rolled back", "status 4"]);
        assert_eq!((service.status("a").health, &*key()), (Health::Healthy, "second"));
    }

    configure(&service, "");
    service.release("1", &main);
    service.0.write("vault", "second").write("conf", "password off\n");
    service.run(&["rollout"]);
    assert_ne!(service.status("a").release, release);
    service.run(&["rollback"]);
    assert_eq!(service.status("a").release, release);
    assert_eq!(service.ask("a", "cat /conf"), "password on\n");

    // A value that only the new release can use needs a source of its own.
    service.0.write("other", "bad");
    service.configure_with("guest.memory_mib = 80", |it| {
        it.replace("'production.key'", "'other'").replace("guest.memory_mib = 64", "")
    });
    service.release("3", SERVER);
    assert!(service.run(&["rollout"]).contains("a: relaunch"));
    assert_eq!(key(), "bad");
}

#[test]
fn the_operators_key_is_encrypted_as_openssl_would_and_keeps_its_predecessors() {
    let project = Project::plain();
    let with = |passphrase: &str, verb: &str| {
        let mut command = project.cfxctl(&["key", verb, "--json"]);
        command.env("CFX_PASSPHRASE_COMMAND", format!("printf '{passphrase}\\r\\n'"));
        command
    };
    let key = |mut command: Command| OperatorKey::from_json(&succeed(&mut command)).unwrap();
    let first = key(project.cfxctl(&["key", "show", "--json"]));
    assert_fails(&mut project.cfxctl(&["key", "encrypt"]), 2, &["CFX_PASSPHRASE_COMMAND"]);
    assert!(!first.encrypted && key(with("open sesame", "encrypt")).encrypted);
    assert_fails(&mut project.cfxctl(&["key", "show"]), 2, &["needs a passphrase"]);
    assert_fails(&mut with("wrong", "rotate"), 2, &["does not open it"]);

    let second = key(with("open sesame", "rotate"));
    assert!(second.encrypted && second.key != first.key && second.retired == [first.key]);
    let mut openssl = Command::new("openssl");
    openssl.args(["pkey", "-pubout", "-passin", "pass:open sesame", "-in"]).arg(&second.path);
    assert_eq!(succeed(&mut openssl), second.pem.replace('\r', "").as_bytes());
    key(with("open sesame", "decrypt"));
    assert_eq!(
        key(project.cfxctl(&["key", "show", "--json"])),
        OperatorKey { encrypted: false, ..second }
    );
}
