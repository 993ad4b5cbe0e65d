//! Where the settings stand in the configuration file, for messages.

use std::path::Path;

use anyhow::anyhow;
use serde::{Deserialize, Serialize};

use super::Mistake;

/// The key of a device's `[[device]]` line.
pub(super) const HEADING: &str = "";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Places {
    /// The file's path, escaped for printing.
    path: String,
    /// Each key's line, with the index of its device if it has one.
    lines: Vec<(Option<usize>, String, usize)>,
}

impl Places {
    pub(super) fn new(path: &Path) -> Self {
        Self {
            path: path.to_string_lossy().escape_debug().to_string(),
            lines: Vec::new(),
        }
    }

    pub(super) fn note(&mut self, device: Option<usize>, key: &str, line: usize) {
        self.lines.push((device, key.into(), line));
    }

    /// None if the setting is not in the file. The file's devices have the lowest indices.
    pub fn line_of(&self, mistake: &Mistake) -> Option<usize> {
        let line = |wanted: &str| {
            let mut lines = self.lines.iter();
            let found = lines.find(|(device, key, _)| *device == mistake.device && key == wanted);
            found.map(|&(.., line)| line)
        };
        line(&mistake.key).or_else(|| line(HEADING))
    }

    pub fn locate(&self, mistake: Mistake) -> anyhow::Error {
        self.complain(self.line_of(&mistake), &mistake.message)
    }

    pub(super) fn complain(&self, line: Option<usize>, message: &str) -> anyhow::Error {
        match line {
            Some(line) => anyhow!("{}:{line}: {message}", self.path),
            None => anyhow!("with {}: {message}", self.path),
        }
    }
}
