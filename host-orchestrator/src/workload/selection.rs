//! Chooses the programs of an image to harden.

use std::path::PathBuf;

use cfx_formats::profile::{ModuleProfile, Profile};
use cfx_formats::report::OpenKind;
use cfx_formats::settings::Masking;

use crate::pipeline::plan::Plan;
use crate::pipeline::plan::linking::{Error, Linker};

/// In an image a launcher takes its program's own path, so a shell or a listener that only starts a
/// program with secrets can stay as it is. To mask everything is to distrust the profile on that too.
pub fn plan(
    linker: &Linker,
    profile: &Profile,
    masking: &Masking,
    modules: &[PathBuf],
) -> Result<Plan, Error> {
    let programs = || profile.modules.iter().filter(|module| module.program);
    let keepers = programs().filter(|module| module.program_held_secrets);
    let keepers = keepers.map(|it| linker.preflight(&it.path)).collect::<Result<Vec<_>, _>>()?;
    if masking.mask_everything {
        return Plan::new(linker, &keepers, profile, modules);
    }
    let bystanders = || programs().filter(|module| !module.program_held_secrets);
    // Every library stays, since the profile does not say which process opened it.
    let is_needed = |module: &&ModuleProfile| !module.program || module.program_held_secrets;
    let needed = profile.modules.iter().filter(is_needed).cloned().collect();
    let mut plan = Plan::new(linker, &keepers, &Profile { modules: needed, ..*profile }, modules)?;
    plan.open.extend(bystanders().map(|program| {
        let path = program.path.display();
        OpenKind::UnhardenedProgram.item(format!("{path} runs unhardened: it held no secret"))
    }));
    Ok(plan)
}
