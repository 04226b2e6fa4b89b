//! Reading logs into [`Traffic`]. Blocks of a file are parsed on several threads at once.

mod access;
mod blocks;
mod csv;
mod entry;
mod json;
mod values;

use std::sync::Mutex;

use anyhow::{Context, bail, ensure};
use serde::Serialize;
use spillgate::policy::Policy;

use self::access::AccessLog;
pub use self::blocks::Blocks;
use self::blocks::{Block, MAX_LINE, OVERLONG};
use self::csv::{Line, Table};
pub use self::entry::{Entry, Field, Wanted, address};
use self::json::JsonLines;
use self::values::Cause;
use super::threads::{self, lock};
use super::traffic::{Batch, Catalogue, Gaps, Matcher, Run, Timeline, Traffic};
use crate::monitor::shown_key::{masked_excerpt, names_a_secret};
use crate::words::plural;

const UNREADABLE_SHOWN: usize = 5;
/// How far down a CSV header may be, under titles and comments.
const LINES_BEFORE_HEADER: usize = 50;

const EXPECTED: &str = "\
Expected one of:
  a common or combined log   192.0.2.1 - - [31/Jan/2025:12:00:59 +0000] \"GET / HTTP/1.1\" 200 5
  Envoy's default format, or an AWS ALB log
  JSON, one object a line    {\"time\":1738324859.25,\"key\":\"alice\"}   (jq -c '.[]' makes that of an array)
  CSV with a header          time,key,cost   (--time, --key and --cost name other columns)";

/// The lines that could not be read.
#[derive(Clone, Default, Serialize)]
pub struct Unreadable {
    pub count: u64,
    pub first: Vec<BadLine>,
}

#[derive(Clone, Serialize)]
pub struct BadLine {
    pub file: String,
    pub line: u64,
    pub cause: String,
    /// It may hold secrets, so it is for the terminal only.
    #[serde(skip)]
    pub text: String,
}

impl Unreadable {
    fn add(&mut self, later: Self) {
        self.count += later.count;
        self.first.extend(later.first);
        self.first.truncate(UNREADABLE_SHOWN);
    }

    /// The count, and then a line for each of the first few.
    pub fn in_words(&self) -> String {
        let mut text = format!("{} could not be read", plural(self.count, "line"));
        for bad in &self.first {
            text += &format!("\n  {}:{}: {}: {}", bad.file, bad.line, bad.cause, bad.text);
        }
        text
    }
}

/// Gathers the requests of any number of logs.
pub struct Reader<'a> {
    wanted: &'a Wanted,
    policy: &'a Policy,
    keeps_lines: bool,
    catalogue: Mutex<Catalogue>,
    runs: Vec<Run>,
    files: Vec<String>,
    unreadable: Unreadable,
    gaps: Gaps,
}

/// What came of one block. Its line numbers count from the block's start.
#[derive(Default)]
struct Parsed {
    index: usize,
    lines: u32,
    run: Option<Run>,
    unreadable: Unreadable,
}

impl<'a> Reader<'a> {
    /// With `keeps_lines`, each request remembers the line that it was on.
    pub fn new(wanted: &'a Wanted, policy: &'a Policy, keeps_lines: bool) -> Self {
        Self {
            wanted,
            policy,
            keeps_lines,
            catalogue: Mutex::new(Catalogue::new(policy)),
            runs: Vec::new(),
            files: Vec::new(),
            unreadable: Unreadable::default(),
            gaps: Gaps::default(),
        }
    }

    pub fn read(&mut self, name: &str, blocks: Blocks) -> anyhow::Result<()> {
        let mut parsed = self.parse(blocks).with_context(|| name.to_owned())?;
        parsed.sort_unstable_by_key(|block| block.index);
        let (runs_before, mut lines_before) = (self.runs.len(), 0);
        let mut own = Unreadable::default();
        for mut block in parsed {
            let placed = |run: Run| run.placed(self.files.len(), lines_before);
            self.runs.extend(block.run.map(placed));
            for bad in &mut block.unreadable.first {
                (bad.file, bad.line) = (name.to_owned(), lines_before + bad.line);
            }
            own.add(block.unreadable);
            lines_before += u64::from(block.lines);
        }
        if self.runs.len() == runs_before && own.count > 0 {
            bail!("no request found in {name}: {}\n{EXPECTED}", own.in_words());
        }
        self.unreadable.add(own);
        self.files.push(name.to_owned());
        Ok(())
    }

    pub fn finish(self) -> anyhow::Result<Traffic> {
        let Some(timeline) = Timeline::new(self.runs) else {
            let files = self.files.join(", ");
            bail!("no request found in {files}: it is empty, or has only a header\n{EXPECTED}");
        };
        for (field, flag, name) in self.wanted.named() {
            ensure!(
                self.gaps.has(field),
                "no line has {name:?}, which {flag} names"
            );
        }
        let catalogue = std::mem::take(&mut *lock(&self.catalogue));
        // A column called just `key` is the usual one, and says nothing about its values.
        let column = (self.wanted.key.as_deref()).filter(|it| !it.eq_ignore_ascii_case("key"));
        Ok(Traffic {
            has_secret_keys: column.is_some_and(names_a_secret),
            timeline,
            kinds: catalogue.into_kinds(),
            files: self.files,
            unreadable: self.unreadable,
            gaps: self.gaps,
        })
    }

    fn parse(&mut self, mut blocks: Blocks) -> anyhow::Result<Vec<Parsed>> {
        let mut first = Block::default();
        if !blocks.next_into(&mut first)? {
            return Ok(Vec::new());
        }
        let table = self.find_table(&first)?;
        // A quoted cell can span blocks, so a table is read in order.
        let workers = threads::available().min(if table.is_some() { 1 } else { 8 });
        let (start, blocks) = (Mutex::new(Some((first, table))), Mutex::new(blocks));
        let results = threads::each(workers, |_| {
            let (mut worker, mut parsed) = (Worker::new(self), Vec::new());
            let start = lock(&start).take();
            let (mut block, mut table) = start.unwrap_or_default();
            // All workers but one start with an empty block, which yields nothing.
            loop {
                parsed.push(worker.parse(&block, table.as_mut())?);
                if !lock(&blocks).next_into(&mut block)? {
                    break;
                }
            }
            table.map_or(Ok(()), |table| table.ensure_quotes_closed())?;
            Ok((parsed, worker.batch.into_gaps(&worker.entry)))
        })?;
        let mut all = Vec::new();
        for (parsed, gaps) in results {
            all.extend(parsed);
            self.gaps.add(&gaps);
        }
        Ok(all)
    }

    /// Looks for a CSV header above the first line that is a request in some other format.
    fn find_table(&self, first: &Block) -> anyhow::Result<Option<Table<'a>>> {
        let (mut entry, mut access) = (Entry::new(self.wanted), AccessLog::new(self.wanted));
        let mut found = None;
        let lines = first.lines().zip(1..);
        let lines = lines.filter(|(line, _)| !line.trim_ascii().is_empty());
        for (line, number) in lines.take(LINES_BEFORE_HEADER) {
            if line.trim_ascii().starts_with(b"{") || found.is_some() && csv::has_a_time(line) {
                break;
            }
            if access.read(line.trim_ascii(), 0, &mut entry).is_ok() {
                if let Some((_, flag, _)) = self.wanted.named().next() {
                    bail!(
                        "{flag} names a CSV column or a JSON field, and this is a plain access log; \
                         to key it by path, query or user agent, write a rule and give --config"
                    );
                }
                break;
            }
            // A title such as `Date,31 January` looks like a header, but has no rows under it.
            found = (Table::headed_by(line, number, self.wanted).transpose()).or(found);
        }
        found.transpose()
    }
}

struct Worker<'a> {
    catalogue: &'a Mutex<Catalogue>,
    access: AccessLog<'a>,
    json: JsonLines<'a>,
    entry: Entry,
    batch: Batch<'a>,
}

impl<'a> Worker<'a> {
    fn new(reader: &'a Reader<'_>) -> Self {
        let matcher = Matcher::new(reader.policy, reader.wanted);
        Self {
            catalogue: &reader.catalogue,
            access: AccessLog::new(reader.wanted),
            json: JsonLines::new(reader.wanted),
            entry: Entry::new(reader.wanted),
            batch: Batch::new(matcher, reader.keeps_lines),
        }
    }

    fn parse(
        &mut self,
        block: &Block,
        mut table: Option<&mut Table<'_>>,
    ) -> anyhow::Result<Parsed> {
        let mut parsed = Parsed {
            index: block.index,
            ..Parsed::default()
        };
        for line in block.lines() {
            parsed.lines += 1;
            self.entry.clear();
            let read = match &mut table {
                Some(table) => table.read_line(line, &mut self.entry)?,
                None => self.read_line(line, parsed.lines),
            };
            match read {
                Ok(Line::Request) => self.batch.push(&self.entry, parsed.lines)?,
                Ok(Line::Filler | Line::Unfinished) => {}
                Err(cause) => {
                    parsed.unreadable.count += 1;
                    if parsed.unreadable.first.len() < UNREADABLE_SHOWN {
                        parsed.unreadable.first.push(BadLine {
                            file: String::new(),
                            line: parsed.lines.into(),
                            cause: cause.into_owned(),
                            text: masked_excerpt(line.trim_ascii(), 60),
                        });
                    }
                }
            }
        }
        parsed.run = self.batch.take_run(self.catalogue)?;
        Ok(parsed)
    }

    #[inline]
    fn read_line(&mut self, line: &[u8], number: u32) -> Result<Line, Cause> {
        match line.trim_ascii() {
            _ if line.len() > MAX_LINE => return Err(OVERLONG),
            b"" | b"[" | b"]" => return Ok(Line::Filler),
            [b'[', b'{', ..] | [b'[', b' ', b'{', ..] => {
                return Err("a JSON array, not one object".into());
            }
            line @ [b'{', ..] => self.json.read(line, &mut self.entry)?,
            line => self.access.read(line, number, &mut self.entry)?,
        }
        Ok(Line::Request)
    }
}
