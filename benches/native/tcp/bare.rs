//! What TCP can do with no daemon, on threads that lie as ours do.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::{Context, Result, ensure};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, Pid, fork};
use pvrdma_backend::tcp::{Cipher, TAG_BYTES};
use pvrdma_driver::{Memory, TIMEOUT, pattern};
use pvrdma_testkit::method::{Cores, MIB, Samples, mebibytes_per_second, spin_until, timed};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

/// As much as one of our records holds.
const RECORD: usize = 256 << 10;

pub fn loopback() -> Result<[TcpStream; 2]> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
    prepare([
        TcpStream::connect(listener.local_addr()?)?,
        listener.accept()?.0,
    ])
}

pub fn prepare(ends: [TcpStream; 2]) -> Result<[TcpStream; 2]> {
    for end in &ends {
        end.set_nodelay(true)?;
        end.set_read_timeout(Some(TIMEOUT))?;
    }
    Ok(ends)
}

/// In microseconds: from this thread's word to a sender on the other core, through 64 bytes in plain
/// text to another process there, to that one's word back. Each message is answered, untimed.
pub fn latency(cores: Cores, samples: Samples) -> Result<f64> {
    let ([mut near, mut far], memory) = (loopback()?, Memory::new(MIB as u64)?);
    let page = memory
        .ram()
        .memory()
        .iter()
        .next()
        .context("no memory")?
        .start_addr()
        .0;
    let word = |line: u64| memory.ram().word(page + 128 * line);
    let (posted, arrived, answered) = (word(0)?, word(1)?, word(2)?);
    let numbers = || 1..=samples.total() as u32;
    let receiver = cores.visit(&[cores.daemon], || {
        in_a_child(move || {
            let mut message = [0; 64];
            numbers().try_for_each(|number| {
                far.read_exact(&mut message)?;
                arrived.store(number, Release);
                far.write_all(&message)
            })
        })
    })?;
    let send = move || {
        let mut message = [0; 64];
        for number in numbers() {
            spin_until(|| Ok(posted.load(Acquire) == number))?;
            near.write_all(&message)?;
            near.read_exact(&mut message)?;
            answered.store(number, Release);
        }
        Ok(())
    };
    let mut number = 0;
    let exchange = || {
        number += 1;
        let time = timed(|| {
            posted.store(number, Release);
            spin_until(|| Ok(arrived.load(Acquire) == number))
        })?;
        spin_until(|| Ok(answered.load(Acquire) == number)).map(|()| time)
    };
    let latency = cores.with_partner(send, || samples.median(exchange));
    ensure!(
        waitpid(receiver, None)? == WaitStatus::Exited(receiver, 0),
        "the receiver failed"
    );
    latency
}

#[allow(unsafe_code)]
fn in_a_child(work: impl FnOnce() -> std::io::Result<()>) -> Result<Pid> {
    // SAFETY: `work` only reads and writes a socket and shared memory, so it needs no lock.
    match unsafe { fork() }? {
        ForkResult::Parent { child } => Ok(child),
        // SAFETY: the child ends without running anything of its parent's.
        ForkResult::Child => unsafe { libc::_exit(work().is_err().into()) },
    }
}

/// In MiB/s, for `count` MiB after an eighth as many. The sender seals a copy of its 1 MiB, and the
/// receiver opens each record where it has read it.
pub fn bandwidth(cores: Cores, ends: &[TcpStream; 2], count: usize) -> Result<f64> {
    let [mut near, mut far] = ends.each_ref();
    let (rounds, key) = ([count / 8, count], [1; 32]);
    let receive = move || {
        let (mut cipher, mut record) = (Cipher::new(&key), vec![0; RECORD + TAG_BYTES]);
        for count in rounds {
            for _ in 0..count * MIB / RECORD {
                far.read_exact(&mut record)?;
                cipher.open(&mut record)?;
            }
            far.write_all(&[0])?;
        }
        Ok(())
    };
    let (mut cipher, mut record) = (Cipher::new(&key), vec![0; RECORD + TAG_BYTES]);
    let source = pattern(1, MIB);
    let mut send = |count| {
        for piece in (0..count).flat_map(|_| source.chunks(RECORD)) {
            record[..RECORD].copy_from_slice(piece);
            cipher.seal(&mut record);
            near.write_all(&record)?;
        }
        Ok(near.read_exact(&mut [0])?)
    };
    let time = cores.with_partner(receive, || {
        send(rounds[0])?;
        timed(|| send(rounds[1]))
    })?;
    Ok(mebibytes_per_second(count * MIB, time))
}
