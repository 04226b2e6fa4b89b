//! Imports run one way, so that each part can be read, and changed, without those above it.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

/// A module's or an item's path below the crate's root.
type Name = Vec<String>;

#[test]
fn the_binarys_modules_form_no_cycle() {
    assert_no_cycle("src", &["", "runtime", "ways_in"]);
}

#[test]
fn the_librarys_modules_form_no_cycle() {
    assert_no_cycle("../spillgate/src", &["", "policy"]);
}

/// Looks among the children of each of `parents`. The crate's root is `""`.
fn assert_no_cycle(folder: &str, parents: &[&str]) {
    let mut sources = Sources::default();
    sources.read(&Path::new(env!("CARGO_MANIFEST_DIR")).join(folder), &[]);
    for parent in parents {
        let child = |name: &Name| match &name[..] {
            [first, ..] if parent.is_empty() => Some(first.clone()),
            [first, second, ..] if first == parent => Some(second.clone()),
            _ => None,
        };
        let edge = |(user, used): &(Name, Name)| {
            let ends = (child(user)?, child(sources.home_of(used))?);
            let example = format!("{} uses {}", user.join("::"), used.join("::"));
            (ends.0 != ends.1).then_some((ends, example))
        };
        let mut edges = BTreeMap::from_iter(sources.imports.iter().filter_map(edge));
        assert!(!edges.is_empty(), "no imports were found in {parent:?}");
        // An import is on no cycle if nothing imports its user, or what it uses imports nothing.
        loop {
            let (users, used): (Vec<_>, Vec<_>) = edges.keys().cloned().unzip();
            edges.retain(|(from, to), _| used.contains(from) && users.contains(to));
            if edges.len() == users.len() {
                break;
            }
        }
        assert!(edges.is_empty(), "a cycle among {:#?}", edges.values());
    }
}

#[derive(Default)]
struct Sources {
    /// Each module, with each path that it names through `crate` or `super`.
    imports: Vec<(Name, Name)>,
    /// What each `pub use` stands for.
    exports: BTreeMap<Name, Name>,
}

impl Sources {
    fn read(&mut self, folder: &Path, parent: &[String]) {
        for entry in fs::read_dir(folder).unwrap() {
            let path = entry.unwrap().path();
            let stem = path.file_stem().unwrap().to_str().unwrap();
            let mut module = parent.to_vec();
            module.extend((!["mod", "lib", "main"].contains(&stem)).then(|| stem.to_owned()));
            if path.is_dir() {
                self.read(&path, &module);
            } else if path.extension().is_some_and(|it| it == "rs") {
                self.add(&module, &code_of(&path));
            }
        }
    }

    fn add(&mut self, module: &[String], code: &str) {
        let starts = (code.match_indices("crate::")).chain(code.match_indices("super::"));
        for (at, _) in starts.filter(|(at, _)| !code[..*at].ends_with("::")) {
            for path in paths(&code[at..]).0 {
                self.imports.push((module.into(), absolute(module, &path)));
            }
        }
        for path in code.split("pub use ").skip(1).flat_map(|it| paths(it).0) {
            let alias = absolute(module, &path[path.len() - 1..]);
            self.exports.insert(alias, absolute(module, &path));
        }
    }

    /// `crate::Limit` is an import of the module that defines it.
    fn home_of<'a>(&'a self, name: &'a Name) -> &'a Name {
        let export = (1..=name.len()).find_map(|length| self.exports.get(&name[..length]));
        (export.filter(|it| *it != name)).map_or(name, |it| self.home_of(it))
    }
}

/// Without comments, and without the tests at the end, which may use anything.
fn code_of(file: &Path) -> String {
    let text = fs::read_to_string(file).unwrap();
    let lines = text.lines().take_while(|line| *line != "mod tests {");
    Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n")
}

fn absolute(module: &[String], path: &[String]) -> Name {
    let mut name = module.to_vec();
    for part in path {
        match part.as_str() {
            "self" => {}
            "crate" => name.clear(),
            "super" => _ = name.pop(),
            _ => name.push(part.clone()),
        }
    }
    name
}

/// The paths in the tree that `text` starts with, such as `a::{b, c::d}`, and the text after it.
fn paths(text: &str) -> (Vec<Name>, &str) {
    let text = text.trim_start();
    if let Some(mut rest) = text.strip_prefix('{') {
        let mut all = Vec::new();
        loop {
            let (more, after) = paths(rest);
            all.extend(more);
            let (mark, after) = after[after.find([',', '}']).unwrap()..].split_at(1);
            if mark == "}" {
                return (all, after);
            }
            rest = after;
        }
    }
    let end = text.find(|c: char| !c.is_alphanumeric() && c != '_');
    let (first, rest) = text.split_at(end.unwrap_or(text.len()));
    let (mut all, rest) = match rest.strip_prefix("::") {
        Some(rest) => paths(rest),
        None => (vec![Name::new()], rest),
    };
    all.iter_mut().for_each(|it| it.insert(0, first.into()));
    (all, rest)
}
