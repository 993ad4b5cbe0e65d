//! Giving each member of a group its copy of a datagram, with one member's lock at a time.

use pvrdma_device::{Envelope, Reply, Request, Requester, SendWork, Turn};

use crate::directory::Member;
use crate::tcp;

/// None if the turn ends first. The next one goes on with the members that have no copy yet.
pub(crate) fn send(
    (member, tcp): (&mut Member, &mut Option<tcp::Sender>),
    requester: &mut Requester<'_>,
    work: &SendWork,
    (request, envelope): (&Request, Envelope),
    turn: &mut Turn,
) -> Option<Reply> {
    let audience = member.audience(envelope.destination.gid, requester.reach());
    let Some(own) = member.own_device() else {
        return Some(Reply::LOST);
    };
    let first = *requester.next_member();
    let mut outcome = if first > 0 { Reply::Done } else { Reply::LOST };
    for (id, device) in audience.local.iter().skip_while(|(id, _)| *id < first) {
        if turn.budget == 0 {
            return None;
        }
        let reply = if *id == member.id() {
            let payload = requester.own_payload(work);
            requester.respond(request, payload, |_| true, turn.now)
        } else {
            device.try_lock_peer(own, turn, |remote, turn| {
                let payload = requester.payload(work);
                (remote.objects_mut()).respond(request, payload, |_| true, turn.now)
            })?
        };
        match reply {
            Reply::Refused(_) => return Some(reply),
            Reply::Done => outcome = reply,
            _ => {}
        }
        turn.spend(Turn::WQE_COST + u64::from(request.len));
        *requester.next_member() = id + 1;
    }
    let Some(tcp) = tcp.as_mut().filter(|_| !audience.remote.is_empty()) else {
        return Some(outcome);
    };
    match tcp.send_datagram(
        &audience.remote,
        requester,
        work,
        (request, envelope),
        turn.now,
    )? {
        Reply::LOST => Some(outcome),
        reply => Some(reply),
    }
}
