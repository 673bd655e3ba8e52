//! JIT compilers and FIPS modules are refused with the reason, and their harmless kin are not.

use std::fs;

use cfx_formats::report::{OpenKind, Report, Verdict};

use crate::bad_input::assert_refused;
use crate::harness::{Sandbox, text};

fn warns_of_generated_code(report: &Report) -> bool {
    let mut warnings = report.open.iter().filter(|item| item.kind == OpenKind::AnalyzerWarning);
    warnings.any(|item| item.detail.contains("JIT"))
}

#[test]
fn marks_refuse_a_program_before_it_runs() {
    let sandbox = Sandbox::new();
    for (symbol, string, cause) in [
        ("JLI_Launch", "", "Java, which needs a JIT"),
        ("_ZN2v87Isolate10InitializeEPS0_", "", "Node.js), which needs a JIT"),
        ("plain", "hostfxr_main_startupinfo", ".NET, which needs a JIT"),
        ("BORINGSSL_integrity_test", "", "AWS-LC, which checks its own code"),
        ("plain", "FIPS integrity test", "which checks its own code"),
        ("OSSL_provider_init", "module-mac", "OpenSSL's FIPS provider"),
    ] {
        let flags = format!(r#"-DSYMBOL={symbol} '-DTEXT="{string}"' -rdynamic -s -o marked"#);
        sandbox.compile_with("cc", "programs/marked", &flags);
        let said = text(&sandbox.run(2, "cfxctl harden --out out -- ./marked").stderr);
        assert!(said.lines().count() == 1 && said.contains(cause), "{said}");
        assert!(!sandbox.path("out").exists());
    }
    assert_refused(&sandbox, "-- luajit -e print(1)", &["LuaJIT", "-joff"]);
}

#[test]
fn a_fips_provider_is_refused_when_it_is_loaded() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/opener");
    let flags = r#"-DSYMBOL=OSSL_provider_init '-DTEXT="module-mac"' -shared -fPIC -o fips.so"#;
    sandbox.compile_with("cc", "programs/marked", flags);
    let arguments = "-- ./opener ./fips.so OSSL_provider_init";
    assert_refused(&sandbox, arguments, &["fips.so", "FIPS provider", "without FIPS"]);
}

#[test]
fn an_unknown_jit_is_refused_only_if_the_program_fails_without_it() {
    let sandbox = Sandbox::new();
    sandbox.compile_with("musl-gcc", "programs/compiler", "-static -o compiler");
    assert_refused(&sandbox, "-- ./compiler", &["compiler needs its JIT", "status 3", "switch"]);
    assert!(warns_of_generated_code(&sandbox.harden("-- ./compiler or-interpret")));
    sandbox.assert_same_output("./compiler", "out/bin/compiler", "or-interpret");
}

#[test]
fn pcre2_falls_back_and_is_accepted() {
    let sandbox = Sandbox::new();
    let arguments = r"-P 'ro+t\b' /etc/passwd";
    let report = sandbox.harden(&format!("-- grep {arguments}"));
    assert!(warns_of_generated_code(&report), "{:#?}", report.open);
    sandbox.assert_same_output("grep", "out/bin/grep", arguments);
}

#[test]
fn go_is_refused_in_fips_mode() {
    let sandbox = Sandbox::new();
    let harden = |built_in: &str, settings: &str| {
        // What Go 1.24 and later put into a program. Debian 12 has an older one.
        let marks = format!(r"go fips object v1\n\nbuild\tDefaultGODEBUG={built_in}\n");
        sandbox.compile_with(
            "cc",
            "programs/marked",
            &format!(r#"-DSYMBOL=plain '-DTEXT="{marks}"' -o marked"#),
        );
        let mut command = sandbox.command("cfxctl harden --out out -- ./marked");
        text(&command.env("GODEBUG", settings).output().unwrap().stderr)
    };
    assert!(
        harden("a=1", "fips140=off,fips140=only").contains("because GODEBUG has fips140=only.")
    );
    assert!(harden("fips140=on,a=1", "b=2").contains("because it was built with fips140=on."));
    assert!(harden("fips140=on", "fips140=off").contains("Running the hardened program"));
}

#[test]
fn dormant_fips_code_is_accepted_until_it_is_switched_on() {
    let sandbox = Sandbox::new();
    sandbox.compile("programs/opener");
    let gcrypt = "libgcrypt.so.20 gcry_check_version";
    for (variable, command, cause) in [
        ("LIBGCRYPT_FORCE_FIPS_MODE", "gpgv --version", "LIBGCRYPT_FORCE_FIPS_MODE is set"),
        ("LIBGCRYPT_FORCE_FIPS_MODE", &format!("./opener {gcrypt}"), "libgcrypt.so"),
        ("UNRELATED", "./opener libsoftokn3.so FC_GetFunctionList", "libsoftokn3.so"),
    ] {
        let script = format!("{variable}=1 $CFXCTL harden --out out -- {command}");
        let said = text(&sandbox.shell(2, &script).stderr);
        assert!(said.contains(cause) && said.contains("runs in FIPS mode"), "{said}");
        assert!(fs::symlink_metadata(sandbox.path("out")).is_err());
    }
    let report =
        sandbox.harden(&format!("-- ./opener {gcrypt} libsoftokn3.so NSC_GetFunctionList"));
    assert_ne!(report.verification.verdict, Verdict::Differs);
}
