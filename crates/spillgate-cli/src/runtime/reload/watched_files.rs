//! Tells when files have changed and their writers have finished.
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

type Stamps = Vec<(PathBuf, Option<Stamp>)>;

/// Files that are read together.
pub struct WatchedFiles {
    list: Box<dyn Fn() -> Vec<PathBuf> + Send>,
    last_read: Stamps,
    last_seen: Stamps,
    /// Elsewhere only the pause between two looks tells that a writer has finished.
    #[cfg(target_os = "linux")]
    writers: Option<writer::Writers>,
    said_unfinished: bool,
}

impl WatchedFiles {
    /// `list` says which files there are, each time it is called.
    pub fn new(list: impl Fn() -> Vec<PathBuf> + Send + 'static) -> Self {
        let mut files = Self {
            #[cfg(target_os = "linux")]
            writers: (!list().is_empty()).then(writer::Writers::new).flatten(),
            list: Box::new(list),
            last_read: Stamps::new(),
            last_seen: Stamps::new(),
            said_unfinished: false,
        };
        files.last_seen = files.stamps();
        files.last_read = files.last_seen.clone();
        files.unfinished();
        files
    }

    /// Calls `read` if nobody is writing, and either that is `demanded` or there is an unread
    /// version that has not changed since the last call. `None` also if a file changed meanwhile:
    /// what was read may be a mixture.
    pub fn read_if_due<T>(&mut self, demanded: bool, read: impl FnOnce() -> T) -> Option<T> {
        let outcome = self.is_due(demanded).then(read)?;
        (self.stamps() == self.last_seen).then(|| {
            self.last_read = self.last_seen.clone();
            outcome
        })
    }

    fn is_due(&mut self, demanded: bool) -> bool {
        let now = self.stamps();
        let before = std::mem::replace(&mut self.last_seen, now);
        let unfinished = self.unfinished();
        if !demanded && (self.last_seen != before || self.last_seen == self.last_read) {
            return false;
        }
        if let Some(path) = (unfinished.as_ref()).filter(|_| demanded || !self.said_unfinished) {
            let path = path.display();
            tracing::info!("not reloading yet: {path} is still open for writing");
        }
        self.said_unfinished = unfinished.is_some();
        unfinished.is_none()
    }

    fn stamps(&self) -> Stamps {
        let stamped = |path: PathBuf| (path.clone(), stamp(&path));
        (self.list)().into_iter().map(stamped).collect()
    }

    #[cfg(not(target_os = "linux"))]
    fn unfinished(&mut self) -> Option<PathBuf> {
        None
    }

    #[cfg(target_os = "linux")]
    fn unfinished(&mut self) -> Option<PathBuf> {
        let paths = Vec::from_iter(self.last_seen.iter().map(|(path, _)| path.as_path()));
        self.writers.as_mut()?.at_work(&paths).map(Path::to_owned)
    }
}

/// Half a policy can be a valid policy, so a writer that pauses must not be taken for done.
#[cfg(target_os = "linux")]
mod writer {
    use std::collections::HashSet;
    use std::mem::MaybeUninit;
    use std::os::fd::OwnedFd;
    use std::path::Path;

    use rustix::fs::inotify::{self, CreateFlags, ReadFlags, Reader, WatchFlags};

    pub struct Writers {
        events: OwnedFd,
        /// The watches whose files have been written to and not closed since.
        unclosed: HashSet<i32>,
    }

    impl Writers {
        pub fn new() -> Option<Self> {
            Some(Self {
                events: inotify::init(CreateFlags::NONBLOCK | CreateFlags::CLOEXEC).ok()?,
                unclosed: HashSet::new(),
            })
        }

        /// One of `paths` that is being written.
        pub fn at_work<'p>(&mut self, paths: &[&'p Path]) -> Option<&'p Path> {
            // A path may lead to another file by now. For the same file this changes nothing.
            let wanted = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
            let watch = |&path| Some((path, inotify::add_watch(&self.events, path, wanted).ok()?));
            let watches: Vec<(&Path, _)> = paths.iter().filter_map(watch).collect();
            let mut buffer = [MaybeUninit::uninit(); 1024];
            let mut reader = Reader::new(&self.events, &mut buffer);
            while let Ok(event) = reader.next() {
                if event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                    self.unclosed.clear();
                } else if event.events().contains(ReadFlags::MODIFY) {
                    self.unclosed.insert(event.wd());
                } else {
                    self.unclosed.remove(&event.wd());
                }
            }
            let unclosed = watches.iter().find(|(_, it)| self.unclosed.contains(it));
            unclosed.map(|(path, _)| *path)
        }
    }
}
