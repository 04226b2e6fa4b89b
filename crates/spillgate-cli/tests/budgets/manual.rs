//! Runs the recipes of docs/budgets.md as they are printed. spillgate-manual runs those in Rust.

use std::fs;
use std::process::Command;

use crate::fleet::*;

/// The blocks of `text` that are fenced as `language`.
fn blocks<'t>(text: &'t str, language: &str) -> Vec<&'t str> {
    let fenced = text.split("```").skip(1).step_by(2);
    fenced
        .filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n'))
        .collect()
}

/// In `shown`, `…` stands for any text.
fn fits(shown: &str, line: &str) -> bool {
    let Some((start, rest)) = shown.split_once('…') else {
        return shown == line;
    };
    line.strip_prefix(start).is_some_and(|line| {
        (0..=line.len()).any(|at| line.get(at..).is_some_and(|tail| fits(rest, tail)))
    })
}

#[test]
#[ignore = "needs curl and jq: run scripts/test"]
fn each_recipe_prints_what_the_page_shows() {
    let page = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/budgets.md");
    let page = fs::read_to_string(page).unwrap();
    let mut recipes = 0;
    for section in page.split("\n## ") {
        let (policy, session) = (
            blocks(section, "toml").concat(),
            blocks(section, "console").concat(),
        );
        if policy.is_empty() && session.is_empty() {
            continue;
        }
        let server = Server::with_policy(&policy, &[]);
        let session = session.replace("127.0.0.1:8080", &server.address.to_string());
        let is_typed = |line: &&str| line.starts_with("$ ") || line.starts_with(' ');
        let (typed, shown): (Vec<_>, Vec<_>) = session.lines().partition(is_typed);
        let script = typed.iter().map(|line| line.trim_start_matches("$ "));
        let script = Vec::from_iter(script).join("\n");
        let mut shell = Command::new("bash");
        shell
            .args(["-euo", "pipefail", "-c", &script])
            .env("no_proxy", "*");
        let output = shell.output().unwrap();
        assert!(output.status.success(), "{script}\n{output:?}");
        let printed = String::from_utf8(output.stdout).unwrap();
        let is_as_shown = printed.lines().count() == shown.len()
            && (shown.iter().zip(printed.lines())).all(|(shown, line)| fits(shown, line));
        assert!(
            is_as_shown && !shown.is_empty(),
            "{session}\nprinted:\n{printed}"
        );
        recipes += 1;
    }
    assert_eq!(recipes, 6);
}
