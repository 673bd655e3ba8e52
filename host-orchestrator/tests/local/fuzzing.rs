//! The search for libraries, on seeded mutations of a program, its library and `ld.so.cache`.

use std::fs;
use std::ops::Range;
use std::path::Path;

use cfxctl::pipeline::plan::linking::Linker;
use cfxctl::system::root::Root;

use crate::harness::Sandbox;

fn fuzz(cases: Range<u64>) {
    let sandbox = Sandbox::new();
    sandbox
        .shell(0, "mkdir -p root/etc root/opt root/cached && echo /cached > root/etc/ld.so.conf");
    let small = "-nostdlib -fuse-ld=lld -shared -fPIC -Wl,--no-as-needed,-z,undefs";
    for flags in [
        "-Wl,-soname,libfar.so.1 -o root/cached/libfar.so.1",
        "-Wl,-soname,libnear.so -o root/opt/libnear.so root/cached/libfar.so.1",
        "-Wl,-rpath,$ORIGIN/opt:/nowhere -o root/program root/opt/libnear.so",
    ] {
        sandbox.compile_with("cc", "programs/empty", &format!("{small} {flags}"));
    }
    fs::copy("/etc/ld.so.cache", sandbox.path("root/etc/ld.so.cache")).unwrap();
    let libraries = || {
        let linker = Linker::new(Root::new(&sandbox.path("root"), Path::new("/")), None);
        linker.preflight(Path::new("/program")).map(|process| process.libraries.len())
    };
    assert_eq!(libraries().unwrap(), 2);

    let files = ["root/program", "root/opt/libnear.so", "root/etc/ld.so.cache"];
    let (count, mut refused) = (cases.end - cases.start, 0);
    for case in cases {
        let mut random = fastrand::Rng::with_seed(case);
        let name = files[random.usize(..files.len())];
        let intact = sandbox.read(name);
        let mut damaged = intact.clone();
        let reach = random.choice([64, 2048, usize::MAX]).unwrap().min(damaged.len());
        for _ in 0..random.usize(1..12) {
            let values = [0, 0xff, 0x80, b':', b'/', b'$', random.u8(..)];
            damaged[random.usize(..reach)] = values[random.usize(..values.len())];
        }
        if random.usize(..10) == 0 {
            damaged.truncate(random.usize(..damaged.len()));
        }
        sandbox.write(name, damaged);
        refused += u64::from(libraries().is_err());
        sandbox.write(name, intact);
    }
    assert!((count / 20..count * 9 / 10).contains(&refused), "{refused} of {count} were refused");
}

#[test]
fn damaged_programs_and_caches_cause_no_panic() {
    fuzz(0..2000);
}

#[test]
#[ignore = "takes minutes"]
fn soak_damaged_programs_and_caches() {
    fuzz(2000..100_000);
}
