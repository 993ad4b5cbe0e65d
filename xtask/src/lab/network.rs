//! Ethernet between the guests, over Unix sockets: no packet can leave the machine.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::thread;

use anyhow::Result;

use super::guest::Guest;
use super::qemu::escape;

/// QEMU sends each frame after its length, a big-endian `u32`.
const HEADER: usize = 4;
/// Frames that may wait for a slow or paused guest before the switch drops them.
const QUEUE_FRAMES: usize = 4096;

/// Wires up one LAN and returns the `-netdev` of each guest, whose id is `lan<number>`.
/// A QEMU that `takes_cable` retries its connection until the other end listens, and never migrates.
pub fn connect(guests: &[Guest], lan: usize, takes_cable: bool) -> Result<Vec<String>> {
    let id = format!("lan{lan}");
    let netdev = |end: &Guest, role: &str| {
        let path = escape(&end.path(&id));
        format!("stream,id={id},addr.type=unix,addr.path={path},{role}")
    };
    // A plain cable where one will do, so that no switch slows the rxe that we compare with.
    if let ([first, _], true) = (guests, takes_cable) {
        let roles = ["server=on", "reconnect-ms=100"];
        return Ok(roles.map(|role| netdev(first, role)).into());
    }

    let ports = Arc::new(Ports::default());
    for (index, guest) in guests.iter().enumerate() {
        let (listener, ports) = (UnixListener::bind(guest.path(&id))?, ports.clone());
        // While a guest migrates, both of its VMMs are connected.
        thread::spawn(move || {
            for nic in listener.incoming().map_while(io::Result::ok) {
                let (port, queue) = sync_channel::<Vec<u8>>(QUEUE_FRAMES);
                ports.lock().expect("no port panics").push((index, port));
                let (nic, ports) = (Arc::new(nic), ports.clone());
                let writer = nic.clone();
                thread::spawn(move || {
                    queue
                        .iter()
                        .try_for_each(|frame| (&*writer).write_all(&frame))
                });
                thread::spawn(move || serve_port(&nic, index, &ports));
            }
        });
    }
    let netdevs = guests.iter().map(|guest| netdev(guest, "server=off"));
    Ok(netdevs.collect())
}

/// Each with the index of its guest.
type Ports = Mutex<Vec<(usize, SyncSender<Vec<u8>>)>>;

fn serve_port(nic: &UnixStream, index: usize, ports: &Ports) -> io::Result<()> {
    let mut reader = BufReader::new(nic.try_clone()?);
    loop {
        let frame = read_frame(&mut reader)?;
        for (other, port) in ports.lock().expect("no port panics").iter() {
            if *other != index && is_for(&frame[HEADER..], *other) {
                let _ = port.try_send(frame.clone());
            }
        }
    }
}

fn read_frame(reader: &mut BufReader<UnixStream>) -> io::Result<Vec<u8>> {
    let mut header = [0; HEADER];
    reader.read_exact(&mut header)?;
    let mut frame = header.to_vec();
    frame.resize(HEADER + u32::from_be_bytes(header) as usize, 0);
    reader.read_exact(&mut frame[HEADER..])?;
    Ok(frame)
}

/// A frame for one of the lab's own addresses goes to that guest, and any other to all.
fn is_for(frame: &[u8], port: usize) -> bool {
    match frame {
        [0x52, 0x54, 0, 0, _, guest, ..] => usize::from(*guest) == port + 1,
        _ => true,
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::lab::Lab;

    fn frame(destination: [u8; 6]) -> Vec<u8> {
        [&[0, 0, 0, 6], &destination[..]].concat()
    }

    #[test]
    fn the_switch_forwards_to_one_guest_and_broadcasts_to_the_others() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let lab = Lab {
            guests: 3,
            ..Lab::default()
        };
        let guests = Guest::all(&lab, folder.path());
        connect(&guests, 0, true)?;
        let mut nics = Vec::new();
        for guest in &guests {
            let nic = UnixStream::connect(guest.path("lan0"))?;
            nic.set_read_timeout(Some(Duration::from_secs(60)))?;
            nics.push(BufReader::new(nic));
        }
        let to_guest = |number| frame([0x52, 0x54, 0, 0, 0, number]);
        let broadcast = frame([0xff; 6]);

        // A port gets frames only from the moment at which the switch has accepted it.
        for index in [0, 1, 2] {
            let (from, own) = ((index + 1) % 3, to_guest(index as u8 + 1));
            nics[index]
                .get_ref()
                .set_read_timeout(Some(Duration::from_millis(500)))?;
            while nics[from]
                .get_ref()
                .write_all(&own)
                .and_then(|()| read_frame(&mut nics[index]))
                .is_err()
            {}
            while read_frame(&mut nics[index]).is_ok() {}
            nics[index]
                .get_ref()
                .set_read_timeout(Some(Duration::from_secs(60)))?;
        }
        nics[0]
            .get_ref()
            .write_all(&[to_guest(3), broadcast.clone()].concat())?;
        assert_eq!(read_frame(&mut nics[1])?, broadcast);
        assert_eq!(read_frame(&mut nics[2])?, to_guest(3));
        assert_eq!(read_frame(&mut nics[2])?, broadcast);
        nics[2].get_ref().write_all(&to_guest(1))?;
        assert_eq!(read_frame(&mut nics[0])?, to_guest(1));
        Ok(())
    }
}
