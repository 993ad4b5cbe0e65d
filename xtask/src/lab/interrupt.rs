//! Turns Ctrl-C into an error while a lab has something to clean up.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::{fmt, io};

use anyhow::{Result, ensure};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;

#[derive(Debug)]
pub struct Interrupted;

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("interrupted")
    }
}

struct Flags {
    /// While set, a signal ends the process as usual.
    unwatched: Arc<AtomicBool>,
    signalled: Arc<AtomicBool>,
}

static FLAGS: LazyLock<io::Result<Flags>> = LazyLock::new(|| {
    let flags = Flags {
        unwatched: Arc::new(true.into()),
        signalled: Arc::default(),
    };
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        flag::register_conditional_default(signal, flags.unwatched.clone())?;
        flag::register(signal, flags.signalled.clone())?;
    }
    Ok(flags)
});

pub struct InterruptWatch(&'static Flags);

impl InterruptWatch {
    pub fn start() -> Result<Self> {
        let flags = FLAGS.as_ref()?;
        flags.unwatched.store(false, Ordering::SeqCst);
        Ok(Self(flags))
    }

    pub fn check(&self) -> Result<()> {
        ensure!(!self.0.signalled.load(Ordering::SeqCst), Interrupted);
        Ok(())
    }
}

impl Drop for InterruptWatch {
    fn drop(&mut self) {
        self.0.unwatched.store(true, Ordering::SeqCst);
    }
}
