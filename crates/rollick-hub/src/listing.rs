//! The files of a commit. Their names and checksums become paths, so they are checked here.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// By path in the repository.
pub type Listing = BTreeMap<String, Entry>;

/// A file, as `huggingface_hub` caches its description.
#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub size: u64,
    /// Git's SHA-1.
    pub blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_sha256: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lfs_size: Option<u64>,
    /// Only Python uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub xet_hash: Option<String>,
}

impl Entry {
    /// The checksum of the content, which names its blob and its lock.
    pub fn etag(&self) -> &str {
        self.lfs_sha256.as_ref().unwrap_or(&self.blob_id)
    }

    /// A listing may have them blanked out, for someone without access to a gated model.
    pub fn has_checksums(&self) -> bool {
        let mut hashes = self.lfs_sha256.iter().chain(&self.xet_hash);
        is_hex(&self.blob_id, 40) && hashes.all(|hash| is_hex(hash, 64))
    }
}

pub fn is_commit(revision: &str) -> bool {
    is_hex(revision, 40)
}

fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Whether joining it to a folder gives a path in that folder.
pub fn stays_inside(name: &str) -> bool {
    name.split(['/', '\\']).all(|part| !["", ".", ".."].contains(&part))
        && !name.contains(|c: char| c.is_control() || c == ':')
}
