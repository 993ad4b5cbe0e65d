//! Ethernet between the guests, over Unix sockets: no packet can leave the machine.

use std::io::{self, BufReader, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread;

use anyhow::Result;

use super::guest::Guest;
use super::qemu::escape;

/// QEMU sends each frame after its length, a big-endian `u32`.
const HEADER: usize = 4;
/// Frames that may wait for a slow or paused guest before the switch drops them.
const QUEUE_FRAMES: usize = 4096;

/// Wires up one LAN and returns the `-netdev` of each guest, whose id is `lan<number>`.
/// A QEMU that `can_retry` a connection may start before the other end listens.
pub fn connect(guests: &[Guest], lan: usize, can_retry: bool) -> Result<Vec<String>> {
    let id = format!("lan{lan}");
    let netdev = |end: &Guest, role: &str| {
        let path = escape(&end.path(&id));
        format!("stream,id={id},addr.type=unix,addr.path={path},{role}")
    };
    // A plain cable where one will do, so that no switch slows the rxe that we compare with.
    if let ([first, _], true) = (guests, can_retry) {
        let roles = ["server=on", "reconnect-ms=100"];
        return Ok(roles.map(|role| netdev(first, role)).into());
    }

    let (ports, queues): (Vec<_>, Vec<_>) =
        guests.iter().map(|_| sync_channel(QUEUE_FRAMES)).unzip();
    let ports = Arc::new(ports);
    for (index, queue) in queues.into_iter().enumerate() {
        let listener = UnixListener::bind(guests[index].path(&id))?;
        let ports = ports.clone();
        thread::spawn(move || serve_port(&listener, index, queue, &ports));
    }
    let netdevs = guests.iter().map(|guest| netdev(guest, "server=off"));
    Ok(netdevs.collect())
}

fn serve_port(
    listener: &UnixListener,
    index: usize,
    queue: Receiver<Vec<u8>>,
    ports: &[SyncSender<Vec<u8>>],
) -> io::Result<()> {
    let (mut writer, _) = listener.accept()?;
    let mut reader = BufReader::new(writer.try_clone()?);
    thread::spawn(move || queue.iter().try_for_each(|frame| writer.write_all(&frame)));
    loop {
        let frame = read_frame(&mut reader)?;
        for (other, port) in ports.iter().enumerate() {
            if other != index && is_for(&frame[HEADER..], other) {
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
