//! A shard's tables: one for each form of record. A key is in one of them, or in none.

use super::compact::{Compact, MediumCompact, SmallCompact};
use super::record::{Brief, Full};
use super::table::Table;

/// From the smallest record to the most general.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Form {
    Brief,
    Small,
    Medium,
    Full,
}

/// Where a key is, if anywhere. It holds until the shard is next changed.
pub(super) type Place = Option<(Form, usize)>;

#[derive(Default)]
// The first shares a cache line with the shard's lock.
#[repr(C)]
pub(super) struct Tables {
    pub brief: Table<Brief>,
    pub small: Table<SmallCompact>,
    pub medium: Table<MediumCompact>,
    pub full: Table<Full>,
}

/// Evaluates an expression on the table of one form. Their types differ, so no closure can.
macro_rules! in_table {
    ($tables:expr, $form:expr, |$table:ident| $expression:expr) => {{
        use $crate::store::memory::tables::{Form, Tables};
        match ($form, $tables) {
            (Form::Brief, Tables { brief: $table, .. }) => $expression,
            (Form::Small, Tables { small: $table, .. }) => $expression,
            (Form::Medium, Tables { medium: $table, .. }) => $expression,
            (Form::Full, Tables { full: $table, .. }) => $expression,
        }
    }};
}
pub(super) use in_table;

impl Form {
    pub const ALL: [Self; 4] = [Self::Brief, Self::Small, Self::Medium, Self::Full];

    /// The size of a record, apart from anything on the heap.
    pub fn bytes(self) -> usize {
        match self {
            Self::Brief => size_of::<Brief>(),
            Self::Small => size_of::<SmallCompact>(),
            Self::Medium => size_of::<MediumCompact>(),
            Self::Full => size_of::<Full>(),
        }
    }
}

impl Tables {
    pub fn len(&self) -> usize {
        let each = Form::ALL.map(|form| in_table!(self, form, |table| table.len()));
        each.into_iter().sum()
    }

    /// The slots of the table that has the most.
    pub fn most_slots(&self) -> usize {
        let each = Form::ALL.map(|form| in_table!(self, form, |table| table.capacity()));
        each.into_iter().fold(0, usize::max)
    }

    /// Fetches from every table at once, so that a search waits for memory only once.
    #[inline(always)]
    pub fn prefetch(&self, digest: u64) {
        self.brief.prefetch(digest);
        self.small.prefetch(digest);
        self.medium.prefetch(digest);
        self.full.prefetch(digest);
    }

    #[inline(always)]
    pub fn find(&self, digest: u64) -> Place {
        macro_rules! look_in {
            ($($table:ident: $form:ident),*) => {$(
                if self.$table.len() > 0 && let Some(index) = self.$table.find(digest) {
                    return Some((Form::$form, index));
                }
            )*};
        }
        look_in!(brief: Brief, small: Small, medium: Medium, full: Full);
        None
    }

    /// The record at this place, if it is a compact record.
    #[inline(always)]
    pub fn compact(&mut self, (form, index): (Form, usize)) -> Option<&mut Compact> {
        match form {
            Form::Small => Some(self.small.at(index)),
            Form::Medium => Some(self.medium.at(index)),
            Form::Brief | Form::Full => None,
        }
    }
}
