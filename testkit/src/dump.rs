//! Sparse memory as text, for the samples of stored formats: an address and 32 bytes a line.

use anyhow::{Context, Result};

const LINE: usize = 32;

/// Leaves out the lines that have only zeros.
pub fn to_lines(start: u64, bytes: &[u8]) -> String {
    let lines = (start..).step_by(LINE).zip(bytes.chunks(LINE));
    let show = |(address, line): (u64, &[u8])| {
        let digits = String::from_iter(line.iter().map(|byte| format!("{byte:02x}")));
        format!("{address:x} {digits}\n")
    };
    lines
        .filter(|(_, line)| *line != [0; LINE])
        .map(show)
        .collect()
}

pub fn from_lines(text: &str) -> Result<Vec<(u64, Vec<u8>)>> {
    let parse = |line: &str| {
        let (address, digits) = line.split_once(' ').context("a line has an address")?;
        let starts = (0..digits.len()).step_by(2);
        let bytes = starts.map(|start| u8::from_str_radix(&digits[start..][..2], 16));
        Ok((
            u64::from_str_radix(address, 16)?,
            bytes.collect::<Result<_, _>>()?,
        ))
    };
    text.lines().map(parse).collect()
}
