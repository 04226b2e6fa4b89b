//! Results for people and for programs: a terminal table, JSON, and a page with charts.

mod charts;
mod log;
mod page;
mod summary;
mod table;

pub use self::log::Log;
pub use self::page::page;
pub use self::summary::Summary;
pub use self::table::{Cell, Table};
