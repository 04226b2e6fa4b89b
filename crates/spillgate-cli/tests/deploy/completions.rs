//! The completion scripts.

use std::process::Command;

use crate::common::spillgate;

/// Sources the script, and calls the function that it registered as bash does on Tab.
const PRESS_TAB: &str = r#"
eval "$("$BINARY" completions bash)"
registered=$(complete -p spillgate)
registered=${registered#*-F }
COMP_WORDS=("$@")
COMP_CWORD=$(($# - 1))
"${registered%% *}" spillgate "${COMP_WORDS[COMP_CWORD]}" "${COMP_WORDS[COMP_CWORD - 1]}"
echo "${COMPREPLY[*]}"
"#;

fn offered_by_bash(line: &str) -> String {
    let output = Command::new("bash")
        .args(["--norc", "-c", PRESS_TAB, "bash"])
        .args(line.split(' '))
        .env("BINARY", env!("CARGO_BIN_EXE_spillgate"))
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(output.stderr.is_empty(), "{output:?}");
    String::from_utf8(output.stdout).unwrap().trim().into()
}

#[test]
#[ignore = "needs bash: run scripts/test"]
fn bash_completes_commands_flags_and_values() {
    for (line, offered) in [
        ("spillgate se", "serve"),
        ("spillgate serve --drain-", "--drain-delay --drain-timeout"),
        ("spillgate check --req", "--request"),
        ("spillgate replay --ht", "--html"),
        ("spillgate completions z", "zsh"),
    ] {
        assert_eq!(offered_by_bash(line), offered, "{line}");
    }
}

#[test]
fn every_shell_gets_the_flags() {
    for shell in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let output = spillgate().args(["completions", shell]).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        let script = String::from_utf8(output.stdout).unwrap();
        assert!(script.contains("on-store-error"), "{shell}");
    }
}

#[test]
fn an_unknown_shell_is_told_the_choices() {
    let output = spillgate().args(["completions", "csh"]).output().unwrap();
    assert!(!output.status.success());
    assert!(String::from_utf8_lossy(&output.stderr).contains("fish"));
}
