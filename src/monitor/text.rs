//! Tables and figures that fit a terminal.

use std::io::IsTerminal;

use comfy_table::{CellAlignment, ColumnConstraint, ContentArrangement, Table, Width, presets};
use pvrdma_device::DeviceState;

const USUAL_WIDTH: u16 = 80;

/// A column, by its heading.
#[derive(Clone, Copy)]
pub enum Column {
    /// Text is wrapped if the table would be too wide, down to the width of its heading.
    Text(&'static str),
    Word(&'static str),
    Number(&'static str),
}

pub fn table<const N: usize>(
    columns: [Column; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let terminal = std::io::stdout()
        .is_terminal()
        .then(crossterm::terminal::window_size);
    let width = terminal.and_then(Result::ok).map(|size| size.columns);
    let mut table = Table::new();
    table
        .load_preset(presets::NOTHING)
        .set_content_arrangement(ContentArrangement::Dynamic)
        .set_width(width.filter(|&width| width > 0).unwrap_or(USUAL_WIDTH))
        .set_header(
            columns.map(|(Column::Text(name) | Column::Word(name) | Column::Number(name))| name),
        )
        .add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, if index + 1 < N { 2 } else { 0 }));
        column.set_constraint(match columns[index] {
            Column::Text(name) => {
                ColumnConstraint::LowerBoundary(Width::Fixed(name.trim().len() as u16 + 2))
            }
            _ => ColumnConstraint::ContentWidth,
        });
        if matches!(columns[index], Column::Number(_)) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}

pub fn state(state: DeviceState) -> String {
    format!("{state:?}").to_lowercase()
}

/// In five characters at most: whole up to 99999, and then to three digits.
pub fn amount(value: f64) -> String {
    if value < 99_999.5 {
        return format!("{value:.0}");
    }
    let (mut scaled, mut prefix) = (value, ' ');
    for next in "kMGTPE".chars() {
        if scaled >= 999.5 {
            (scaled, prefix) = (scaled / 1000.0, next);
        }
    }
    let decimals = usize::from(scaled < 99.95) + usize::from(scaled < 9.995);
    format!("{scaled:.decimals$}{prefix}")
}

pub fn age(seconds: Option<f64>) -> String {
    match seconds.map(|seconds| seconds as u64) {
        None => "-".into(),
        Some(seconds @ ..120) => format!("{seconds}s"),
        Some(seconds @ ..7200) => format!("{}m", seconds / 60),
        Some(seconds @ ..172_800) => format!("{}h", seconds / 3600),
        Some(seconds) => format!("{}d", seconds / 86_400),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_stay_short_where_they_round_up() {
        let values = [
            0.0,
            99_999.0,
            99_999.6,
            999_500.0,
            9_996e3,
            12.34e9,
            u64::MAX as f64,
        ];
        let expected = ["0", "99999", "100k", "1.00M", "10.0M", "12.3G", "18.4E"];
        assert_eq!(values.map(amount), expected);
        let ages = [
            None,
            Some(0.9),
            Some(119.0),
            Some(120.0),
            Some(7200.0),
            Some(2e5),
        ];
        assert_eq!(ages.map(age), ["-", "0s", "119s", "2m", "2h", "2d"]);
    }
}
