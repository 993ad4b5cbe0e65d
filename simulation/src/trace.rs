//! What has happened in a run, with the product's own log among it.

use std::cell::RefCell;
use std::fmt::Display;

use crate::ambient;

thread_local! {
    static LINES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

macro_rules! trace {
    ($($words:tt)*) => { $crate::trace::add(format_args!($($words)*)) };
}
pub(crate) use trace;

struct Logger;

impl log::Log for Logger {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        trace!("log of {}: {}", record.target(), record.args());
    }

    fn flush(&self) {}
}

pub fn follow_log() {
    if log::set_logger(&Logger).is_ok() {
        log::set_max_level(log::LevelFilter::Info);
    }
}

pub fn add(line: impl Display) {
    if let Some(time) = ambient::elapsed() {
        LINES.with_borrow_mut(|lines| lines.push(format!("{:10.6} {line}", time.as_secs_f64())));
    }
}

pub fn take() -> Vec<String> {
    LINES.take()
}
