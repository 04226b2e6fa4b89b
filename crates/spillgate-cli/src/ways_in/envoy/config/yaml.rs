//! YAML as a tree that keeps lines and spelling, with scalars typed as envoyproxy/ratelimit's
//! parser types them: `value: 007` is the text `007`, and `yes` is a boolean.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;
use std::rc::Rc;

use saphyr_parser::{Event, Parser, ScalarStyle, Span, StrInput};

const MAX_DEPTH: usize = 128;
/// With aliases written out, which can multiply a small file without end.
const MAX_WEIGHT: usize = 256 << 20;
const NODE_WEIGHT: usize = 64;

/// Something to say about a line.
pub struct Remark {
    pub line: usize,
    pub text: String,
}

pub type Parsed<T> = Result<T, Remark>;

pub struct Node {
    pub line: usize,
    value: Value,
    /// About how many bytes it stands for.
    weight: usize,
    height: usize,
}

pub type Field = (Rc<Node>, Rc<Node>);

enum Value {
    /// Not in quotes, so it may be a number, a boolean or null.
    Plain(String),
    Text(String),
    List(Vec<Rc<Node>>),
    Map(Vec<Field>),
}

/// The first document, if there is one. `warnings` gets what is legal but is surely not meant.
pub fn parse(text: &str, warnings: &mut Vec<Remark>) -> Parsed<Option<Rc<Node>>> {
    let mut builder = Builder {
        parser: Parser::new_from_str(text),
        anchors: HashMap::new(),
        warnings,
    };
    let first = builder.node(0)?;
    while first.is_some()
        && let Some(later) = builder.node(0)?
    {
        if !later.is_null() {
            let text = "this is ignored: only the first document of a file is read";
            builder.warnings.push(later.remark(text));
        }
    }
    Ok(first)
}

struct Builder<'t, 'w> {
    parser: Parser<'t, StrInput<'t>>,
    anchors: HashMap<usize, Rc<Node>>,
    warnings: &'w mut Vec<Remark>,
}

impl<'t> Builder<'t, '_> {
    fn event(&mut self) -> Parsed<Option<(Event<'t>, Span)>> {
        let event = self.parser.next_event().transpose();
        event.map_err(|error| Remark {
            line: error.marker().line(),
            text: format!("this is not YAML: {}", error.info()),
        })
    }

    /// The next node, or `None` at the end of the collection or the file.
    fn node(&mut self, depth: usize) -> Parsed<Option<Rc<Node>>> {
        let (event, span) = loop {
            match self.event()? {
                Some((Event::StreamStart | Event::DocumentStart(_) | Event::DocumentEnd, _)) => {}
                Some(event) => break event,
                None => return Ok(None),
            }
        };
        let line = span.start.line();
        let fault = |text: &str| Remark {
            line,
            text: text.into(),
        };
        let too_deep = || fault(&format!("it is nested more than {MAX_DEPTH} deep"));
        let (value, anchor) = match event {
            _ if depth > MAX_DEPTH => return Err(too_deep()),
            Event::Alias(anchor) => {
                let node = self.anchors.get(&anchor).cloned().map(Some);
                return node.ok_or_else(|| fault("an alias is inside its own anchor"));
            }
            Event::Scalar(text, ScalarStyle::Plain, anchor, tag)
                if tag.as_ref().is_none_or(|tag| tag.suffix != "str") =>
            {
                (Value::Plain(text.into()), anchor)
            }
            Event::Scalar(text, _, anchor, _) => (Value::Text(text.into()), anchor),
            Event::SequenceStart(anchor, _) => (Value::List(self.children(depth)?), anchor),
            Event::MappingStart(anchor, _) => {
                let children = self.children(depth)?;
                (Value::Map(self.fields(&children)?), anchor)
            }
            _ => return Ok(None),
        };
        let node = Rc::new(Node::new(line, value));
        if node.height > MAX_DEPTH {
            return Err(too_deep());
        }
        if node.weight > MAX_WEIGHT {
            return Err(fault("it is too large once its aliases are written out"));
        }
        if anchor != 0 {
            self.anchors.insert(anchor, Rc::clone(&node));
        }
        Ok(Some(node))
    }

    fn children(&mut self, depth: usize) -> Parsed<Vec<Rc<Node>>> {
        std::iter::from_fn(|| self.node(depth + 1).transpose()).collect()
    }

    /// Pairs names with values, and takes in the mappings of `<<`. Of two fields with one name,
    /// the later one counts.
    fn fields(&mut self, children: &[Rc<Node>]) -> Parsed<Vec<Field>> {
        let (mut fields, mut seen, mut weight) = (Vec::new(), HashSet::new(), 0);
        for [name, value] in children.as_chunks().0 {
            if matches!(&name.value, Value::Plain(text) if text == "<<") {
                weight += value.weight;
                if weight > MAX_WEIGHT {
                    return Err(name.remark("it is too large once its aliases are written out"));
                }
                let sources = value.items().unwrap_or(std::slice::from_ref(value));
                for source in sources.iter().rev() {
                    fields.extend_from_slice(source.fields()?);
                }
                continue;
            }
            if let Ok(text) = name.spelling()
                && !seen.insert(text)
            {
                let text = format!("{text:?} is given twice, and only the last one counts");
                self.warnings.push(name.remark(text));
            }
            fields.push((Rc::clone(name), Rc::clone(value)));
        }
        Ok(fields)
    }
}

impl Node {
    fn new(line: usize, value: Value) -> Self {
        let (mut weight, mut height) = (NODE_WEIGHT, 0);
        let mut add = |child: &Rc<Node>| {
            weight = weight.saturating_add(child.weight);
            height = height.max(child.height + 1);
        };
        match &value {
            Value::Plain(text) | Value::Text(text) => weight += text.len(),
            Value::List(items) => items.iter().for_each(add),
            Value::Map(fields) => fields.iter().flat_map(|(a, b)| [a, b]).for_each(&mut add),
        }
        Self {
            line,
            value,
            weight,
            height,
        }
    }

    pub fn remark(&self, text: impl Display) -> Remark {
        Remark {
            line: self.line,
            text: text.to_string(),
        }
    }

    fn plain(&self) -> Option<&str> {
        match &self.value {
            Value::Plain(text) => Some(text),
            _ => None,
        }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.plain(), Some("" | "~" | "null" | "Null" | "NULL"))
    }

    /// A scalar as it was written.
    pub fn spelling(&self) -> Parsed<&str> {
        match &self.value {
            Value::Plain(text) | Value::Text(text) => Ok(text),
            _ => Err(self.remark("expected one value, not a list or a mapping")),
        }
    }

    /// A scalar as text. Upstream takes whole numbers and booleans for text, but no other number.
    pub fn text(&self) -> Parsed<&str> {
        let is_float = self.plain().is_some_and(|text| {
            text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c))
                && text.contains(|c: char| c.is_ascii_digit())
                && text.replace('_', "").parse::<f64>().is_ok()
        });
        if is_float && self.integer().is_none() {
            return Err(self.remark("YAML reads this as a decimal number: put it in quotes"));
        }
        self.spelling()
    }

    /// In YAML 1.1, where a leading zero means octal.
    pub fn integer(&self) -> Option<i64> {
        let text = self.plain().filter(|text| !text.starts_with('_'))?;
        let text = text.replace('_', "");
        let (digits, radix) = match text.as_bytes() {
            [b'0', b'x', ..] => (&text[2..], 16),
            [b'0', b'o', ..] => (&text[2..], 8),
            [b'0', b'b', ..] => (&text[2..], 2),
            [b'0', _, ..] => (&text[1..], 8),
            _ => (&text[..], 10),
        };
        i64::from_str_radix(digits, radix).ok()
    }

    pub fn boolean(&self) -> Parsed<bool> {
        match self.plain().map(str::to_ascii_lowercase).as_deref() {
            Some("true" | "yes" | "on" | "y") => Ok(true),
            Some("false" | "no" | "off" | "n") => Ok(false),
            _ => Err(self.remark("expected true or false, without quotes")),
        }
    }

    pub fn items(&self) -> Parsed<&[Rc<Node>]> {
        match &self.value {
            Value::List(items) => Ok(items),
            _ => Err(self.remark("expected a list, whose items start with `- `")),
        }
    }

    pub fn fields(&self) -> Parsed<&[Field]> {
        match &self.value {
            Value::Map(fields) => Ok(fields),
            _ => Err(self.remark("expected a mapping of `name: value` lines")),
        }
    }
}
