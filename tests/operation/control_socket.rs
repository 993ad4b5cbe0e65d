//! No client of the control socket holds up another, and none is served after it gave up.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitPidFlag, waitpid};
use pvrdma_testkit::Daemon;

#[test]
fn clients_that_say_nothing_or_read_nothing_delay_nobody() -> Result<()> {
    let daemon = Daemon::start(3, &[])?;
    let (mut from, mut to) = (daemon.node(0)?, daemon.node(1)?);
    // Enough for an answer that is larger than a socket's buffer.
    for _ in 0..1000 {
        from.pair_with(&mut to, |config| config.depth(1))?;
    }
    let client = |words: &str| -> Result<_> {
        let mut client = UnixStream::connect(daemon.control_socket())?;
        client.write_all(words.as_bytes())?;
        Ok(client)
    };
    // More than the daemon keeps.
    let _silent = (0..300).map(|_| client("")).collect::<Result<Vec<_>>>()?;
    let mut halting = client(r#"{"command":"#)?;
    let mut deaf = client("{\"command\":\"inspect\"}\n")?;
    daemon.ask(&["remove", "device2"])?;
    assert_eq!(daemon.device_names()?, ["device0", "device1"]);

    // They are still served, so the daemon did not wait until it gave up on them.
    halting.write_all(b"\"status\"}\n")?;
    for (client, least_bytes) in [(&mut halting, 0), (&mut deaf, 400_000)] {
        let mut answer = Vec::new();
        client.read_to_end(&mut answer)?;
        assert!(answer.len() > least_bytes, "{}", answer.len());
        let answer: serde_json::Value = serde_json::from_slice(&answer)?;
        assert_eq!(answer["Ok"]["devices"][0]["name"], "device0");
    }
    Ok(())
}

#[test]
fn a_request_that_timed_out_is_never_carried_out() -> Result<()> {
    let daemon = Daemon::extensible(1, &[])?;
    kill(daemon.process.pid(), Signal::SIGSTOP)?;
    waitpid(daemon.process.pid(), Some(WaitPidFlag::WUNTRACED))?;
    for request in [["remove", "device0"], ["add", "device1"]] {
        let outcome = daemon.ask(&[request[0], request[1], "--timeout=0.1"]);
        let complaint = outcome.unwrap_err().to_string();
        assert!(complaint.contains("will not do it later"), "{complaint}");
    }
    kill(daemon.process.pid(), Signal::SIGCONT)?;
    assert_eq!(daemon.device_names()?, ["device0"]);
    Ok(())
}
