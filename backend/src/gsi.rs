//! QP1, whose datagrams go through the directory on every backend.
//!
//! A lost connection request costs its sender seconds, and the daemon can outrun any guest's
//! connection manager. So these datagrams wait for a receive, and they do so at the receiver, where
//! they hold up nothing else that their sender has to say.

use pvrdma_device::{
    Destination, Envelope, Objects, Op, Payload, Progress, QpId, Reply, Request, Requester,
    SendExtra, SendWork, Service, Turn,
};
use pvrdma_ring::abi::{GSI_QKEY, GSI_QPN, Status};

use crate::directory::{Datagram, Member};

/// What each end spends of its turn on a datagram, whose trip through the directory takes as long as
/// several WQEs.
const DATAGRAM_COST: u64 = 4 * Turn::WQE_COST;

/// Sends a request that is addressed to some guest's QP1.
pub(crate) fn send(
    member: &Member,
    requester: &Requester<'_>,
    work: &SendWork,
    request: &Request,
    turn: &mut Turn,
) -> Reply {
    turn.spend(DATAGRAM_COST);
    let envelope = match request.service {
        Service::Datagram(envelope) if request.to == GSI_QPN && envelope.qkey == GSI_QKEY => {
            envelope
        }
        _ => return Reply::LOST,
    };
    let mut payload = vec![0; request.total as usize];
    if !requester.read_payload(requester.own_payload(work), &mut payload) {
        return Reply::Refused(Status::LOCAL_PROTECTION);
    }
    let is_sent = member.send_datagram(Datagram {
        source: envelope.source,
        destination: envelope.destination.gid,
        destination_mac: envelope.destination.mac,
        vlan: envelope.vlan,
        source_qp: request.from,
        class_and_flow: envelope.class_and_flow,
        hop_limit: envelope.hop_limit,
        payload,
    });
    if is_sent { Reply::Done } else { Reply::LOST }
}

/// Delivers what waits for QP1. `sends` is how its sends have left the turn: they go first, so that
/// a flood of requests cannot keep their answers from leaving.
#[cold]
pub(crate) fn receive(
    member: &mut Member,
    objects: &mut Objects,
    qp: QpId,
    sends: Progress,
    turn: &mut Turn,
) -> Progress {
    while turn.budget > 0 {
        let Some(datagram) = member.take_datagram() else {
            return sends;
        };
        let (gid, mac) = (datagram.destination, datagram.destination_mac);
        let request = Request {
            to: GSI_QPN,
            from: datagram.source_qp,
            service: Service::Datagram(Envelope {
                qkey: GSI_QKEY,
                source: datagram.source,
                vlan: datagram.vlan,
                destination: Destination { gid, mac },
                class_and_flow: datagram.class_and_flow,
                hop_limit: datagram.hop_limit,
            }),
            op: Op::Send(SendExtra::None),
            is_solicited: true,
            is_repeat: false,
            total: datagram.payload.len() as u32,
            offset: 0,
            len: datagram.payload.len() as u32,
        };
        if turn.before_sleep {
            objects.await_receives(qp);
        }
        let reply = objects.respond(
            &request,
            Payload::Bytes(&datagram.payload),
            |_| true,
            turn.now,
        );
        if let Reply::NotReady(_) = reply {
            member.put_back(datagram);
            return sends;
        }
        turn.spend(DATAGRAM_COST);
    }
    Progress::Busy
}
