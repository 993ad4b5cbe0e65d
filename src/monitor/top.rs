//! `pvrdmad top`, which asks only for counters, so that its cost does not grow with queues.

use std::io::{self, IsTerminal, Write};
use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use crossterm::event::{self, Event, KeyCode, KeyModifiers};
use crossterm::terminal::{self, Clear, ClearType};
use crossterm::{cursor, execute, queue};
use pvrdma_device::Counters;
use pvrdmad::control::{Status, request_status};

use super::text::Column::{Number, Text, Word};
use super::text::{amount, state, table};
use crate::arguments::{ControlArgs, parse_seconds};
use crate::output::print;

/// The first screen comes after this long at most.
const FIRST_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Args)]
pub struct Options {
    /// The time between two updates
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = parse_seconds)]
    interval: Duration,
    /// Print this many updates, one below the other, and exit
    #[arg(long, value_name = "N")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    daemon: ControlArgs,
}

struct Reading {
    time: Instant,
    status: Status,
}

impl Reading {
    fn take(options: &Options) -> Result<Self> {
        let status = request_status(&options.daemon.control)?;
        let time = Instant::now();
        Ok(Self { time, status })
    }

    /// Takes the next reading, and returns the rates in between, the busiest device first.
    fn advance(&mut self, options: &Options) -> Result<String> {
        let earlier = std::mem::replace(self, Self::take(options)?);
        let time = self.time - earlier.time;
        let devices = rates(&earlier.status, &self.status, time);
        Ok(
            match super::peers::rates(&earlier.status, &self.status, time) {
                Some(peers) => format!("{devices}\n\n{peers}"),
                None => devices,
            },
        )
    }
}

fn rates(earlier: &Status, later: &Status, time: Duration) -> String {
    let mut rows = Vec::new();
    for device in later.devices.iter().map(|served| &served.status) {
        let before = earlier
            .devices
            .iter()
            .find(|it| it.status.name == device.name);
        let tcp_bytes =
            (device.tcp_bytes).saturating_sub(before.map_or(0, |it| it.status.tcp_bytes));
        let before = before.map(|it| it.status.counters).unwrap_or_default();
        let rate = |counter: fn(&Counters) -> u64| {
            counter(&device.counters).saturating_sub(counter(&before)) as f64 / time.as_secs_f64()
        };
        // A rare error must not be rounded away.
        let events = |counter| amount(rate(counter).ceil());
        let row = [
            device.name.clone(),
            state(device.state),
            device.objects.qps.to_string(),
            amount(rate(|c| c.messages_sent)),
            amount(rate(|c| c.bytes_sent)),
            amount(rate(|c| c.messages_received)),
            amount(rate(|c| c.bytes_received)),
            amount(rate(|c| c.wakeups)),
            events(|c| c.error_completions + c.dropped_datagrams + c.failed_commands),
            events(|c| c.watchdog_warnings),
            amount(tcp_bytes as f64 / time.as_secs_f64()),
        ];
        rows.push((rate(|c| c.messages_sent + c.messages_received), row));
    }
    rows.sort_by(|(a, _), (b, _)| b.total_cmp(a));
    #[rustfmt::skip]
    let columns = [
        Text("\nDEVICE"), Word("\nSTATE"), Number("\nQPS"),
        Number("SENT\nmsg/s"), Number("SENT\nB/s"), Number("RECV\nmsg/s"), Number("RECV\nB/s"),
        Number("WAKEUPS\n/s"), Number("ERRORS\n/s"), Number("SPINS\n/s"), Number("BY TCP\nB/s"),
    ];
    table(columns, rows.into_iter().map(|(_, row)| row))
}

pub fn run(options: &Options) -> Result<()> {
    let mut reading = Reading::take(options)?;
    if options.count.is_none() && io::stdout().is_terminal() && io::stdin().is_terminal() {
        return run_on_screen(options, reading);
    }
    for _ in 0..options.count.map_or(u64::MAX, u64::from) {
        std::thread::sleep(options.interval);
        if !print(&(reading.advance(options)? + "\n\n"))? {
            break;
        }
    }
    Ok(())
}

fn run_on_screen(options: &Options, mut reading: Reading) -> Result<()> {
    let screen = Screen::enter()?;
    let mut due = reading.time + options.interval.min(FIRST_INTERVAL);
    loop {
        if event::poll(due.saturating_duration_since(Instant::now()))? {
            match event::read()? {
                Event::Key(key) => match (key.code, key.modifiers) {
                    (KeyCode::Char('q') | KeyCode::Esc, _)
                    | (KeyCode::Char('c'), KeyModifiers::CONTROL) => return Ok(()),
                    _ => {}
                },
                Event::Resize(..) => due = due.min(Instant::now() + FIRST_INTERVAL),
                _ => {}
            }
        } else {
            screen.show(&reading.advance(options)?)?;
            due = reading.time + options.interval;
        }
    }
}

/// The whole terminal, until it is dropped.
struct Screen;

impl Screen {
    fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self;
        let (enter, no_wrap) = (terminal::EnterAlternateScreen, terminal::DisableLineWrap);
        execute!(io::stdout(), enter, no_wrap, cursor::Hide)?;
        Ok(screen)
    }

    fn show(&self, text: &str) -> io::Result<()> {
        let room = usize::from(terminal::size()?.1.saturating_sub(2));
        let footer = match text.lines().count().saturating_sub(room) {
            0 => "q quits; `pvrdmad status` explains stalls".into(),
            hidden => format!("q quits; {hidden} more lines do not fit"),
        };
        let mut frame = Vec::new();
        for (row, line) in (0..).zip(text.lines().take(room).chain(["", &footer])) {
            queue!(
                frame,
                cursor::MoveTo(0, row),
                Clear(ClearType::FromCursorDown)
            )?;
            frame.extend(line.as_bytes());
        }
        io::stdout().write_all(&frame)?;
        io::stdout().flush()
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let (wrap, leave) = (terminal::EnableLineWrap, terminal::LeaveAlternateScreen);
        let _ = execute!(io::stdout(), cursor::Show, wrap, leave);
        let _ = terminal::disable_raw_mode();
    }
}
