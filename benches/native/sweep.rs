//! A plot of latency and bandwidth by message size.

use std::path::Path;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;
use pvrdma_driver::Placement;
use pvrdma_testkit::method::{Cores, MIB, Samples, median_round};

use crate::latency::Probe;
use crate::testbed::{Pair, Subject, settle};
use crate::throughput::Stream;
use crate::ucx;

/// Sizes go from 8 bytes to 4 MiB.
const EXPONENTS: std::ops::Range<i32> = 3..23;
const ROUNDS: usize = 5;

pub fn draw(cores: Cores, file: &Path) -> Result<()> {
    let daemon = Subject::ours(cores).pinned_daemon(2)?;
    let (mut latencies, mut bandwidths) = (Vec::new(), Vec::new());
    for size in EXPONENTS.map(|exponent| 1 << exponent) {
        let timed = (16 * MIB / size).clamp(10, 1000);
        let samples = Samples {
            warm_up: timed / 2,
            timed,
        };
        let mut probe = Probe::new(Pair::on(&daemon, 0, 1)?, size)?;
        let latency = median_round(ROUNDS, || {
            let ours = samples.median(|| probe.message())?;
            settle(&daemon)?;
            Ok([ours, ucx::latency(cores, size, samples)?])
        })?;
        drop(probe);

        let mut pair = Pair::on(&daemon, 0, 1)?;
        let mut stream = Stream::new(&mut pair, size, Placement::Adjacent)?;
        let bandwidth = median_round(ROUNDS, || {
            let ours = stream.bandwidth(&mut pair)?;
            settle(&daemon)?;
            Ok([ours, stream.memcpy(cores, &pair)?])
        })?;
        eprintln!(
            "{size} bytes: {:.2} us, {:.0} MiB/s",
            latency.ours, bandwidth.ours
        );
        latencies.push([latency.ours, latency.reference]);
        bandwidths.push([bandwidth.ours, bandwidth.reference]);
    }

    let canvas = SVGBackend::new(file, (960, 380)).into_drawing_area();
    canvas.fill(&WHITE)?;
    let (left, right) = canvas.split_horizontally(480);
    panel(&left, "Send latency (µs)", "UCX, shared memory", &latencies)?;
    panel(&right, "Write bandwidth (MiB/s)", "memcpy", &bandwidths)?;
    Ok(canvas.present()?)
}

/// `figures` has ours and the reference for each size.
fn panel(
    area: &DrawingArea<SVGBackend<'_>, Shift>,
    title: &str,
    reference_name: &str,
    figures: &[[f64; 2]],
) -> Result<()> {
    let values = || figures.iter().flatten().copied();
    let low = values().fold(f64::INFINITY, f64::min);
    let high = values().fold(0.0, f64::max);
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 20))
        .margin(16)
        .x_label_area_size(40)
        .y_label_area_size(56)
        .build_cartesian_2d(
            EXPONENTS.start..EXPONENTS.end - 1,
            (low / 2.0..high * 2.0).log_scale(),
        )?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 14))
        .x_desc("Message size (bytes)")
        .x_label_formatter(&|exponent| {
            let prefix = ["", "K", "M"][*exponent as usize / 10];
            format!("{}{prefix}", 1 << (exponent % 10))
        })
        .y_label_formatter(&|value| format!("{}", *value as f32))
        .draw()?;
    let lines = [
        ("pvrdmad", RGBColor(0, 90, 181)),
        (reference_name, RGBColor(150, 150, 150)),
    ];
    for (column, (name, colour)) in lines.into_iter().enumerate() {
        let style = colour.stroke_width(2);
        let points = EXPONENTS.zip(figures.iter().map(|row| row[column]));
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(name)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::LowerRight)
        .label_font(("sans-serif", 14))
        .background_style(WHITE)
        .draw()?;
    Ok(())
}
