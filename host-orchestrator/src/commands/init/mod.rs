//! `cfxctl init [--preset NAME] [--image IMAGE] [DIR]`

mod presets;
mod throwaways;

use std::ffi::OsString;
use std::io;
use std::path::{self, Path, PathBuf};
use std::process::Command;
use std::{fs, iter};

use cfx_formats::receipts::Written;
use clap::Args;
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};

use self::presets::{PRESETS, Preset, STARTER, as_on_this_machine};
use crate::oci::{self, Source};
use crate::system::carried::{self, File, carried};
use crate::system::environment;
use crate::system::janitor::Scratch;
use crate::system::tool;
use crate::terminal;
use crate::terminal::progress::Step;

const WORKLOAD: &str = "workload.toml";
const STAGING: &str = "staging";
const IMAGE: &str = "image";
/// How every carried `workload.toml` names its image.
const IMAGE_LINE: &str = "\nimage = \"image\"\n";
const IMAGE_SCRIPTS: [File; 4] = carried!(
    "images/build-preset-image.sh",
    "images/copy-programs.sh",
    "images/make-cluster.sh",
    "images/pack-image.sh"
);

#[derive(Debug, Args)]
pub struct Init {
    /// Write a working workload, with its configuration, throwaway staging keys and an image
    #[arg(long, value_name = "NAME", value_parser = preset_names())]
    preset: Option<&'static Preset>,
    /// Use this image, named as in workload.toml, instead of building one from this machine's
    /// Debian packages
    #[arg(long, value_name = "IMAGE")]
    image: Option<String>,
    /// The folder to write to. Nothing in it is overwritten
    #[arg(value_name = "DIR", default_value = ".")]
    folder: PathBuf,
    /// Print the files that were written as JSON
    #[arg(long)]
    json: bool,
}

fn preset_names() -> impl TypedValueParser<Value = &'static Preset> {
    let names = PRESETS.iter().map(|preset| PossibleValue::new(preset.name).help(preset.about));
    let find = |name: String| PRESETS.iter().find(|preset| preset.name == name).ok_or("no preset");
    PossibleValuesParser::new(names).try_map(find)
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0} exists, and init overwrites nothing; move it away, or name another folder")]
    Exists(PathBuf),
    #[error("cannot write to {folder}: {cause}")]
    Folder { folder: PathBuf, cause: io::Error },
    #[error("the image {name}: {cause}")]
    Image { name: String, cause: oci::Error },
    #[error(
        "{program} is missing; as root, run: apt-get install {package}; or name an image with --image"
    )]
    NotInstalled { program: String, package: &'static str },
    #[error("cannot write the workload: {0}")]
    Write(#[from] io::Error),
    #[error(transparent)]
    Tool(#[from] tool::Error),
}

pub fn init(options: &Init) -> Result<(), Error> {
    let (preset, folder) = (options.preset.unwrap_or(&STARTER), &options.folder);
    let image = options.image.as_deref().map(|name| as_seen_from(folder, name)).transpose()?;
    let programs = if image.is_some() { &[] } else { preset.programs };
    let mut entries: Vec<_> = preset.files.iter().map(|(path, _)| file_name(path)).collect();
    entries.extend((!preset.throwaways.is_empty()).then_some(STAGING));
    entries.extend((!programs.is_empty()).then_some(IMAGE));
    check_vacant(folder, &entries)?;
    let mut needs =
        programs.iter().map(|&(program, package)| (as_on_this_machine(program), package));
    if let Some((program, package)) = needs.find(|(program, _)| !Path::new(program).exists()) {
        return Err(Error::NotInstalled { program, package });
    }

    let unwritable = |cause| Error::Folder { folder: folder.clone(), cause };
    fs::create_dir_all(folder).map_err(unwritable)?;
    let draft = tempfile::Builder::new().prefix(".cfx-init-").tempdir_in(folder);
    let draft = Scratch::adopt(&draft.map_err(unwritable)?.keep())?;
    let files = preset.files.iter().map(|&(path, bytes)| (file_name(path), bytes));
    carried::unpack(files, draft.path())?;
    if let Some(image) = &image {
        name_image(&draft.path().join(WORKLOAD), image)?;
    }
    preset.throwaways.iter().try_for_each(|it| it.make(&draft.path().join(STAGING)))?;
    if !programs.is_empty() {
        build_image(preset, draft.path())?;
    }
    // Building took a while.
    check_vacant(folder, &entries)?;
    entries.iter().try_for_each(|it| fs::rename(draft.path().join(it), folder.join(it)))?;
    Ok(announce(options, &entries)?)
}

fn file_name(path: &str) -> &str {
    path.rsplit_once('/').map_or(path, |(_, name)| name)
}

fn check_vacant(folder: &Path, entries: &[&str]) -> Result<(), Error> {
    let mut paths = entries.iter().map(|entry| folder.join(entry));
    paths.find(|path| fs::symlink_metadata(path).is_ok()).map(Error::Exists).map_or(Ok(()), Err)
}

/// On the command line a path starts at the current folder, and in a workload at the workload's.
fn as_seen_from(folder: &Path, name: &str) -> Result<String, Error> {
    let source = Source::parse(name, environment::with_home)
        .map_err(|cause| Error::Image { name: name.into(), cause })?;
    let Source::Local { path, tag } = source else { return Ok(name.into()) };
    let path = path::absolute(path)?;
    let inside = path.strip_prefix(path::absolute(folder)?).ok();
    let path = inside.map_or(path.clone(), |inside| Path::new(".").join(inside));
    Ok(iter::once(path.display().to_string()).chain(tag).collect::<Vec<_>>().join(":"))
}

fn name_image(workload: &Path, image: &str) -> io::Result<()> {
    // JSON's strings are TOML's too.
    let line = format!("\nimage = {}\n", serde_json::Value::from(image));
    fs::write(workload, fs::read_to_string(workload)?.replacen(IMAGE_LINE, &line, 1))
}

fn build_image(preset: &Preset, draft: &Path) -> Result<(), Error> {
    let step = Step::start(format_args!("Building an image with this machine's {}", preset.name));
    carried::unpack(IMAGE_SCRIPTS, draft)?;
    let mut arguments: Vec<OsString> = vec![draft.join(IMAGE_SCRIPTS[0].0).into(), IMAGE.into()];
    arguments.extend(preset.programs.iter().map(|(program, _)| as_on_this_machine(program).into()));
    let workload = draft.join(WORKLOAD);
    fs::write(&workload, as_on_this_machine(&fs::read_to_string(&workload)?))?;
    tool::run(Command::new("bash").args(arguments).current_dir(draft), "bash", |_| {})?;
    step.finish();
    Ok(())
}

fn announce(options: &Init, entries: &[&str]) -> io::Result<()> {
    let workload = options.folder.join(WORKLOAD);
    let quoted = terminal::quoted(workload.strip_prefix(".").unwrap_or(&workload));
    let next = if options.preset.is_some() { "Next" } else { "Fill it in, then" };
    let (names, folder) = (entries.join(", "), &options.folder);
    let text = format!(
        "Wrote {names} in {}\n{next}: cfxctl harden --workload {quoted}\n",
        folder.display()
    );
    let paths = entries.iter().map(|entry| folder.join(entry)).collect();
    terminal::print(&Written { paths }, &text, options.json)
}
