//! Tables of text, for the terminal and for the page.

use std::fmt::{self, Display, Write};

use console::{Alignment, measure_text_width, pad_str, style};

/// A name in the first column, and figures in the others.
pub struct Table {
    /// Each may be two lines.
    head: Vec<String>,
    pub rows: Vec<Vec<Cell>>,
}

#[derive(Default)]
pub struct Cell {
    text: String,
    /// Shown faintly after the text.
    aside: String,
}

impl Cell {
    pub fn with_aside(text: String, aside: String) -> Self {
        Self { text, aside }
    }
}

impl<T: Into<String>> From<T> for Cell {
    fn from(text: T) -> Self {
        Self::with_aside(text.into(), String::new())
    }
}

impl Table {
    pub fn new(head: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self {
            head: head.into_iter().map(Into::into).collect(),
            rows: Vec::new(),
        }
    }

    pub fn for_terminal(&self) -> String {
        let mut lines = vec![String::new(); 2 + self.rows.len()];
        for (column, head) in self.head.iter().enumerate() {
            let (upper, lower) = head.split_once('\n').unwrap_or(("", head));
            let cells = self.rows.iter().map(|row| &row[column]);
            let aside_width = widest(cells.clone().map(|cell| &cell.aside));
            let cells = cells.map(|Cell { text, aside }| match aside_width {
                0 => text.clone(),
                width => format!("{text} {}", style(format!("{aside:>width$}")).dim()),
            });
            let head = [upper, lower].map(|text| style(text).bold().to_string());
            let texts: Vec<_> = head.into_iter().chain(cells).collect();
            let width = widest(texts.iter());
            let (gap, side) = match column {
                0 => ("", Alignment::Left),
                _ => ("  ", Alignment::Right),
            };
            for (line, text) in lines.iter_mut().zip(&texts) {
                _ = write!(line, "{gap}{}", pad_str(text, width, side, None));
            }
        }
        let has_upper_line = self.head.iter().any(|head| head.contains('\n'));
        let lines = lines.iter().skip(usize::from(!has_upper_line));
        lines.map(|line| format!("{}\n", line.trim_end())).collect()
    }

    pub fn for_page(&self) -> String {
        let mut html = String::from("<div class=scroll><table><thead><tr>");
        for head in &self.head {
            _ = write!(html, "<th>{}", Html(&head.replace("-\n", "-")));
        }
        html += "<tbody>";
        for row in &self.rows {
            html += "\n<tr>";
            for Cell { text, aside } in row {
                _ = write!(html, "<td>{}", Html(text));
                if !aside.is_empty() {
                    _ = write!(html, " <small>{}</small>", Html(aside));
                }
            }
        }
        html + "</table></div>\n"
    }
}

fn widest<'a>(texts: impl Iterator<Item = &'a String>) -> usize {
    texts.map(|it| measure_text_width(it)).max().unwrap_or(0)
}

/// Text that stays text in a page, between tags or in a quoted attribute.
pub struct Html<'a>(pub &'a str);

impl Display for Html<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", c as u32),
            _ => f.write_char(c),
        })
    }
}
