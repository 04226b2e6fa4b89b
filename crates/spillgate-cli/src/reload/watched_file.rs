//! Tells when a file has changed and its writer has finished.
//!
//! It polls the path, because that sees an edit in place, a rename, a swapped symbolic link (how
//! Kubernetes updates a ConfigMap) and a network mount alike.

use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// Differs between any two versions of a file. `None` stands for no file.
#[derive(Clone, Copy, PartialEq)]
struct Stamp {
    length: u64,
    modified: Option<SystemTime>,
    /// Tools can preserve the modification time, but not the inode and its change time.
    #[cfg(unix)]
    inode: (u64, i64, i64),
}

fn stamp(path: &Path) -> Option<Stamp> {
    #[cfg(unix)]
    use std::os::unix::fs::MetadataExt;

    let metadata = path.metadata().ok()?;
    Some(Stamp {
        length: metadata.len(),
        modified: metadata.modified().ok(),
        #[cfg(unix)]
        inode: (metadata.ino(), metadata.ctime(), metadata.ctime_nsec()),
    })
}

pub struct WatchedFile {
    path: PathBuf,
    last_read: Option<Stamp>,
    last_seen: Option<Stamp>,
    writer: Option<writer::Writer>,
    said_unfinished: bool,
}

impl WatchedFile {
    pub fn new(path: PathBuf) -> Self {
        let now = stamp(&path);
        Self {
            writer: writer::Writer::of(&path),
            path,
            last_read: now,
            last_seen: now,
            said_unfinished: false,
        }
    }

    /// Whether to read the file now: nobody is writing it, and either that is `demanded` or there
    /// is an unread version that has not changed since the last call.
    pub fn is_due(&mut self, demanded: bool) -> bool {
        let before = std::mem::replace(&mut self.last_seen, stamp(&self.path));
        let unfinished = (self.writer.as_mut()).is_some_and(|it| it.is_at_work(&self.path));
        if !demanded && (self.last_seen != before || self.last_seen == self.last_read) {
            return false;
        }
        if unfinished && (demanded || !self.said_unfinished) {
            let path = self.path.display();
            tracing::info!("keeping the old policy: {path} is still open for writing");
        }
        self.said_unfinished = unfinished;
        !unfinished
    }

    /// Call after reading. False if the file changed meanwhile: what was read may be a mixture.
    pub fn confirm_read(&mut self) -> bool {
        let unchanged = stamp(&self.path) == self.last_seen;
        if unchanged {
            self.last_read = self.last_seen;
        }
        unchanged
    }
}

/// Half a policy can be a valid policy, so a writer that pauses must not be taken for done.
#[cfg(target_os = "linux")]
mod writer {
    use std::mem::MaybeUninit;
    use std::os::fd::OwnedFd;
    use std::path::Path;

    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

    pub struct Writer {
        events: OwnedFd,
        /// The watch whose file has been written to and not closed since.
        unclosed: Option<i32>,
    }

    impl Writer {
        pub fn of(path: &Path) -> Option<Self> {
            let mut writer = Self {
                events: inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok()?,
                unclosed: None,
            };
            writer.is_at_work(path);
            Some(writer)
        }

        pub fn is_at_work(&mut self, path: &Path) -> bool {
            // The path may lead to another file by now. For the same file this changes nothing.
            let wanted = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
            let watch = inotify::add_watch(&self.events, path, wanted).ok();
            let mut buffer = [MaybeUninit::uninit(); 1024];
            let mut reader = Reader::new(&self.events, &mut buffer);
            while let Ok(event) = reader.next() {
                if Some(event.wd()) == watch || event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                    self.unclosed = watch.filter(|_| event.events().contains(ReadFlags::MODIFY));
                }
            }
            watch.is_some() && self.unclosed == watch
        }
    }
}

/// Elsewhere only the pause between two looks tells that a writer has finished.
#[cfg(not(target_os = "linux"))]
mod writer {
    use std::path::Path;

    pub enum Writer {}

    impl Writer {
        pub fn of(_: &Path) -> Option<Self> {
            None
        }

        pub fn is_at_work(&mut self, _: &Path) -> bool {
            match *self {}
        }
    }
}
