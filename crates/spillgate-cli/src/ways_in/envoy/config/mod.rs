//! envoyproxy/ratelimit's configuration: where its files are, and what they hold.

mod read;
mod tree;
mod yaml;

use std::fmt;
use std::fs::{self, File};
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use encoding_rs_io::DecodeReaderBytes;
use foldhash::HashMap;
use spillgate::Limit;

use crate::settings::EnvoySettings;
use crate::words::plural;
use read::Reader;
pub use tree::{CounterKey, Level};

const MAX_FILE_BYTES: u64 = 16 << 20;
/// Also ends a loop of symbolic links.
const MAX_FOLDER_DEPTH: usize = 8;

/// The limits of every file. `Display` says them in words, one a line, and gives away no value.
#[derive(Default)]
pub struct Config {
    pub(super) domains: HashMap<String, Level>,
    pub(super) rules: Vec<Rule>,
    /// What upstream would pass over in silence, each with its file and line.
    pub warnings: Vec<String>,
}

/// A descriptor that has a `rate_limit`.
#[derive(Default)]
pub struct Rule {
    pub domain: String,
    /// The keys that lead to it, and its file and line.
    path: String,
    place: String,
    /// `None` is `unlimited`.
    pub limit: Option<Limit>,
    pub name: String,
    pub replaces: Vec<String>,
    pub is_shadow: bool,
    pub is_quota: bool,
}

impl Rule {
    /// Its name in metrics. It gives away no value.
    pub fn label(&self) -> String {
        match &*self.name {
            "" => format!("envoy/{}/{}", self.domain, self.path),
            name => format!("envoy/{}/{name}", self.domain),
        }
    }
}

/// The files and folders that the settings name.
#[derive(Clone)]
pub struct Sources {
    pub paths: Vec<PathBuf>,
    merges_domains: bool,
}

impl Sources {
    pub fn new(settings: &EnvoySettings) -> Self {
        Self {
            paths: settings.envoy_config.clone(),
            merges_domains: settings.merges_domains(),
        }
    }

    /// Every file, in the order in which they are read.
    pub fn files(&self) -> anyhow::Result<Vec<PathBuf>> {
        let mut files = Vec::new();
        for path in &self.paths {
            let before = files.len();
            list(path, 0, &mut files)?;
            // That is how a folder looks while its files are being replaced.
            ensure!(files.len() > before, "{} holds no files", path.display());
        }
        Ok(files)
    }

    pub fn load(&self) -> anyhow::Result<Config> {
        let mut reader = Reader::default();
        reader.merges_domains = self.merges_domains;
        for path in self.files()? {
            let name = path.display().to_string();
            reader.add(&name, &text_of(&path).context(name.clone())?)?;
        }
        Ok(reader.config)
    }
}

/// As upstream does, takes every file in a folder and below it, whatever its ending. Hidden ones
/// are left out: a ConfigMap keeps a second copy of each file in one, and editors their backups.
fn list(path: &Path, depth: usize, files: &mut Vec<PathBuf>) -> anyhow::Result<()> {
    if !path.is_dir() {
        files.push(path.to_owned());
        return Ok(());
    }
    let name = path.display();
    ensure!(
        depth < MAX_FOLDER_DEPTH,
        "{name}: folders are nested more than {MAX_FOLDER_DEPTH} deep"
    );
    let mut names: Vec<_> = fs::read_dir(path)
        .and_then(|entries| entries.map(|entry| Ok(entry?.file_name())).collect())
        .with_context(|| format!("{name}: cannot be read"))?;
    names.retain(|name| !matches!(name.as_encoded_bytes(), [b'.' | b'#', ..] | [.., b'~']));
    names.sort();
    (names.iter()).try_for_each(|name| list(&path.join(name), depth + 1, files))
}

fn text_of(path: &Path) -> anyhow::Result<String> {
    let mut text = String::new();
    File::open(path)
        .and_then(|file| {
            let mut decoded = DecodeReaderBytes::new(file).take(MAX_FILE_BYTES + 1);
            decoded.read_to_string(&mut text)
        })
        .context("cannot be read")?;
    let mebibytes = MAX_FILE_BYTES >> 20;
    ensure!(
        text.len() as u64 <= MAX_FILE_BYTES,
        "is larger than {mebibytes} MiB"
    );
    Ok(text)
}

impl Config {
    /// Its size in words.
    pub fn summary(&self) -> String {
        let domains = plural(self.domains.len() as u64, "domain");
        format!("{} in {domains}", plural(self.rules.len() as u64, "limit"))
    }
}

impl fmt::Display for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for rule in &self.rules {
            write!(f, "{} ({}): ", rule.domain.escape_debug(), rule.path)?;
            match rule.limit {
                Some(limit) => write!(f, "{limit}")?,
                None => f.write_str("unlimited")?,
            }
            if !rule.name.is_empty() {
                write!(f, "; named {:?}", rule.name)?;
            }
            for name in &rule.replaces {
                write!(f, "; replaces {name:?}")?;
            }
            if rule.is_quota {
                f.write_str("; a quota")?;
            }
            if rule.is_shadow {
                f.write_str("; shadow, so it never rejects")?;
            }
            writeln!(f, " [{}]", rule.place)?;
        }
        Ok(())
    }
}
