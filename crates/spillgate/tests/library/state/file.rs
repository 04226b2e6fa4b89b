//! The file, and what can be wrong with it.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use spillgate::Algorithm::{self, *};
use spillgate::{Found, Limiter, MemoryStore, StateFile};
use tempfile::TempDir;

use super::format::altered;
use super::{HOUR, clock, remaining};
use crate::limit;

fn place() -> (TempDir, PathBuf) {
    let directory = TempDir::new().unwrap();
    let path = directory.path().join("state");
    (directory, path)
}

fn open(path: &Path) -> (StateFile, Limiter) {
    let file = StateFile::open(path, MemoryStore::builder()).unwrap();
    let limiter = file.store().limiter("api", limit(SlidingLog, "5/day"));
    (file, limiter)
}

fn charge_and_save(path: &Path) {
    let (mut file, limiter) = open(path);
    let _ = limiter.check("alice");
    assert_eq!(
        file.save().unwrap(),
        Some(fs::metadata(path).unwrap().len())
    );
}

fn names_in(directory: &TempDir) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names = Vec::from_iter(entries.map(|it| it.unwrap().file_name().display().to_string()));
    names.sort();
    names
}

#[test]
fn only_a_change_of_usage_is_written() {
    for algorithm in Algorithm::ALL {
        let ((_directory, path), clock) = (place(), clock());
        let mut file = StateFile::open(&path, MemoryStore::builder().clock(&clock)).unwrap();
        let limiter = file.store().limiter("api", limit(algorithm, "3/100day"));
        let mut writes = || file.save().unwrap().is_some();
        assert!(!writes() && !path.exists());

        for _ in 0..3 {
            clock.advance(48 * HOUR);
            assert!(limiter.check("alice").is_allowed());
            assert!(writes() && !writes(), "{algorithm}");
        }
        assert!(!limiter.check("alice").is_allowed());
        let _ = (limiter.peek("alice"), limiter.peek("bob"));
        assert!(!limiter.reset("bob"));
        clock.advance(HOUR);
        assert!(!writes(), "{algorithm}");

        limiter.refund("alice", 1);
        assert!(writes());
        let _ = limiter.charge("alice", 1);
        assert!(writes());
        assert!(limiter.reset("alice"));
        assert!(writes());
    }
}

#[test]
fn an_unusable_file_is_set_aside_and_never_over_an_earlier_one() {
    let (_directory, path) = place();
    let mut damaged_at_the_start = altered(|_| {});
    damaged_at_the_start[..9].copy_from_slice(b"scribbles");
    let files = [
        (damaged_at_the_start, ErrorKind::InvalidData),
        (b"spillg".to_vec(), ErrorKind::InvalidData),
        (Vec::new(), ErrorKind::InvalidData),
        (altered(|bytes| bytes[16] = 3), ErrorKind::Unsupported),
    ];
    let kept = files.map(|(bytes, kind)| {
        fs::write(&path, &bytes).unwrap();
        let (mut file, limiter) = open(&path);
        let _ = limiter.check("alice");
        file.save().unwrap();
        let Found::Unusable { cause, set_aside } = file.found() else {
            panic!("{file:?}");
        };
        assert_eq!(cause.kind(), kind);
        (set_aside.clone().unwrap(), bytes)
    });
    for (path, bytes) in kept {
        assert_eq!(fs::read(path).unwrap(), bytes);
    }
}

#[test]
fn a_file_that_was_never_a_state_file_is_refused_and_left_alone() {
    let (directory, path) = place();
    let disk_image = [&[0; 40_000][..], b"CD001", &[0; 99]].concat();
    let files = [&b"\n"[..], b"spillgate state is kept in /var", &disk_image];
    for bytes in files {
        fs::write(&path, bytes).unwrap();
        let error = StateFile::open(&path, MemoryStore::builder()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
        assert_eq!(fs::read(&path).unwrap(), bytes);
        assert_eq!(names_in(&directory), ["state"]);
    }
}

#[test]
fn a_file_that_turns_up_later_is_not_overwritten() {
    let (directory, path) = place();
    let (mut file, limiter) = open(&path);
    fs::write(&path, "from a backup").unwrap();
    let _ = limiter.check("alice");
    file.save().unwrap();
    let aside = directory.path().join("state.set-aside-1");
    assert_eq!(fs::read(&aside).unwrap(), b"from a backup");
    assert_eq!(file.take_set_aside(), Some(aside));
    assert_eq!(file.take_set_aside(), None);
}

#[test]
fn a_file_that_takes_the_place_of_ours_is_not_overwritten() {
    let (_directory, path) = place();
    charge_and_save(&path);
    let backup = fs::read(&path).unwrap();
    let (mut file, limiter) = open(&path);
    for bytes in [&b"notes"[..], &backup, &vec![b'x'; backup.len()]] {
        fs::write(&path, bytes).unwrap();
        let _ = limiter.charge("alice", 1);
        file.save().unwrap();
        assert_eq!(fs::read(file.take_set_aside().unwrap()).unwrap(), bytes);
    }
    let _ = limiter.charge("alice", 1);
    file.save().unwrap();
    assert_eq!(file.take_set_aside(), None);
}

#[test]
fn one_holder_at_a_time() {
    let (_directory, path) = place();
    let first = open(&path);
    let second = StateFile::open(&path, MemoryStore::builder());
    assert_eq!(second.unwrap_err().kind(), ErrorKind::WouldBlock);
    drop(first);
    open(&path);
}

#[cfg(unix)]
#[test]
fn a_holder_whose_lock_was_replaced_leaves_the_new_holders_file_alone() {
    let (directory, path) = place();
    charge_and_save(&path);
    let (mut first, limiter) = open(&path);
    fs::remove_file(directory.path().join("state.lock")).unwrap();
    let (mut second, its_limiter) = open(&path);
    let _ = (limiter.check("alice"), its_limiter.check("bob"));
    second.save().unwrap();
    let seconds = fs::read(&path).unwrap();

    let error = first.save().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
    assert!(error.to_string().contains("state.lock"), "{error}");
    drop(second);
    first.save().unwrap();
    assert_eq!(fs::read(first.take_set_aside().unwrap()).unwrap(), seconds);
}

#[test]
fn someone_elses_tmp_file_is_named_and_kept() {
    let (directory, path) = place();
    let notes = directory.path().join("state.tmp");
    fs::write(&notes, "notes").unwrap();
    let (mut file, limiter) = open(&path);
    let _ = limiter.check("alice");
    let error = file.save().unwrap_err();
    assert!(error.to_string().contains("state.tmp"), "{error}");
    assert_eq!(fs::read(notes).unwrap(), b"notes");
    assert!(file.has_unsaved_usage());
}

#[test]
fn a_failed_save_keeps_the_old_file_and_is_tried_again() {
    let (directory, path) = place();
    charge_and_save(&path);
    let before = fs::read(&path).unwrap();
    let (mut file, limiter) = open(&path);
    let _ = limiter.check("alice");

    let obstacle = directory.path().join("state.tmp");
    fs::create_dir(&obstacle).unwrap();
    assert!(file.save().is_err());
    assert_eq!(fs::read(&path).unwrap(), before);

    fs::remove_dir(&obstacle).unwrap();
    assert!(file.save().unwrap().is_some());
    drop(file);
    assert_eq!(remaining(&open(&path).1, "alice"), 3);
}

#[test]
fn a_deleted_directory_is_made_again() {
    let (directory, path) = place();
    let (mut file, limiter) = open(&path);
    fs::remove_dir_all(&directory).unwrap();
    let _ = limiter.check("alice");
    file.save().unwrap();
    assert_eq!(names_in(&directory), ["state", "state.lock"]);
}

#[test]
fn what_a_killed_save_left_is_removed() {
    let (directory, path) = place();
    charge_and_save(&path);
    let whole = fs::read(&path).unwrap();
    for left in [&whole[..0], &whole[..12], &whole, &[0; 99]] {
        fs::write(directory.path().join("state.tmp"), left).unwrap();
        assert_eq!(remaining(&open(&path).1, "alice"), 4);
        assert_eq!(names_in(&directory), ["state", "state.lock"]);
    }
}

#[test]
fn a_directory_is_refused_and_left_alone() {
    let (directory, path) = place();
    fs::create_dir(&path).unwrap();
    for path in [path, directory.path().join("new/")] {
        let error = StateFile::open(path, MemoryStore::builder()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(names_in(&directory), ["state"]);
}

#[cfg(unix)]
#[test]
fn a_link_is_followed_and_stays_a_link() {
    let (directory, path) = place();
    std::os::unix::fs::symlink("volume/real", &path).unwrap();
    charge_and_save(&path);
    assert!(path.is_symlink());

    let (_held, limiter) = open(&directory.path().join("volume/real"));
    assert_eq!(remaining(&limiter, "alice"), 4);
    let through_link = StateFile::open(&path, MemoryStore::builder());
    assert_eq!(through_link.unwrap_err().kind(), ErrorKind::WouldBlock);
}
