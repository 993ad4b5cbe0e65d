//! Waiting until the daemons of two ends know of each other's guests.

use std::net::IpAddr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pvrdma_driver::abi::{GRH_SIZE, Gid};
use pvrdma_driver::{Payload, QpConfig, SendWr, TIMEOUT};

use crate::end::{End, QKEY};

/// Sends datagrams until the daemons know enough of each other for one to arrive.
pub fn await_route(from: &mut End, to: &mut End) -> Result<()> {
    await_route_at(from, to.address(), to)
}

/// Returns once each end's daemon knows all that the other's guest has done so far. News keeps its
/// order, so it is enough that a fresh address becomes known.
pub fn spread_news(a: &mut End, b: &mut End) -> Result<()> {
    const INDEX: u32 = 15;
    if !a.is_apart {
        return Ok(());
    }
    let spread = |from: &mut End, to: &mut End| {
        static FRESH: AtomicU32 = AtomicU32::new(0);
        let gid = IpAddr::from([
            0x2001,
            0xdb8,
            0xffff,
            0,
            0,
            0,
            0,
            FRESH.fetch_add(1, Ordering::Relaxed) as u16,
        ])
        .into();
        to.guest().bind_gid(INDEX, gid)?;
        await_route_at(from, gid, to)?;
        anyhow::Ok(to.guest().unbind_gid(INDEX, gid)?)
    };
    spread(a, b).and_then(|()| spread(b, a))
}

fn await_route_at(from: &mut End, gid: Gid, to: &mut End) -> Result<()> {
    let (sent, arrived) = (from.create_cq(1024)?, to.create_cq(1)?);
    let sender = from.datagram_qp(QpConfig::ud(sent), QKEY)?;
    let receiver = to.datagram_qp(QpConfig::ud(arrived), QKEY)?;
    let header = to.area(GRH_SIZE)?;
    to.receive(receiver, header, 0)?;
    let probe = SendWr::send(Payload::EMPTY);
    let probe = probe.to(from.address_handle(gid), receiver.number, QKEY);
    let start = Instant::now();
    while to.poll(arrived)?.is_none() {
        ensure!(start.elapsed() < TIMEOUT, "the hosts did not link up");
        from.post(sender, probe)?;
        from.next_completion(sent);
        std::thread::sleep(Duration::from_millis(2));
    }
    from.destroy_qp(sender)?;
    to.destroy_qp(receiver)
}
