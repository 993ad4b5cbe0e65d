//! Making a socket's file, which appears only once it listens and has its group.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::ErrorKind;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, lchown};
use std::os::unix::net::{UnixDatagram, UnixListener};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use nix::unistd::Gid;

/// The room in a `sockaddr_un`, less the final NUL.
pub const MAX_PATH_BYTES: usize = 107;
const RANDOM_LETTERS: usize = 6;

type Remover = Box<dyn FnOnce(&Path) + Send>;

/// A socket's file, by its absolute path. Dropping this removes the file.
pub struct SocketFile {
    path: PathBuf,
    remover: Option<Remover>,
}

impl SocketFile {
    /// For a file that another process has made, and is to remove.
    pub fn removed_by(path: PathBuf, remover: impl FnOnce(&Path) + Send + 'static) -> Self {
        let remover = Some(Box::new(remover) as Remover);
        Self { path, remover }
    }

    pub fn folder(&self) -> PathBuf {
        self.path.with_file_name("")
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        match self.remover.take() {
            Some(remover) => remover(&self.path),
            None => drop(fs::remove_file(&self.path)),
        }
    }
}

/// Makes an absolute `path` relative to the working folder, if it is too long for a socket.
fn shortened(path: &Path) -> &Path {
    let is_long = path.as_os_str().len() > MAX_PATH_BYTES;
    let here = std::env::current_dir().ok().filter(|_| is_long);
    (here.and_then(|here| path.strip_prefix(here).ok())).unwrap_or(path)
}

pub fn check_length(path: &Path) -> Result<()> {
    let length = shortened(path).as_os_str().len();
    ensure!(
        length <= MAX_PATH_BYTES,
        "cannot listen at {path:?}: it has {length} bytes, and a socket's path at most {MAX_PATH_BYTES}"
    );
    Ok(())
}

/// Listens at an absolute `path`, replacing a socket that nobody has any more, and nothing else. The
/// owner and `group` may connect.
pub fn listen(path: &Path, group: Option<Gid>) -> Result<(UnixListener, SocketFile)> {
    let failure = || format!("cannot listen at {path:?}");
    check_length(path)?;
    remove_stale(path)?;
    let (listener, draft) = listen_beside(shortened(path))
        .with_context(failure)?
        .into_parts();
    if group.is_some() {
        set_group(&draft, group).with_context(failure)?;
    }
    (draft.persist_noclobber(path).map_err(|error| error.error)).with_context(failure)?;
    let (path, remover) = (path.into(), None);
    Ok((listener, SocketFile { path, remover }))
}

fn remove_stale(path: &Path) -> Result<()> {
    let Ok(metadata) = path.symlink_metadata() else {
        return Ok(());
    };
    ensure!(
        metadata.file_type().is_socket(),
        "{path:?} exists and is not a socket; choose another path"
    );
    // A datagram probe is refused only by a dead socket, and does not disturb a live one.
    match UnixDatagram::unbound()?.connect(shortened(path)) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => fs::remove_file(path)
            .with_context(|| format!("cannot remove the stale socket {path:?}")),
        _ => bail!("{path:?} is in use; stop its server or choose another path"),
    }
}

/// Listens at a hidden name. `ss` goes on showing that one, so it has as much of the real name as
/// fits.
fn listen_beside(path: &Path) -> Result<tempfile::NamedTempFile<UnixListener>> {
    let name = path.file_name().context("it names no file")?.as_bytes();
    let room = name.len() + MAX_PATH_BYTES - path.as_os_str().len();
    let random_letters = RANDOM_LETTERS.min(room);
    let mut prefix = [b".", name, b"."].concat();
    prefix.truncate(room - random_letters);
    let folder = Path::new(".").join(path.with_file_name(""));
    // The builder's path is absolute, which may be too long.
    let bind = |draft: &Path| {
        UnixListener::bind(path.with_file_name(draft.file_name().unwrap_or_default()))
    };
    let mut builder = tempfile::Builder::new();
    builder.prefix(OsStr::from_bytes(&prefix));
    Ok(builder.rand_bytes(random_letters).make_in(folder, bind)?)
}

/// Lets `group` connect beside the owner, or nobody.
pub fn set_group(socket: &Path, group: Option<Gid>) -> Result<()> {
    if let Some(group) = group {
        lchown(socket, None, Some(group.as_raw())).with_context(|| {
            format!("cannot give the socket to group {group}, of which the daemon must be a member")
        })?;
    }
    let mode = group.map_or(0o600, |_| 0o660);
    Ok(fs::set_permissions(socket, Permissions::from_mode(mode))?)
}
