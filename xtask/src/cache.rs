//! Slow build products, kept outside the checkout under a hash of their inputs.

use std::env;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use sha2::{Digest, Sha256};
use walkdir::WalkDir;

/// How much of a failed build's log is shown.
const LOG_TAIL_LINES: usize = 40;

/// A folder in the cache, named by everything that goes into it.
pub struct Entry {
    name: &'static str,
    inputs: Sha256,
}

impl Entry {
    pub fn new(name: &'static str) -> Self {
        Self {
            name,
            inputs: Sha256::new(),
        }
    }

    pub fn input(mut self, bytes: impl AsRef<[u8]>) -> Self {
        let bytes = bytes.as_ref();
        self.inputs.update(bytes.len().to_le_bytes());
        self.inputs.update(bytes);
        self
    }

    /// Adds the names and contents of all files under `folder`, but not where it is.
    pub fn input_folder(mut self, folder: &Path) -> Result<Self> {
        for entry in WalkDir::new(folder).sort_by_file_name() {
            let path = entry?.into_path();
            if path.is_file() {
                let name = path.strip_prefix(folder)?.as_os_str();
                self = self.input(name.as_bytes()).input(fs::read(&path)?);
            }
        }
        Ok(self)
    }

    /// Returns the folder, which `build` fills the first time.
    ///
    /// A failed or interrupted build is never mistaken for a finished one, and labs that
    /// start together wait for one build.
    pub fn get(self, what: &str, build: impl FnOnce(&Build) -> Result<()>) -> Result<PathBuf> {
        let hash = format!("{:x}", self.inputs.finalize());
        let folder = root()?.join(format!("{}-{}", self.name, &hash[..16]));
        if folder.exists() {
            return Ok(folder);
        }
        let lock = File::create(folder.with_file_name(format!("{}.lock", self.name)))?;
        lock.lock()?;
        if folder.exists() {
            return Ok(folder);
        }
        let partial = Build {
            out: folder.with_file_name(format!("{}.partial", self.name)),
            log: folder.with_file_name(format!("{}.log", self.name)),
        };
        eprintln!("xtask: building {what} (log: {})", partial.log.display());
        if partial.out.exists() {
            fs::remove_dir_all(&partial.out)?;
        }
        fs::create_dir(&partial.out)?;
        File::create(&partial.log)?;
        build(&partial).with_context(|| format!("cannot build {what}"))?;
        fs::rename(&partial.out, &folder)?;
        Ok(folder)
    }
}

/// A cache entry in the making.
pub struct Build {
    pub out: PathBuf,
    log: PathBuf,
}

impl Build {
    /// Runs one step quietly; its output is shown only if it fails.
    pub fn run(&self, command: &mut Command) -> Result<()> {
        let log = File::options().append(true).open(&self.log)?;
        command.stdin(Stdio::null());
        command.stdout(log.try_clone()?).stderr(log);
        let program = command.get_program().display().to_string();
        let status = command.status().context(program)?;
        if !status.success() {
            let log = fs::read(&self.log)?;
            let log = String::from_utf8_lossy(&log);
            let lines: Vec<_> = log.lines().collect();
            let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
            bail!("{status}, after:\n{tail}");
        }
        Ok(())
    }
}

pub fn root() -> Result<PathBuf> {
    let caches = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("neither XDG_CACHE_HOME nor HOME is set")?;
    let root = caches.join("pvrdmad");
    fs::create_dir_all(&root).with_context(|| format!("cannot create {}", root.display()))?;
    Ok(root)
}
