//! The local backend: one copy, from the sender's pages straight into the receiver's.
//!
//! The sender's worker does all of a request, holding both devices' locks, one request at a time
//! and in order. So fences hold by themselves. Only the bulk of a long copy may follow with no
//! lock. What is for a guest of another host goes to [`tcp`].

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use pvrdma_device::{
    AddressChange, Backend, Clash, Destination, Limits, Objects, Path, Progress, QpId, Reply,
    Request, Requester, SendWork, Service, Turn,
};
use pvrdma_ring::abi::{GSI_QPN, Gid, MULTICAST_QPN, QpType};

use crate::directory::{Directory, Member, Recipient};
use crate::shared_device::{Attachment, Fabric};
use crate::tcp::{self, Hosts};
use crate::{gsi, multicast};

/// The guests of one daemon. Each network has its own directory, so that none disturbs another.
#[derive(Default)]
pub struct LocalFabric {
    /// A daemon with peers has one directory for all networks instead, which is theirs.
    hosts: Option<Arc<Hosts>>,
    networks: Mutex<HashMap<Arc<str>, Arc<Directory>>>,
}

impl LocalFabric {
    pub fn with_peers(hosts: Arc<Hosts>) -> Self {
        Self {
            hosts: Some(hosts),
            ..Self::default()
        }
    }

    pub fn hosts(&self) -> Option<&Arc<Hosts>> {
        self.hosts.as_ref()
    }

    /// The directory that the link keeps in step, if there are peers.
    pub fn directory(&self) -> Option<&Arc<Directory>> {
        self.hosts.as_ref().map(|hosts| &hosts.directory)
    }
}

impl Fabric for LocalFabric {
    fn attach(&self, attachment: Attachment) -> Box<dyn Backend> {
        let mut networks = self.networks.lock();
        // Those whose devices have all been removed.
        networks.retain(|_, directory| Arc::strong_count(directory) > 1);
        let network = attachment.identity.network.clone();
        let directory = (self.directory()).unwrap_or_else(|| networks.entry(network).or_default());
        let member = Member::attach(directory, attachment, Gid::default());
        Box::new(Local::new(member, self.hosts.clone()))
    }
}

pub(crate) struct Local {
    pub member: Member,
    tcp: Option<tcp::Sender>,
    work: SendWork,
}

impl Backend for Local {
    fn limits(&self) -> Limits {
        Limits::DEVICE
    }

    fn change_address(&mut self, change: AddressChange) {
        self.member.change_address(change);
    }

    fn change_group(&mut self, group: Gid, is_member: bool) {
        self.member.change_group(group, is_member);
    }

    fn clashes(&self) -> Vec<Clash> {
        self.member.clashes()
    }

    fn path(&self, destination: Destination) -> Option<(Path, Option<IpAddr>)> {
        self.member.path(destination)
    }

    fn tcp_bytes(&self) -> u64 {
        self.tcp.as_ref().map_or(0, |tcp| tcp.bytes)
    }

    fn serve(&mut self, objects: &mut Objects, qp: QpId, turn: &mut Turn) -> Progress {
        let kind = objects.qps()[qp].kind();
        let progress = match objects.requester(qp, turn.now) {
            Err(progress) => progress,
            Ok(requester) if kind.is_connected() => self.send_connected(requester, turn),
            Ok(requester) => self.send_datagrams(requester, turn),
        };
        match kind {
            QpType::GSI => gsi::receive(&mut self.member, objects, qp, progress, turn),
            _ => progress,
        }
    }
}

impl Local {
    pub fn new(member: Member, hosts: Option<Arc<Hosts>>) -> Self {
        Self {
            tcp: hosts.map(|hosts| tcp::Sender::new(hosts, member.id())),
            member,
            work: SendWork::default(),
        }
    }

    pub fn has_peers(&self) -> bool {
        self.tcp.is_some()
    }

    #[inline(never)]
    fn send_connected(&mut self, mut requester: Requester<'_>, turn: &mut Turn) -> Progress {
        let destination = requester.qp().peer();
        self.member.look_up(destination);
        if self.member.recipient().is_none() {
            requester.await_restart(self.member.host_hung_up(destination), turn.now);
        }
        if let (Some(tcp), None) = (&mut self.tcp, self.member.recipient())
            && let Some(peer) = self.member.remote_recipient(destination)
        {
            return tcp.send_connected(peer, &mut requester, &mut self.work, turn);
        }
        requester.close_pipeline();
        let (member, work) = (&self.member, &mut self.work);
        match member.recipient().filter(|_| requester.needs_responder()) {
            Some(Recipient::Other { own, peer }) => {
                let progress = peer.try_lock_peer(own, turn, |remote, turn| {
                    exchange(
                        &mut requester,
                        Some(remote.objects_mut()),
                        member,
                        work,
                        turn,
                    )
                });
                progress.unwrap_or(Progress::Busy)
            }
            Some(Recipient::Own) => exchange(&mut requester, None, member, work, turn),
            None => send_each(&mut requester, work, turn, |_, _, _, _| Some(Reply::LOST)),
        }
    }

    fn send_datagrams(&mut self, mut requester: Requester<'_>, turn: &mut Turn) -> Progress {
        let (member, tcp) = (&mut self.member, &mut self.tcp);
        send_each(
            &mut requester,
            &mut self.work,
            turn,
            |requester, work, request, turn| {
                let Service::Datagram(envelope) = &request.service else {
                    return Some(Reply::LOST);
                };
                if request.to == GSI_QPN {
                    return Some(gsi::send(member, requester, work, request, turn));
                } else if !member.may_send_as(envelope.source) {
                    return Some(Reply::LOST);
                } else if request.to == MULTICAST_QPN {
                    let datagram = (request, *envelope);
                    return multicast::send((member, tcp), requester, work, datagram, turn);
                }
                member.look_up(envelope.destination);
                match member.recipient() {
                    Some(Recipient::Other { own, peer }) => {
                        peer.try_lock_peer(own, turn, |remote, turn| {
                            (remote.objects_mut()).respond(
                                request,
                                requester.payload(work),
                                |_| true,
                                turn.now,
                            )
                        })
                    }
                    Some(Recipient::Own) => {
                        let payload = requester.own_payload(work);
                        Some(requester.respond(request, payload, |_| true, turn.now))
                    }
                    None => match (&mut *tcp, member.remote_recipient(envelope.destination)) {
                        (Some(tcp), Some(peer)) => {
                            let (peers, datagram) = ([(peer, Vec::new())], (request, *envelope));
                            tcp.send_datagram(&peers, requester, work, datagram, turn.now)
                        }
                        _ => Some(Reply::LOST),
                    },
                }
            },
        )
    }
}

/// Serves a connection whose responder is on `remote`, or else on the requester's own device.
#[inline(always)]
fn exchange(
    requester: &mut Requester<'_>,
    mut remote: Option<&mut Objects>,
    member: &Member,
    work: &mut SendWork,
    turn: &mut Turn,
) -> Progress {
    let leads_here = |destination| member.is_reached_at(destination);
    loop {
        if let Some(remote) = &mut remote {
            requester.run_fast_path(remote, leads_here, turn);
        }
        let mut request = match requester.next_request(work, turn) {
            Ok(request) => request,
            Err(progress) => return progress,
        };
        let now = turn.now;
        let respond = |requester: &mut Requester<'_>, request: &Request| match &mut remote {
            Some(remote) => remote.respond(request, requester.payload(work), leads_here, now),
            None => {
                let payload = requester.own_payload(work);
                requester.respond(request, payload, leads_here, now)
            }
        };
        let reply = requester.with_unlocked_copy(work, &mut request, turn, respond);
        if let Some(progress) = requester.on_reply(work, &request, reply, turn) {
            if let (Reply::NotReady(_), Progress::Stalled(next_try)) = (reply, progress) {
                requester.await_receive(remote, next_try, turn);
            }
            return progress;
        }
    }
}

/// Has `deliver` answer each request of a QP's turn. Without an answer, the turn ends.
fn send_each(
    requester: &mut Requester<'_>,
    work: &mut SendWork,
    turn: &mut Turn,
    mut deliver: impl FnMut(&mut Requester<'_>, &SendWork, &Request, &mut Turn) -> Option<Reply>,
) -> Progress {
    loop {
        let request = match requester.next_request(work, turn) {
            Ok(request) => request,
            Err(progress) => return progress,
        };
        let Some(reply) = deliver(requester, work, &request, turn) else {
            return Progress::Busy;
        };
        if let Some(progress) = requester.on_reply(work, &request, reply, turn) {
            return progress;
        }
    }
}

#[cfg(test)]
mod tests {
    use pvrdma_device::{Identity, Tuning};

    use super::*;
    use crate::SharedDevice;

    #[test]
    fn a_network_is_forgotten_once_its_last_device_has_gone() {
        let fabric = LocalFabric::default();
        let attach = |network: &str| {
            let identity = Identity {
                name: "guest".into(),
                network: network.into(),
                guid: [1; 8],
            };
            SharedDevice::new(identity, &fabric, Tuning::default(), || {})
        };
        let _stays = attach("half-left");
        drop([attach("half-left"), attach("left")]);
        let _newcomer = attach("new");

        let mut names: Vec<_> = fabric.networks.lock().keys().cloned().collect();
        names.sort();
        assert_eq!(names, ["half-left".into(), "new".into()]);
    }
}
