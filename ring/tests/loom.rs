//! Model checks of the handshakes: under every interleaving and reordering, no wake-up is lost.

use std::marker::PhantomData;
use std::panic::catch_unwind;

use loom::sync::Arc;
use loom::sync::atomic::{AtomicU32, Ordering, fence};
use pvrdma_ring::guest::{Armer, Ringer};
use pvrdma_ring::handshake::{ArmWatch, WakeRequest, Word};
use pvrdma_ring::{BitmapReader, SendBitmap};

trait Fence: Send + Sync + 'static {
    fn run();
}

struct Full;
/// Shows that the models can fail.
struct Missing;

impl Fence for Full {
    fn run() {
        fence(Ordering::SeqCst);
    }
}

impl Fence for Missing {
    fn run() {}
}

struct Modelled<F>(AtomicU32, PhantomData<F>);

impl<F: Fence> Word for Modelled<F> {
    fn get(&self) -> u32 {
        self.0.load(Ordering::Acquire)
    }

    fn set(&self, value: u32) {
        self.0.store(value, Ordering::Release);
    }

    fn set_bits(&self, mask: u32) {
        self.0.fetch_or(mask, Ordering::Release);
    }

    fn take(&self) -> u32 {
        self.0.swap(0, Ordering::Acquire)
    }

    fn full_fence() {
        F::run();
    }
}

fn words<F, const N: usize>() -> Arc<[Modelled<F>; N]> {
    Arc::new([(); N].map(|()| Modelled(AtomicU32::new(0), PhantomData)))
}

/// The guest posts three times while the worker lets the queue go and takes it up again.
fn posting<F: Fence>() {
    const POSTS: u32 = 3;
    loom::model(|| {
        let shared = words::<F, 3>();
        let theirs = shared.clone();
        let guest = loom::thread::spawn(move || {
            let [posted, wake, doorbells] = &*theirs;
            let (mut ringer, mut rung) = (Ringer::default(), 0);
            for count in 1..=POSTS {
                posted.set(count);
                if ringer.after_post(wake) {
                    rung += 1;
                    doorbells.set(rung);
                }
            }
        });

        let [posted, wake, doorbells] = &*shared;
        let mut request = WakeRequest::default();
        request.ask(wake);
        let mut seen = posted.get();
        let answered = doorbells.get();
        if answered > 0 {
            request.withdraw(wake);
            request.ask(wake);
            seen = posted.get();
        }
        guest.join().unwrap();
        assert!(
            seen == POSTS || doorbells.get() > answered,
            "a post is stranded"
        );
    });
}

/// The guest posts to two queues whose bits share a word, while the worker takes the marks and
/// tries to sleep.
fn marking<F: Fence>() {
    const QPS: [u32; 3] = [0, 1, 0];
    fn bitmap<W>(words: &[W; 6]) -> SendBitmap<'_, W> {
        SendBitmap {
            wake: &words[3],
            summary: &words[4..5],
            leaves: &words[5..],
        }
    }
    loom::model(|| {
        let shared = words::<F, 6>();
        let theirs = shared.clone();
        let guest = loom::thread::spawn(move || {
            let (mut ringers, bitmap) = ([Ringer::default(); 2], bitmap(&theirs));
            for (count, qp) in (1..).zip(QPS) {
                theirs[qp as usize].set(count);
                F::run();
                bitmap.mark(qp);
                if ringers[qp as usize].claim(bitmap.wake) {
                    theirs[2].set(1);
                }
            }
        });

        let (mut reader, bitmap, mut seen) = (BitmapReader::default(), bitmap(&shared), [0; 2]);
        let mut serve = |reader: &mut BitmapReader| {
            for qp in reader.take(&bitmap).into_iter().flatten() {
                seen[qp as usize] = shared[qp as usize].get();
            }
        };
        serve(&mut reader);
        let sleeps = reader.try_to_sleep(&bitmap);
        guest.join().unwrap();
        if !sleeps || shared[2].get() != 0 {
            serve(&mut reader);
        }
        assert!(seen == [3, 2], "a marked post is stranded");
    });
}

/// The guest arms and polls, twice if it finds a CQE, while the device completes twice.
fn arming<F: Fence>() {
    const CQES: u32 = 2;
    loom::model(|| {
        let shared = words::<F, 3>();
        let theirs = shared.clone();
        let device = loom::thread::spawn(move || {
            let [published, arm, fired] = &*theirs;
            let mut watch = ArmWatch::default();
            for count in 1..=CQES {
                published.set(count);
                watch.fire(arm, fired, false);
            }
        });

        let [published, arm, fired] = &*shared;
        let mut armer = Armer::default();
        armer.arm(arm, fired, false);
        let mut polled = published.get();
        if polled > 0 {
            armer.arm(arm, fired, false);
            polled = published.get();
        }
        device.join().unwrap();
        assert!(
            polled == CQES || fired.get() == arm.get(),
            "a CQE woke nobody"
        );
    });
}

#[test]
fn a_post_is_seen_or_rung_for() {
    posting::<Full>();
}

#[test]
fn a_marked_post_is_seen_or_rung_for() {
    marking::<Full>();
}

#[test]
fn a_completion_is_polled_or_notified() {
    arming::<Full>();
}

#[test]
fn all_handshakes_fail_without_their_fences() {
    let complaint = |model: fn()| catch_unwind(model).unwrap_err().downcast::<&str>().unwrap();
    assert_eq!(*complaint(posting::<Missing>), "a post is stranded");
    assert_eq!(*complaint(marking::<Missing>), "a marked post is stranded");
    assert_eq!(*complaint(arming::<Missing>), "a CQE woke nobody");
}
