//! Assertions that something fails for the right reason.

use std::fmt::Display;
use std::io;

/// Expects an error whose message, with its causes, holds `words`.
#[track_caller]
pub fn expect_error<T>(outcome: Result<T, impl Display>, words: &str) {
    let Err(error) = outcome else {
        panic!("expected {words:?}, but it succeeded");
    };
    let message = format!("{error:#}");
    assert!(
        message.contains(words),
        "expected {words:?}, got {message:?}"
    );
}

/// Expects a refusal with `errno`, by the device or by the host. It goes by the message, which is
/// all that an endpoint on another host reports.
#[track_caller]
pub fn expect_errno<T>(outcome: Result<T, impl Display>, errno: i32) {
    expect_error(outcome, &io::Error::from_raw_os_error(errno).to_string());
}
