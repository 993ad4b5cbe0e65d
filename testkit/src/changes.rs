//! Adding and removing devices beside traffic, which must work alike on each backend.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Error, Node, Payload, QpConfig, RecvWr, SendWr, wait_for};

use crate::holdings::Holdings;
use crate::{Daemon, send_between};

/// Exchanges messages until `done`, and returns how many.
fn chat(mut from: Node, mut to: Node, done: &AtomicBool) -> Result<u64> {
    let (sender, receiver) = from.pair_with(&mut to, |config| config)?;
    let mut messages = 0;
    while !done.load(Relaxed) {
        to.guest.post_recv(receiver, RecvWr::new(Payload::EMPTY))?;
        from.guest.post_send(sender, SendWr::send(Payload::EMPTY))?;
        assert_eq!(from.guest.wait_completion(from.cq)?.status, Status::SUCCESS);
        assert_eq!(to.guest.wait_completion(to.cq)?.status, Status::SUCCESS);
        messages += 1;
    }
    Ok(messages)
}

fn come_and_go(daemon: &Daemon, stayer: &mut Node) -> Result<()> {
    let socket = daemon.ask(&["add", "device3"])?;
    assert_eq!(daemon.socket(3).to_str(), Some(socket.trim_end()));
    let mut visitor = daemon.node(3)?;
    send_between(&mut visitor, stayer)?;
    send_between(stayer, &mut visitor)?;

    let refusal = daemon.ask(&["remove", "device3"]).unwrap_err().to_string();
    assert!(refusal.contains("give --force"), "{refusal}");
    visitor.guest.query_port()?;
    daemon.ask(&["remove", "--force", "device3"])?;
    assert!(matches!(
        visitor.guest.query_port(),
        Err(Error::Disconnected)
    ));
    assert!(!daemon.socket(3).exists());
    // On the verbs backend, its QPs keep their peers' numbers, and so their context, in being.
    Ok(stayer.guest.reset().and_then(|()| stayer.reopen())?)
}

pub fn devices_come_and_go_beside_traffic(args: &[&str]) -> Result<()> {
    let daemon = Daemon::extensible(3, args)?;
    let (from, to, mut stayer) = (daemon.node(0)?, daemon.node(1)?, daemon.node(2)?);
    // On the verbs backend, a device's first QP starts a thread that stays.
    stayer
        .guest
        .create_qp(stayer.pd, &QpConfig::rc(stayer.cq))?;
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let chatter = scope.spawn(|| chat(from, to, &done));
        let changer = scope.spawn(|| -> Result<()> {
            wait_for("traffic", || {
                let status = daemon.status(0).map_err(std::io::Error::other)?;
                Ok((status.counters.messages_sent > 0).then_some(()))
            })?;
            let before = Holdings::of(&daemon)?;
            (0..5).try_for_each(|_| come_and_go(&daemon, &mut stayer))?;
            before.await_no_more(&daemon)
        });
        let changed = changer.join();
        done.store(true, Relaxed);
        let messages = chatter.join().expect("the traffic is undisturbed")?;
        changed.expect("devices come and go")?;
        assert_eq!(daemon.status(0)?.counters.messages_sent, messages);
        Ok(())
    })
}
