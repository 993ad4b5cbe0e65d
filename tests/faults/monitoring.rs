//! What an operator sees of a peer.

use std::time::Duration;

use anyhow::{Context, Result};
use pvrdma_driver::wait_for;
use pvrdma_testkit::cable::Faults;

use crate::hosts::with_hosts;
use crate::traffic::Traffic;

const PEER: &str = "192.0.2.2:7820";

#[test]
fn status_top_and_metrics_show_a_peers_state_round_trip_and_bytes() -> Result<()> {
    with_hosts(|hosts| {
        let (mut traffic, delay) = (Traffic::new(hosts)?, Duration::from_millis(20));
        hosts.cable.set(Faults {
            delay,
            ..Faults::default()
        });
        let metric = |metrics: &str, name: &str| -> Result<f64> {
            let series = format!("pvrdmad_peer_{name}{{peer=\"{PEER}\"}} ");
            let value = metrics.lines().find_map(|line| line.strip_prefix(&series));
            Ok(value.context(series)?.parse()?)
        };
        // The round trip is measured now and then, while there is traffic.
        for round in 1.. {
            traffic.post(hosts)?;
            traffic.check(hosts)?;
            let metrics = hosts.daemons[0].ask(&["metrics"])?;
            if round >= 3 && metric(&metrics, "round_trip_seconds")? >= 2.0 * delay.as_secs_f64() {
                break;
            }
            assert!(round < 200, "{metrics}");
        }
        let daemon = &hosts.daemons[0];
        let metrics = daemon.ask(&["metrics"])?;
        assert_eq!(metric(&metrics, "up")?, 1.0);
        assert!(metric(&metrics, "connections")? >= 1.0);
        // A round carries 395 kB three times in each direction.
        for name in ["sent_bytes_total", "received_bytes_total"] {
            assert!(metric(&metrics, name)? > 3.5e6, "{metrics}");
        }
        let row = |arguments: &[&str]| {
            let screen = daemon.ask(arguments).unwrap_or_default();
            let row = screen.lines().find(|line| line.starts_with(PEER));
            Vec::from_iter(row.unwrap_or_default().split_whitespace().map(String::from))
        };
        let (status, top) = (row(&["status"]), ["top", "--count=1", "--interval=0.1"]);
        assert!(
            status[2].ends_with("ms") && status[3].ends_with('M') && status[5] == "linked",
            "{status:?}"
        );
        assert!(row(&top)[1] == "linked" && row(&top)[2].ends_with("ms"));

        hosts.cable.set(Faults {
            is_deaf: [true; 2],
            ..Faults::default()
        });
        wait_for("the peer to be down", || {
            Ok((row(&top)[1] == "down").then_some(()))
        })?;
        assert_eq!(metric(&daemon.ask(&["metrics"])?, "up")?, 0.0);
        Ok(())
    })
}
