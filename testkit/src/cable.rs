//! Two network namespaces, and a cable between them that loses, delays and resets as it is told.
//!
//! The kernel's netem is not always there, so each end is a TUN device and threads carry the packets.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};
use std::net::Ipv4Addr;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::OpenOptionsExt;
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::libc;
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sched::{CloneFlags, setns, unshare};
use parking_lot::Mutex;

pub const ADDRESSES: [Ipv4Addr; 2] = [Ipv4Addr::new(192, 0, 2, 1), Ipv4Addr::new(192, 0, 2, 2)];

/// How soon a thread that has no packet notices that the cable is dropped.
const IDLE_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, Default)]
pub struct Faults {
    /// Each way.
    pub delay: Duration,
    /// The share of packets that are lost.
    pub loss: f64,
    /// The share of packets with a payload that arrive as a reset of their connection.
    pub resets: f64,
    /// Whether nothing arrives at host 0, and at host 1.
    pub is_deaf: [bool; 2],
}

#[derive(Default)]
struct Shared {
    faults: Mutex<Faults>,
    /// Bytes to look out for, and whether a packet has had them.
    sought: Mutex<Option<(Vec<u8>, bool)>>,
    lost: AtomicU64,
    resets: AtomicU64,
    is_dropped: AtomicBool,
}

pub struct Cable {
    namespaces: [File; 2],
    shared: Arc<Shared>,
    threads: Vec<JoinHandle<io::Result<()>>>,
}

impl Cable {
    /// This needs root, if only in a user namespace, and `/dev/net/tun`.
    pub fn new(mtu: u16) -> Result<Self> {
        let host = |host| {
            thread::spawn(move || make_host(host, mtu))
                .join()
                .expect("no panic")
        };
        let ((first, first_device), (second, second_device)) = (host(0)?, host(1)?);
        let (devices, shared) = (
            Arc::new([first_device, second_device]),
            Arc::<Shared>::default(),
        );
        let start = |to: usize| {
            let (devices, shared) = (devices.clone(), shared.clone());
            thread::spawn(move || carry(&devices, to, &shared))
        };
        Ok(Self {
            namespaces: [first, second],
            threads: vec![start(0), start(1)],
            shared,
        })
    }

    /// The sockets and processes that `work` makes are on host 0 or 1.
    pub fn on_host<T: Send>(
        &self,
        host: usize,
        work: impl FnOnce() -> Result<T> + Send,
    ) -> Result<T> {
        let enter_and_work = || {
            setns(&self.namespaces[host], CloneFlags::CLONE_NEWNET)?;
            work()
        };
        thread::scope(|scope| scope.spawn(enter_and_work).join()).expect("no panic")
    }

    pub fn set(&self, faults: Faults) {
        *self.shared.faults.lock() = faults;
    }

    pub fn watch_for(&self, bytes: &[u8]) {
        *self.shared.sought.lock() = Some((bytes.into(), false));
    }

    /// Whether a packet has had the bytes of [`Self::watch_for`].
    pub fn has_seen_them(&self) -> bool {
        matches!(*self.shared.sought.lock(), Some((_, true)))
    }

    /// How many packets it has lost, and how many it has made resets.
    pub fn damage(&self) -> (u64, u64) {
        (
            self.shared.lost.load(Relaxed),
            self.shared.resets.load(Relaxed),
        )
    }
}

impl Drop for Cable {
    fn drop(&mut self) {
        self.shared.is_dropped.store(true, Relaxed);
        self.threads
            .drain(..)
            .for_each(|thread| drop(thread.join()));
    }
}

/// Moves this thread to a new namespace, and returns that and its TUN device.
fn make_host(host: usize, mtu: u16) -> Result<(File, File)> {
    unshare(CloneFlags::CLONE_NEWNET).context("cannot make a network namespace")?;
    let mut options = File::options();
    let options = options
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK);
    let device = options
        .open("/dev/net/tun")
        .context("cannot open /dev/net/tun")?;
    // An `ifreq`: a name, which the kernel chooses as tun0, and then the flags.
    let mut request = [0_i16; size_of::<libc::ifreq>() / 2];
    request[libc::IFNAMSIZ / 2] = (libc::IFF_TUN | libc::IFF_NO_PI) as i16;
    #[allow(unsafe_code)]
    // SAFETY: the kernel reads and writes one `ifreq`, and `request` is that large.
    nix::Error::result(unsafe {
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr())
    })?;
    for line in [
        "link set lo up".into(),
        format!("address add {}/24 dev tun0", ADDRESSES[host]),
        format!("link set tun0 mtu {mtu} txqueuelen 10000 up"),
    ] {
        let status = Command::new("ip").args(line.split(' ')).status();
        ensure!(
            status.context("cannot run ip")?.success(),
            "ip {line} failed"
        );
    }
    Ok((File::open("/proc/thread-self/ns/net")?, device))
}

fn carry(devices: &[File; 2], to: usize, shared: &Shared) -> io::Result<()> {
    let (mut source, mut target) = (&devices[1 - to], &devices[to]);
    let (mut random, mut buffer) = (fastrand::Rng::with_seed(to as u64), vec![0; 1 << 16]);
    let mut under_way = VecDeque::<(Instant, Vec<u8>)>::new();
    while !shared.is_dropped.load(Relaxed) {
        let faults = *shared.faults.lock();
        while let Some((_, packet)) = under_way.pop_front_if(|(due, _)| *due <= Instant::now()) {
            target.write_all(&packet)?;
        }
        let Ok(len) = source.read(&mut buffer) else {
            let next = under_way
                .front()
                .map(|(due, _)| due.saturating_duration_since(Instant::now()));
            let readable = PollFd::new(source.as_fd(), PollFlags::POLLIN);
            let _ = ppoll(
                &mut [readable],
                Some(next.unwrap_or(IDLE_INTERVAL).into()),
                None,
            );
            continue;
        };
        let mut packet = buffer[..len].to_vec();
        if let Some((sought, is_seen)) = &mut *shared.sought.lock() {
            *is_seen |= packet.windows(sought.len()).any(|bytes| bytes == sought);
        }
        if faults.is_deaf[to] || random.f64() < faults.loss {
            shared.lost.fetch_add(1, Relaxed);
            continue;
        } else if random.f64() < faults.resets && make_reset(&mut packet) {
            shared.resets.fetch_add(1, Relaxed);
        }
        under_way.push_back((Instant::now() + faults.delay, packet));
    }
    Ok(())
}

/// Sets RST in a TCP segment over IPv4 that has a payload. Returns false for any other packet.
fn make_reset(packet: &mut [u8]) -> bool {
    const TCP: usize = 20;
    const FLAGS: usize = TCP + 13;
    const CHECKSUM: usize = TCP + 16;
    const RST: u8 = 4;
    let is_tcp =
        packet.len() > CHECKSUM && packet[0] == 0x45 && packet[9] == libc::IPPROTO_TCP as u8;
    if !is_tcp
        || packet.len() <= TCP + 4 * usize::from(packet[TCP + 12] >> 4)
        || packet[FLAGS] & RST != 0
    {
        return false;
    }
    packet[FLAGS] |= RST;
    // The checksum is the complement of a sum, which has grown by the flag.
    let sum = !u16::from_be_bytes([packet[CHECKSUM], packet[CHECKSUM + 1]]);
    let (sum, carry) = sum.overflowing_add(RST.into());
    packet[CHECKSUM..][..2].copy_from_slice(&(!(sum + u16::from(carry))).to_be_bytes());
    true
}
