//! One model's part of the cache, laid out and locked as `huggingface_hub` does it.
//!
//! ```text
//! .locks/models--OWNER--NAME/ETAG.lock    held while that blob is written or linked
//! models--OWNER--NAME/
//!     blobs/ETAG                          a file's content
//!     snapshots/COMMIT/FILE               a link to a blob
//!     refs/REVISION                       the commit of a branch or tag
//!     trees/COMMIT.json                   the commit's listing
//!     .no_exist/COMMIT/FILE               Python found that there is no such file
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde_json::json;

use crate::listing::{Entry, Listing, is_commit};

const TREE_FORMAT: u32 = 1;

pub struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(root: &Path, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    pub fn lock_file(&self, etag: &str) -> PathBuf {
        self.locks.join(format!("{etag}.lock"))
    }

    fn tree(&self, commit: &str) -> PathBuf {
        self.folder.join(format!("trees/{commit}.json"))
    }

    /// Those that have a snapshot.
    pub fn commits(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder.join("snapshots")).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let mut commits: Vec<_> = names.filter(|name| is_commit(name)).collect();
        commits.sort();
        commits
    }

    pub fn commit_of(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn save_ref(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.replace(&self.folder.join("refs").join(revision), commit)
    }

    pub fn listing(&self, commit: &str) -> Option<Listing> {
        #[derive(Deserialize)]
        struct Tree {
            format_version: u32,
            files: Listing,
        }
        let Tree { format_version, files } =
            serde_json::from_slice(&fs::read(self.tree(commit)).ok()?).ok()?;
        (format_version == TREE_FORMAT && files.values().all(Entry::has_checksums)).then_some(files)
    }

    pub fn save_listing(&self, commit: &str, listing: &Listing) -> io::Result<()> {
        let tree = json!({"format_version": TREE_FORMAT, "files": listing});
        self.replace(&self.tree(commit), &tree.to_string())
    }

    pub fn is_absent(&self, commit: &str, name: &str) -> bool {
        self.folder.join(".no_exist").join(commit).join(name).exists()
    }

    /// Puts a blob in a snapshot. The caller holds the blob's lock.
    pub fn link(&self, commit: &str, name: &str, etag: &str) -> io::Result<()> {
        let link = self.snapshot(commit).join(name);
        create_parent(&link)?;
        if link.is_symlink() && !link.exists() {
            fs::remove_file(&link)?;
        }
        // Relative, so that the cache can be moved.
        #[cfg(unix)]
        let target = format!("{}blobs/{etag}", "../".repeat(1 + name.split('/').count()));
        #[cfg(unix)]
        if std::os::unix::fs::symlink(target, &link).is_ok() || link.exists() {
            return Ok(());
        }
        // As Python does on a file system without links.
        fs::rename(self.blob(etag), link)
    }

    /// A reader sees the old text or the new.
    fn replace(&self, path: &Path, text: &str) -> io::Result<()> {
        create_parent(path)?;
        // Made as any other file is, since a temporary one is for its owner alone.
        let mut file =
            tempfile::Builder::new().make_in(&self.folder, |path| File::create_new(path))?;
        file.write_all(text.as_bytes())?;
        file.persist(path)?;
        Ok(())
    }
}

/// Takes the `flock` that Python takes, until the file is dropped. There is no time limit: its
/// holder may have gigabytes to go, and the system frees it if the holder dies.
pub fn lock(path: &Path, on_wait: impl Fn()) -> io::Result<File> {
    loop {
        let file = open_to_write(path)?;
        // As Python does, for a cache that a group shares. Only the file's owner can.
        #[cfg(unix)]
        let _ = file.set_permissions(std::os::unix::fs::PermissionsExt::from_mode(0o664));
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                on_wait();
                file.lock()?;
            }
            // Some cluster file systems have no locks. Two downloads then write the same bytes.
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::Unsupported => {}
            Err(TryLockError::Error(error)) => return Err(error),
        }
        // Some releases of Python's `filelock` delete the file as they unlock it.
        #[cfg(unix)]
        if std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) == 0 {
            continue;
        }
        return Ok(file);
    }
}

/// Makes the file and its folder if they are not there, and keeps any content.
pub fn open_to_write(path: &Path) -> io::Result<File> {
    create_parent(path)?;
    File::options().read(true).write(true).create(true).truncate(false).open(path)
}

fn create_parent(path: &Path) -> io::Result<()> {
    fs::create_dir_all(path.parent().expect("it is in the cache"))
}
