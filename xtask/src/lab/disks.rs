//! The guests' folders as disk images, since QEMU does not migrate a guest that has mounted 9p.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use walkdir::WalkDir;

use crate::tree::Tree;

/// A larger share, such as `/tmp`, keeps only the files directly in it.
const LARGEST_SHARE: u64 = 256 << 20;
const BLOCK: u64 = 4096;

/// The device by which a guest knows its folder number `index`.
pub fn device(index: usize) -> Result<String> {
    let letter = ('a'..='z').nth(index);
    Ok(format!(
        "/dev/vd{}",
        letter.ok_or_else(|| anyhow::anyhow!("too many shares"))?
    ))
}

pub fn of_tree(tree: &Tree) -> Result<PathBuf> {
    let entry = tree.derive("tree-disk");
    let folder = entry.get("a disk of the tree", |build| {
        make(&tree.root, &build.out.join("disk"))
    })?;
    Ok(folder.join("disk"))
}

/// Writes `image`, which may lie in `folder`.
pub fn of_share(folder: &Path, image: &Path) -> Result<()> {
    let mut total = 0;
    let is_small = sizes(folder).all(|size| {
        total += size;
        total <= LARGEST_SHARE
    });
    if is_small && !image.starts_with(folder) {
        return make(folder, image);
    }
    eprintln!(
        "the guests get only the small files directly in {folder:?}, since it is copied to a disk"
    );
    let files = tempfile::tempdir()?;
    for entry in fs::read_dir(folder)?.flatten() {
        if entry
            .metadata()
            .is_ok_and(|it| it.is_file() && it.len() <= LARGEST_SHARE / 16)
        {
            // Another user's file is of no use to the script either.
            let _ = fs::copy(entry.path(), files.path().join(entry.file_name()));
        }
    }
    make(files.path(), image)
}

/// What each file and folder takes on a disk.
fn sizes(folder: &Path) -> impl Iterator<Item = u64> {
    let entries = WalkDir::new(folder).into_iter().flatten();
    entries.map(|entry| {
        entry
            .metadata()
            .map_or(0, |it| it.len())
            .next_multiple_of(BLOCK)
            + BLOCK
    })
}

fn make(folder: &Path, image: &Path) -> Result<()> {
    let (files, bytes) =
        sizes(folder).fold((0, 0), |(files, bytes), size| (files + 1, bytes + size));
    let output = Command::new("/usr/sbin/mke2fs")
        .args([
            "-q",
            "-t",
            "ext4",
            "-O",
            "^has_journal,^metadata_csum",
            "-b",
            "4096",
        ])
        .args(["-N", &(files + 64).to_string(), "-d"])
        .args([folder, image])
        .arg((bytes / BLOCK + 4096).to_string())
        .output()?;
    ensure!(
        output.status.success(),
        "mke2fs: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(())
}
