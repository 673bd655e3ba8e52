//! Sessions and the profiles that they give.

use std::fs;
use std::path::Path;

use cfx_analyzer::{Error, Session, Subject};
use cfx_formats::profile::sha256_hex;
use cfx_formats::settings::Secrets;

use crate::harness::{KEY, Run};

#[test]
fn a_profile_lists_every_program_and_library_and_the_output_is_untouched() {
    let run = Run::of_file("/bin/sh".into());
    fs::copy("/bin/dd", run.path("my\ndd")).unwrap();
    let seen = run.observe(&["-c", "./my?dd if=key conv=swab status=none; /bin/echo"]);
    let swapped: Vec<u8> =
        KEY.chunks(2).flat_map(|pair| [pair[1], pair[0]]).chain(*b"\n").collect();
    assert_eq!(seen.output.stdout, swapped);

    let modules = &seen.observation.profile.modules;
    assert!(modules.is_sorted_by_key(|module| &module.path));
    let mut roles = Vec::new();
    for module in modules {
        assert_eq!(module.path, module.path.canonicalize().unwrap());
        assert_eq!(module.sha256, sha256_hex(&fs::read(&module.path).unwrap()));
        let name = module.path.file_name().unwrap().to_str().unwrap();
        roles.push((name, module.program, module.program_held_secrets));
    }
    roles.sort_unstable();
    let expected = [
        ("dash", true, false),
        ("echo", true, false),
        ("ld-linux-x86-64.so.2", false, false),
        ("libc.so.6", false, false),
        ("my\ndd", true, true),
    ];
    assert_eq!(roles, expected);
}

#[test]
fn merged_profiles_equal_the_profile_of_both_commands_in_one_session() {
    let run = Run::of("repeats");
    let mut merged = run.observe(&["two_states"]);
    assert_eq!(merged.site("locked").executions, 0);
    merged.observation.profile.merge(&run.observe(&["atomics"]).observation.profile).unwrap();

    let session = run.session();
    let [_, output] = ["two_states", "atomics"].map(|case| run.command(&session, &[case]).output());
    let together = run.finish(session, output.unwrap());
    for (label, count) in [("alternating", 10), ("locked", 3)] {
        assert_eq!(merged.site(label).secret_stores, count);
        assert_eq!(merged.site(label), together.site(label));
    }
}

#[test]
fn a_session_without_a_run_or_with_a_damaged_journal_is_an_error() {
    let run = Run::of_file("/bin/true".into());
    assert!(matches!(run.session().finish(Path::new("/")), Err(Error::NeverStarted)));
    let session = run.session();
    fs::write(run.path("session/journal"), [0xff; 4096]).unwrap();
    assert!(matches!(session.finish(Path::new("/")), Err(Error::Incomplete(_))));
}

#[test]
fn unusable_settings_are_refused_before_anything_is_written() {
    let parent = tempfile::tempdir().unwrap();
    let folder = parent.path().join("session");
    let create = |seen_as: &str, socket: &str| {
        let secrets = Secrets { sockets: vec![socket.into()], ..Secrets::default() };
        Session::create(&folder, seen_as.as_ref(), &secrets, &[], Subject::Original)
    };
    for seen_as in ["relative", "/a;b", "/'\"`"] {
        assert!(matches!(create(seen_as, "tcp:1"), Err(Error::UnusableFolder(_))));
    }
    for socket in ["", "tcp:", "tcp:0", "tcp:65536"] {
        assert!(matches!(create("/a", socket), Err(Error::BadSocket(_))));
    }
    assert!(!folder.exists());
}
