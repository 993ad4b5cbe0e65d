//! Pinning, rounds and medians.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use pvrdma_driver::TIMEOUT;

pub const MIB: usize = 1 << 20;
const THIS_THREAD: Pid = Pid::from_raw(0);

#[derive(Clone, Copy)]
pub struct Cores {
    pub guests: usize,
    pub daemon: usize,
}

impl Cores {
    /// Takes the first two cores that this process may use, and pins this thread to one.
    pub fn claim() -> Result<Self> {
        let allowed = sched_getaffinity(THIS_THREAD)?;
        let mut usable = (0..CpuSet::count()).filter(|&core| allowed.is_set(core) == Ok(true));
        let (Some(guests), Some(daemon)) = (usable.next(), usable.next()) else {
            bail!("the benchmarks need two cores");
        };
        pin(&[guests])?;
        Ok(Self { guests, daemon })
    }

    /// Runs `work` on `cores`, which the threads and processes that it starts then keep.
    pub fn visit<T>(self, cores: &[usize], work: impl FnOnce() -> Result<T>) -> Result<T> {
        pin(cores)?;
        let result = work();
        pin(&[self.guests])?;
        result
    }

    /// Runs `partner` on the daemon's core, while `work` runs here.
    pub fn with_partner<T>(
        self,
        partner: impl FnOnce() -> Result<()> + Send,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| pin(&[self.daemon]).and_then(|()| partner()));
            // It starts out on this core, and must get the chance to leave.
            std::thread::sleep(Duration::from_micros(100));
            let result = work();
            thread.join().expect("the partner does not panic")?;
            result
        })
    }
}

fn pin(cores: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    cores.iter().try_for_each(|&core| set.set(core))?;
    Ok(sched_setaffinity(THIS_THREAD, &set)?)
}

#[derive(Clone, Copy)]
pub struct Figures {
    pub ours: f64,
    pub reference: f64,
}

impl Figures {
    pub fn ratio(self) -> f64 {
        self.ours / self.reference
    }

    /// Sorts `all` by ratio, and returns the middle one, or the geometric mean of the middle two.
    pub fn median(all: &mut [Self]) -> Self {
        all.sort_by(|x, y| x.ratio().total_cmp(&y.ratio()));
        let (below, above) = (all[(all.len() - 1) / 2], all[all.len() / 2]);
        Self {
            ours: (below.ours * above.ours).sqrt(),
            reference: (below.reference * above.reference).sqrt(),
        }
    }
}

impl From<[f64; 2]> for Figures {
    fn from([ours, reference]: [f64; 2]) -> Self {
        Self { ours, reference }
    }
}

/// Of `rounds` that each measure ours and then the reference, the one with the median ratio.
///
/// The machine's speed drifts, so only figures of one round can be compared.
pub fn median_round(rounds: usize, mut round: impl FnMut() -> Result<[f64; 2]>) -> Result<Figures> {
    let all = (0..rounds).map(|_| round().map(Figures::from));
    Ok(Figures::median(&mut all.collect::<Result<Vec<_>>>()?))
}

/// The sums of `rounds` that each measure ours and then the reference.
pub fn sum_of_rounds(
    rounds: usize,
    mut round: impl FnMut() -> Result<[f64; 2]>,
) -> Result<Figures> {
    let add = |[x, y]: [f64; 2], _| round().map(|[ours, reference]| [x + ours, y + reference]);
    (0..rounds).try_fold([0.0; 2], add).map(Figures::from)
}

/// How often something is timed, after how many runs that are not.
#[derive(Clone, Copy)]
pub struct Samples {
    pub warm_up: usize,
    pub timed: usize,
}

impl Samples {
    pub fn total(self) -> usize {
        self.warm_up + self.timed
    }

    /// In microseconds.
    pub fn percentile(
        self,
        rank: usize,
        mut time: impl FnMut() -> Result<Duration>,
    ) -> Result<f64> {
        let mut times = Vec::with_capacity(self.total());
        for _ in 0..self.total() {
            times.push(time()?);
        }
        let times = &mut times[self.warm_up..];
        times.sort_unstable();
        Ok(times[self.timed * rank / 100].as_secs_f64() * 1e6)
    }

    /// In microseconds.
    pub fn median(self, time: impl FnMut() -> Result<Duration>) -> Result<f64> {
        self.percentile(50, time)
    }
}

pub fn timed(work: impl FnOnce() -> Result<()>) -> Result<Duration> {
    let start = Instant::now();
    work()?;
    Ok(start.elapsed())
}

pub fn mebibytes_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / MIB as f64 / time.as_secs_f64()
}

/// Busy-waits, and looks at the clock too seldom to disturb a measurement.
#[inline]
pub fn spin_until(mut done: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut start = None;
    loop {
        for _ in 0..1 << 20 {
            if done()? {
                return Ok(());
            }
        }
        let waited = start.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < TIMEOUT, "a wait timed out");
    }
}
