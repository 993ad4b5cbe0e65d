//! The control socket: whatever is asked, the answer is JSON, and the next client is served.

use std::io::{BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};

use anyhow::Result;
use pvrdmad::control::{self, Status};
use pvrdmad::socket::Stopper;

use crate::input::Input;

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let mut request = input
        .pick(&[&b""[..], br#"{"command":"status","#, br#"{"command":"#])
        .to_vec();
    request.extend(input.0);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("control");
    let (listener, stopper) = (UnixListener::bind(&path)?, Stopper::new()?);
    let ask = || -> Result<()> {
        let mut client = UnixStream::connect(&path)?;
        client.write_all(&request)?;
        client.shutdown(Shutdown::Write)?;
        let mut answer = serde_json::Deserializer::from_reader(BufReader::new(client));
        let _: Result<Status, String> = serde::Deserialize::deserialize(&mut answer)?;
        control::request_status(&path).map(drop)
    };
    std::thread::scope(|scope| {
        let server = scope.spawn(|| {
            control::serve(&listener, &stopper, || Status {
                devices: Vec::new(),
            })
        });
        let outcome = ask();
        stopper.stop();
        outcome.and(server.join().expect("the server does not panic"))
    })
}
