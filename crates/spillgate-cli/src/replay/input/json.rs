//! JSON lines. Only the wanted fields are decoded, and no tree is built.

use std::borrow::Cow;
use std::fmt;

use foldhash::HashMap;
use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::entry::{Entry, Field, Wanted, push_plain_name};
use super::values::Cause;

pub struct JsonLines<'a> {
    wanted: &'a Wanted,
    /// By dotted path.
    uses: HashMap<String, Use>,
    path: String,
    /// By [`Field::index`], the rank of the name that filled each field on this line.
    ranks: Vec<usize>,
}

#[derive(Default)]
struct Use {
    /// The fields that go by this name, each with the name's rank.
    fields: Vec<(Field, usize)>,
    has_wanted_members: bool,
}

impl<'a> JsonLines<'a> {
    pub fn new(wanted: &'a Wanted) -> Self {
        let mut uses = HashMap::<_, Use>::default();
        for (rank, (field, name)) in wanted.names().into_iter().enumerate() {
            for (dot, _) in name.match_indices('.') {
                let parent = uses.entry(name[..dot].to_owned()).or_default();
                parent.has_wanted_members = true;
            }
            uses.entry(name).or_default().fields.push((field, rank));
        }
        Self {
            wanted,
            uses,
            path: String::new(),
            ranks: vec![0; Field::Header(wanted.headers.len()).index()],
        }
    }

    pub fn read(&mut self, line: &[u8], entry: &mut Entry) -> Result<(), Cause> {
        // An array that has one object to a line is as good as JSON lines.
        let line = line.strip_suffix(b",").unwrap_or(line);
        let line = str::from_utf8(line).map_or_else(|_| String::from_utf8_lossy(line), Cow::from);
        self.path.clear();
        self.ranks.fill(usize::MAX);
        self.read_object(&line, entry).map_err(|error| {
            if error.is_eof() {
                "the JSON object does not end on this line".to_owned()
            } else {
                format!("not valid JSON at column {}", error.column())
            }
        })?;
        entry.complete(self.wanted)
    }

    fn read_object(&mut self, text: &str, entry: &mut Entry) -> serde_json::Result<()> {
        let mut json = serde_json::Deserializer::from_str(text);
        json.deserialize_map(Members { lines: self, entry })?;
        json.end()
    }

    fn read_member(&mut self, value: &str, entry: &mut Entry) -> serde_json::Result<()> {
        let Some(used) = self.uses.get(&self.path) else {
            return Ok(());
        };
        if value.starts_with('{') {
            if used.has_wanted_members {
                self.path.push('.');
                self.read_object(value, entry)?;
            }
            return Ok(());
        }
        let text = text_of(value)?;
        for &(field, rank) in &used.fields {
            if rank < self.ranks[field.index()] && !matches!(text.trim(), "" | "-") {
                self.ranks[field.index()] = rank;
                entry.set(field, text.trim().as_bytes());
            }
        }
        Ok(())
    }
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// Numbers keep their digits. A list, which is how Caddy writes a header, is joined as HTTP would.
fn text_of(value: &str) -> serde_json::Result<Cow<'_, str>> {
    Ok(match value.as_bytes() {
        b"null" => "".into(),
        [b'"', ..] => serde_json::from_str::<Text<'_>>(value)?.0,
        [b'[', ..] => match serde_json::from_str::<Vec<Cow<'_, str>>>(value) {
            Ok(texts) => texts.join(", ").into(),
            Err(_) => value.into(),
        },
        _ => value.into(),
    })
}

struct Members<'r, 'a> {
    lines: &'r mut JsonLines<'a>,
    entry: &'r mut Entry,
}

impl<'de> Visitor<'de> for Members<'_, '_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        let parent = self.lines.path.len();
        while let Some((Text(name), value)) = map.next_entry::<_, &RawValue>()? {
            self.lines.path.truncate(parent);
            push_plain_name(&mut self.lines.path, &name);
            let read = self.lines.read_member(value.get(), self.entry);
            read.map_err(serde::de::Error::custom)?;
        }
        Ok(())
    }
}
