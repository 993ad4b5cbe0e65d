//! What the cable gets to see.

use anyhow::Result;
use pvrdma_driver::abi::Status;
use pvrdma_driver::{Placement, SendWr, pattern};

use crate::hosts::{PATIENT, with_options};

#[test]
fn payloads_are_encrypted_unless_both_hosts_allow_plain_text() -> Result<()> {
    let (usual, plain): (&[&str], &[&str]) = (&[], &["--peer-encryption=off"]);
    for options in [
        [usual, usual],
        [plain, usual],
        [usual, plain],
        [plain, plain],
    ] {
        with_options(options, |hosts| {
            let ([qp, _], secret) = (hosts.connect(PATIENT)?, pattern(7, 100));
            let [a, b] = &mut hosts.nodes;
            let (source, from) = a.registered(100, Placement::Scattered)?;
            let (target, into) = b.registered(100, Placement::Scattered)?;
            a.guest.write(&source, 0, &secret)?;
            hosts.cable.watch_for(&secret[..16]);
            a.guest
                .post_send(qp, SendWr::write(from.sge(0, 100), into.remote(0)))?;
            assert_eq!(a.guest.wait_completion(a.cq)?.status, Status::SUCCESS);
            assert_eq!(b.guest.read(&target, 0, 100)?, secret);
            assert_eq!(
                hosts.cable.has_seen_them(),
                options == [plain; 2],
                "{options:?}"
            );
            Ok(())
        })?;
    }
    Ok(())
}
