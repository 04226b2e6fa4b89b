//! A TOML document as a tree whose every value knows its name and place, so that errors do too.

use std::fmt::Display;
use std::str::FromStr;

use toml::de::{DeTable, DeValue};

use crate::Limit;
use crate::policy::rules::words::{quoted, suggest};

/// Something wrong at a byte offset of the file.
pub(super) struct Fault {
    pub(super) at: usize,
    pub(super) cause: String,
}

pub(super) type Parsed<T> = Result<T, Fault>;

#[derive(Clone, Default)]
pub(super) struct Node {
    /// The key that this value, or the list it is in, was written under.
    pub(super) name: String,
    pub(super) at: usize,
    pub(super) value: Value,
}

#[derive(Clone)]
pub(super) enum Value {
    /// A string, or a number, boolean or date as text: `burst = 5` and `burst = "5"` are the same.
    Scalar(String),
    /// Apart from scalars only because `true` and `"true"` differ as tests of a header.
    Boolean(bool),
    /// A finished limit from a rule written in Rust, with its rate as text.
    Limit(Limit, String),
    List(Vec<Node>),
    /// In the order of the file.
    Table(Vec<Node>),
}

impl Default for Value {
    fn default() -> Self {
        Self::Table(Vec::new())
    }
}

impl From<Limit> for Value {
    fn from(limit: Limit) -> Self {
        Self::Limit(limit, limit.rate().to_string())
    }
}

impl Node {
    pub(super) fn document(text: &str) -> Parsed<Self> {
        let table = DeTable::parse(text).map_err(|error| Fault {
            at: error.span().map_or(0, |span| span.start),
            cause: format!(
                "not valid TOML: {}",
                error.message().trim().replace('\n', ": ")
            ),
        })?;
        Ok(Self::new("", 0, &DeValue::Table(table.into_inner())))
    }

    fn new(name: &str, at: usize, value: &DeValue<'_>) -> Self {
        let value = match value {
            DeValue::String(text) => Value::Scalar(text.to_string()),
            DeValue::Integer(number) => Value::Scalar(
                i128::from_str_radix(number.as_str(), number.radix())
                    .map_or_else(|_| number.to_string(), |number| number.to_string()),
            ),
            DeValue::Float(number) => Value::Scalar(number.to_string()),
            DeValue::Datetime(time) => Value::Scalar(time.to_string()),
            DeValue::Boolean(truth) => Value::Boolean(*truth),
            DeValue::Array(items) => {
                let items = items.iter();
                Value::List(Vec::from_iter(
                    items.map(|item| Self::new(name, item.span().start, item.get_ref())),
                ))
            }
            DeValue::Table(table) => {
                let mut fields = Vec::from_iter(table.iter().map(|(key, field)| {
                    Self::new(key.get_ref(), key.span().start, field.get_ref())
                }));
                fields.sort_by_key(|field| field.at);
                Value::Table(fields)
            }
        };
        let name = name.to_owned();
        Self { name, at, value }
    }

    /// A fault in this value, introduced by its name.
    pub(super) fn fault(&self, cause: impl Display) -> Fault {
        self.fault_here(format!("{}: {cause}", quoted(&self.name)))
    }

    pub(super) fn fault_here(&self, cause: impl Into<String>) -> Fault {
        Fault {
            at: self.at,
            cause: cause.into(),
        }
    }

    /// Replaces a name that must not be repeated in errors, such as a client's key.
    pub(super) fn renamed(&self, name: &str) -> Self {
        let value = match &self.value {
            Value::List(items) => Value::List(items.iter().map(|n| n.renamed(name)).collect()),
            Value::Table(all) => Value::Table(all.iter().map(|n| n.renamed(&n.name)).collect()),
            value => value.clone(),
        };
        Self {
            name: name.to_owned(),
            at: self.at,
            value,
        }
    }

    pub(super) fn text(&self) -> Parsed<&str> {
        match &self.value {
            Value::Scalar(text) | Value::Limit(_, text) => Ok(text.trim()),
            Value::Boolean(truth) => Ok(if *truth { "true" } else { "false" }),
            Value::List(_) => Err(self.fault("expected one value, found a list")),
            Value::Table(_) => Err(self.fault("expected a value, found a table")),
        }
    }

    pub(super) fn parse_with<T, E: Display>(
        &self,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Parsed<T> {
        parse(self.text()?).map_err(|cause| self.fault(cause))
    }

    pub(super) fn parse<T: FromStr<Err: Display>>(&self) -> Parsed<T> {
        self.parse_with(str::parse)
    }

    pub(super) fn number<T: FromStr>(&self) -> Parsed<T> {
        self.parse_with(|text| {
            let cause = match text.parse::<u128>() {
                Ok(_) => "is too large",
                Err(_) => "is not a whole number of 0 or more",
            };
            text.parse()
                .map_err(|_| format!("{} {cause}", quoted(text)))
        })
    }

    pub(super) fn boolean(&self) -> Parsed<bool> {
        self.parse_with(|text| text.parse().map_err(|_| "expected true or false"))
    }

    /// The items of a list. Any other value is a list of one.
    pub(super) fn items(&self) -> &[Node] {
        match &self.value {
            Value::List(items) => items,
            _ => std::slice::from_ref(self),
        }
    }

    /// The items of a list that would mean nothing if it were empty.
    pub(super) fn some_items(&self) -> Parsed<&[Node]> {
        match self.items() {
            [] => Err(self.fault("the list is empty")),
            items => Ok(items),
        }
    }

    pub(super) fn fields(&self) -> Parsed<&[Node]> {
        match &self.value {
            Value::Table(fields) => Ok(fields),
            _ => Err(self.fault("expected a table, written { name = value }")),
        }
    }

    pub(super) fn get(&self, name: &str) -> Option<&Node> {
        self.fields().ok()?.iter().find(|field| field.name == name)
    }

    /// Reads the field `name`, if it is there.
    pub(super) fn read<'a, T>(
        &'a self,
        name: &str,
        read: impl FnOnce(&'a Node) -> Parsed<T>,
    ) -> Parsed<Option<T>> {
        self.get(name).map(read).transpose()
    }

    /// Parses each item of the field `name`, which may be absent.
    pub(super) fn parse_all<T: FromStr<Err: Display>, C: FromIterator<T>>(
        &self,
        name: &str,
    ) -> Parsed<C> {
        let items = self.get(name).map_or(&[][..], Node::items);
        items.iter().map(Node::parse).collect()
    }

    /// Checks that this is a table of `known` fields. `hint` may know where a stray one belongs.
    pub(super) fn expect_fields(
        &self,
        known: &[&str],
        hint: impl Fn(&str) -> Option<&'static str>,
    ) -> Parsed<()> {
        let mut fields = self.fields()?.iter();
        let Some(stray) = fields.find(|field| !known.contains(&field.name.as_str())) else {
            return Ok(());
        };
        let name = &stray.name;
        let help = hint(name).map_or_else(|| suggest(name, known.iter().copied()), str::to_owned);
        Err(stray.fault_here(format!("unknown field {}: {help}", quoted(name))))
    }
}
