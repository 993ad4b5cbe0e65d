//! Every crate that the workspace builds can be used under permissive terms.

use anyhow::Result;
use spdx::{Expression, ParseMode};
use xshell::{Shell, cmd};

const ACCEPTED: [&str; 9] = [
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "MIT",
    "NCSA",
    "Unicode-3.0",
    "Unlicense",
    "Zlib",
];

fn is_accepted(terms: &str) -> bool {
    Expression::parse_mode(terms, ParseMode::LAX).is_ok_and(|terms| {
        terms.evaluate(|term| {
            term.license
                .id()
                .is_some_and(|id| ACCEPTED.contains(&id.name))
        })
    })
}

#[test]
fn copyleft_and_missing_terms_are_not_accepted() {
    assert!(is_accepted("MIT/Apache-2.0") && is_accepted("MIT OR LGPL-2.1-or-later"));
    assert!(!is_accepted("MIT AND GPL-2.0-only") && !is_accepted(""));
}

#[test]
fn every_dependency_has_an_accepted_licence() -> Result<()> {
    let (sh, format) = (Shell::new()?, "{l}|{p}");
    let list = cmd!(
        sh,
        "cargo tree --locked --workspace --all-features --prefix none --format {format}"
    )
    .read()?;
    let crates: Vec<_> = list
        .lines()
        .filter_map(|line| line.split_once('|'))
        .collect();
    assert!(crates.len() > 100, "{list}");
    let refused: Vec<_> = crates
        .iter()
        .filter(|(terms, _)| !is_accepted(terms))
        .collect();
    assert!(refused.is_empty(), "{refused:#?}");
    Ok(())
}
