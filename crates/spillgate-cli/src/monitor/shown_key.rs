//! What the dashboard may know of a key.

use serde::Serialize;
use spillgate::policy::Network;

use crate::replay::words::excerpt;

const MOST_PARTS: usize = 8;
const MOST_CHARACTERS: usize = 64;
/// A run of letters, digits and base64's marks that is this long is taken for a credential.
const SHORTEST_TOKEN: usize = 16;

#[derive(Clone, Serialize)]
pub(super) struct ShownKey {
    pub key: Vec<String>,
    /// Whether nothing was masked, escaped or cut, so that a caller can give `key` as it is.
    pub whole: bool,
}

impl ShownKey {
    /// With `is_secret`, every part but an address is masked, whatever it looks like.
    pub fn new(parts: &[impl AsRef<[u8]>], is_secret: bool) -> Self {
        let parts = parts.iter().map(AsRef::as_ref);
        // An empty part marks the key of a client that sent none.
        let filled = parts.clone().filter(|part| !part.is_empty());
        let key = Vec::from_iter(filled.take(MOST_PARTS).map(|part| shown(part, is_secret)));
        Self {
            whole: key.iter().map(String::as_bytes).eq(parts),
            key,
        }
    }
}

fn shown(part: &[u8], is_secret: bool) -> String {
    let text = String::from_utf8_lossy(part);
    if text.parse::<Network>().is_ok() || !(is_secret || looks_like_token(part)) {
        return excerpt(part, MOST_CHARACTERS);
    }
    // At most a quarter of it.
    let length = text.chars().count();
    let tail = (length / 8).min(4);
    let head = tail.max(usize::from(length >= 4));
    let ends = (text.chars().take(head))
        .chain(['…'])
        .chain(text.chars().skip(length - tail));
    excerpt(String::from_iter(ends).as_bytes(), MOST_CHARACTERS)
}

fn looks_like_token(part: &[u8]) -> bool {
    let ends_run = |byte: &u8| !byte.is_ascii_alphanumeric() && !b"+/=_-".contains(byte);
    part.split(ends_run).any(|run| run.len() >= SHORTEST_TOKEN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_and_the_rest_is_plain_text() {
        for (part, is_secret, expected) in [
            ("alice@example.com", false, "alice@example.com"),
            ("<b>x</b>", false, "<b>x</b>"),
            ("a\n\u{202e}b", false, r"a\n\u{202e}b"),
            ("made-up-0123456789abcdef01234567", false, "made…4567"),
            ("192.0.2.1", true, "192.0.2.1"),
            ("2001:db8::/64", true, "2001:db8::/64"),
            ("abc", true, "…"),
            ("hunter2", true, "h…"),
            ("пароль-пароль-12", true, "па…12"),
        ] {
            let shown = ShownKey::new(&[part], is_secret);
            assert_eq!(shown.key, [expected]);
            assert_eq!(shown.whole, part == expected);
        }
    }

    #[test]
    fn what_is_kept_is_small_whatever_was_sent() {
        let shown = ShownKey::new(&vec![b"a \xff".repeat(9_999); 99], false);
        assert!(shown.key.concat().chars().count() <= MOST_PARTS * (MOST_CHARACTERS + 1));
        assert!(!shown.whole);
    }

    #[test]
    fn a_client_without_its_key_is_shown_by_address() {
        let shown = ShownKey::new(&["", "192.0.2.1"], true);
        assert_eq!(shown.key, ["192.0.2.1"]);
        assert!(!shown.whole);
    }
}
