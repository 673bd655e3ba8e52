//! Each source of secrets, and the kernel's writes.

use std::fs::File;
use std::net::TcpListener;
use std::os::fd::OwnedFd;

use crate::harness::Run;

#[test]
fn a_secret_file_is_known_by_any_name_descriptor_and_call() {
    let mut run = Run::of("sources");
    run.secrets.files.push("/missing key".into());
    let seen = run.observe(&["files"]);
    seen.assert_probes(14);
    assert_eq!(seen.observation.unread_secrets, ["/missing key"]);
}

#[test]
fn a_secret_file_may_be_replaced_and_unlinked() {
    Run::of("sources").observe(&["replaced_file"]).assert_probes(1);
}

#[test]
fn a_secret_folder_covers_what_lies_in_it_or_is_opened_through_it() {
    let mut run = Run::of("sources");
    std::fs::create_dir(run.path("keys")).unwrap();
    run.secrets.files = vec![run.path("keys")];
    let seen = run.observe(&["folder"]);
    seen.assert_probes(3);
    assert_eq!(seen.observation.unread_secrets, [""; 0]);
}

#[test]
fn a_variable_is_secret_by_its_whole_name_and_is_known_to_be_read_or_not() {
    let mut run = Run::of("sources");
    run.secrets.files.clear();
    run.secrets.variables = ["PASSWORD", "UNREAD", "UNSET"].map(String::from).into();
    run.suspects = ["PASSWORD_FILE", "TOKEN"].map(String::from).into();
    let session = run.session();
    let values = ["PASSWORD", "PASSWORD_FILE", "TOKEN", "UNREAD"].map(|name| (name, "hunter2"));
    let output = run.command(&session, &["variables"]).envs(values).output();
    let seen = run.finish(session, output.unwrap());
    seen.assert_probes(4);
    assert_eq!(seen.observation.unread_secrets, ["variable UNREAD", "variable UNSET"]);
    assert_eq!(seen.observation.read_suspects, ["PASSWORD_FILE"]);
}

#[test]
fn connections_to_a_secret_socket_bring_secrets() {
    let mut run = Run::of("sources");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    run.secrets.files.clear();
    run.secrets.sockets =
        vec![run.path("agent").display().to_string(), format!("tcp:{port}"), "@unused".into()];
    let session = run.session();
    let output = run.command(&session, &["sockets"]).stdin(OwnedFd::from(listener)).output();
    let seen = run.finish(session, output.unwrap());
    seen.assert_probes(5);
    assert_eq!(seen.observation.unread_secrets, ["@unused"]);

    std::fs::remove_file(run.path("agent")).unwrap();
    run.observe(&["moved_daemon"]).assert_probes(1);
}

#[test]
fn a_secret_descriptor_is_what_the_command_inherited() {
    let mut run = Run::of("sources");
    run.secrets.files.clear();
    run.secrets.descriptors = vec![0, 9];
    let session = run.session();
    let key = File::open(run.path("key")).unwrap();
    let output = run.command(&session, &["descriptor"]).stdin(key).output();
    let seen = run.finish(session, output.unwrap());
    seen.assert_probes(2);
    assert_eq!(seen.observation.unread_secrets, ["descriptor 9"]);
}

#[test]
fn randomness_is_secret_except_the_key_of_malloc() {
    let mut run = Run::of("sources");
    run.observe(&["randomness"]).assert_probes(6);
    run.secrets.randomness = false;
    let seen = run.observe(&["public_randomness"]);
    seen.assert_probes(1);
    assert!(seen.observation.profile.modules.iter().all(|module| !module.program_held_secrets));
}

#[test]
fn markers_classify_and_declassify() {
    Run::of("sources").observe(&["markers"]).assert_probes(5);
}

#[test]
fn what_the_kernel_writes_or_maps_is_public() {
    Run::of("sources").observe(&["kernel_writes"]).assert_probes(10);
}
