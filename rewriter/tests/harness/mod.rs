//! Hardens a program and its libraries without a profile.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use cfx_abi::cpuid::Features;
use cfx_formats::profile::sha256_hex;
use cfx_formats::settings::{Channels, Level, MaskGenerator, Masking, Optimize};
use cfx_rewriter::{
    LauncherModule, LauncherSpec, PublicInput, Sources, inspect, launcher, rewrite,
};

/// Masks only secrets, as a build does by default.
pub const SECRETS_ONLY: Masking = Masking {
    channels: Channels::CIPHERTEXT_ONLY,
    level: Level::Enhanced,
    masks: MaskGenerator::Weyl,
    mask_everything: false,
    optimize: Optimize::All,
};
pub const EVERYTHING: Masking = Masking { mask_everything: true, ..SECRETS_ONLY };
pub const BASELINE: Masking = Masking { optimize: Optimize::None, ..EVERYTHING };

/// An emptied folder under Cargo's target folder.
pub fn scratch(name: &str) -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("rewriter").join(name);
    let _ = fs::remove_dir_all(&folder);
    fs::create_dir_all(&folder).unwrap();
    folder
}

static STORE: LazyLock<PathBuf> = LazyLock::new(|| scratch("store"));

/// Each library is rewritten once for each masking, however many tests use it.
fn stored(original: &Path, masking: &Masking) -> LauncherModule {
    static WRITTEN: LazyLock<Mutex<HashMap<String, Arc<OnceLock<()>>>>> =
        LazyLock::new(Mutex::default);
    let original = original.canonicalize().unwrap();
    let file_name = sha256_hex(format!("{original:?} {masking:?}").as_bytes());
    let once = WRITTEN.lock().unwrap().entry(file_name.clone()).or_default().clone();
    once.get_or_init(|| {
        let hardened = rewrite(&fs::read(&original).unwrap(), None, masking).unwrap();
        fs::write(STORE.join(&file_name), hardened.elf).unwrap();
    });
    LauncherModule { original_paths: vec![original], file_name, launcher: None }
}

/// Writes a launcher of the same name into `folder`. `plugins` are libraries that the program opens itself.
pub fn harden(program: &Path, plugins: &[PathBuf], masking: &Masking, folder: &Path) -> PathBuf {
    harden_into(&STORE, program, plugins, masking, folder)
}

/// The same with the hardened files in `store`, where a test may change them.
pub fn harden_into(
    store: &Path,
    program: &Path,
    plugins: &[PathBuf],
    masking: &Masking,
    folder: &Path,
) -> PathBuf {
    // The cases read these two files to get masked bytes. Most other input is secret too.
    let sources = Sources {
        files: vec!["/dev/zero".into(), "/usr/include/stdio.h".into()],
        randomness: true,
        only_public: Some(PublicInput::default()),
        ..Sources::default()
    };
    write_launcher(store, sources, program, plugins, masking, folder)
}

/// The same with just these sources of secrets.
pub fn harden_for(sources: Sources, program: &Path, masking: &Masking, folder: &Path) -> PathBuf {
    write_launcher(&STORE, sources, program, &[], masking, folder)
}

fn write_launcher(
    store: &Path,
    sources: Sources,
    program: &Path,
    plugins: &[PathBuf],
    masking: &Masking,
    folder: &Path,
) -> PathBuf {
    let interpreter = inspect(&fs::read(program).unwrap()).unwrap().interpreter;
    let mut originals: Vec<PathBuf> =
        [program.into()].into_iter().chain(interpreter.clone()).collect();
    if let Some(interpreter) = &interpreter {
        let listing =
            String::from_utf8(run(Command::new(interpreter).arg("--list").arg(program)).stdout)
                .unwrap();
        originals.extend(
            listing
                .lines()
                .filter_map(|line| Some(line.split_once("=> ")?.1.rsplit_once(" (")?.0.into())),
        );
    }
    let path = folder.join(program.file_name().unwrap());
    let mut spec = LauncherSpec {
        store: store.into(),
        program: 0,
        drift_log: None,
        sources,
        interpreter: interpreter.map(|_| 1),
        cpu_features: Features::of_this_processor().0,
        modules: originals
            .iter()
            .chain(plugins)
            .map(|original| stored(original, masking))
            .collect(),
    };
    spec.modules[0].launcher = Some(path.clone());
    let _no_fork_while_open = FORKING.lock().unwrap();
    for LauncherModule { file_name, .. } in spec.modules.iter().filter(|_| store != *STORE) {
        fs::copy(STORE.join(file_name), store.join(file_name)).unwrap();
    }
    let mut file = fs::OpenOptions::new()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o755)
        .open(&path)
        .unwrap();
    std::io::Write::write_all(&mut file, &launcher(&spec).unwrap()).unwrap();
    drop(file);
    path
}

/// A child that another test forks would keep a launcher open for writing, and so unable to run.
static FORKING: Mutex<()> = Mutex::new(());

/// A program that spins is killed after a minute of processor time.
pub fn run(command: &mut Command) -> Output {
    let limit_time = || {
        let minute = libc::rlimit { rlim_cur: 60, rlim_max: 60 };
        // SAFETY: the call only reads `minute`.
        unsafe { libc::setrlimit(libc::RLIMIT_CPU, &minute) };
        Ok(())
    };
    // SAFETY: the closure makes one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(limit_time) };
    let forking = FORKING.lock().unwrap();
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
    drop(forking);
    child.unwrap_or_else(|error| panic!("{command:?}: {error}")).wait_with_output().unwrap()
}

pub fn assert_alike(original: &Output, hardened: &Output, what: &str) {
    let shown = |output: &Output| {
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        (
            output.status.to_string().replace(" (core dumped)", ""),
            text(&output.stdout),
            text(&output.stderr),
        )
    };
    assert_eq!(shown(hardened), shown(original), "{what}");
    assert_eq!(hardened.stdout, original.stdout, "{what}");
}
