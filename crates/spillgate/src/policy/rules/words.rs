//! Pieces of messages.

use std::fmt::Display;
use std::time::Duration;

use crate::rate::{DAY, in_largest_unit, micros};

/// Words that point from `given` to what was probably meant, for the end of an error message.
pub fn suggest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> String {
    const MOST_LISTED: usize = 32;
    let known = Vec::from_iter(known);
    match closest(given, known.iter().copied()) {
        Some(name) => format!("did you mean `{name}`?"),
        None if known.is_empty() => "there are none".to_owned(),
        None if known.len() > MOST_LISTED => format!("it is none of the {} known", known.len()),
        None => format!("expected one of: {}", known.join(", ")),
    }
}

/// The known name that `given` is most likely a slip for.
pub(crate) fn closest<'a>(
    given: &str,
    known: impl IntoIterator<Item = &'a str>,
) -> Option<&'a str> {
    // Names can come from API callers, and the distance costs the product of two lengths.
    if given.len() > 64 {
        return None;
    }
    let given = given.to_ascii_lowercase();
    let allowed = (given.len() / 3).max(1);
    let distance = |name: &str| {
        let name = name.to_ascii_lowercase();
        let edits = strsim::osa_distance(&given, &name);
        let is_part = given.len() >= 4 && name.contains(&given);
        if is_part { edits.min(allowed) } else { edits }
    };
    known
        .into_iter()
        .map(|name| (distance(name), name))
        .filter(|&(distance, _)| distance <= allowed)
        .min_by_key(|&(distance, _)| distance)
        .map(|(_, name)| name)
}

/// `text` quoted for an error message, and cut short if it is long.
pub(crate) fn quoted(text: &str) -> String {
    let start: String = text.chars().take(64).collect();
    let more = if start.len() < text.len() { "…" } else { "" };
    format!("`{}{more}`", start.escape_debug())
}

/// The first few of `items`, and how many more there are.
pub(crate) fn list<T: Display>(items: &[T], separator: &str) -> String {
    const MOST_SHOWN: usize = 6;
    let mut shown: Vec<_> = items.iter().take(MOST_SHOWN).map(T::to_string).collect();
    if items.len() > MOST_SHOWN {
        shown.push(format!("{} more", items.len() - MOST_SHOWN));
    }
    shown.join(separator)
}

/// A length of time in the largest unit that divides it, as a policy file would have it.
pub(crate) fn span(time: Duration) -> String {
    // Never in weeks, since this names limits in headers, and those names must not change.
    let (many, unit) = in_largest_unit(micros(time), DAY);
    format!("{many}{}", unit.short)
}
