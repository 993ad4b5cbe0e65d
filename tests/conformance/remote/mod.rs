//! An endpoint on another host, where this program runs as an agent and makes the calls.
//!
//! The agent trusts whoever connects, so it is for the lab's closed network only.

mod wire;

use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use pvrdma_conformance::endpoint::Endpoint;
use pvrdma_driver::abi::command::SrqAttributes;
use pvrdma_driver::abi::{Access, Cqe, Event, Gid, QpAttributes, RecvHeader, SendHeader};
use pvrdma_driver::{Cq, Mr, Pd, Qp, QpConfig, RecvWr, SendWr, Srq, TIMEOUT, Transition};

use self::wire::{Bytes, OwnedPayload, Wire};
use crate::host::{Host, Role};

const PORT: u16 = 7821;

type Receives = Vec<(RecvHeader, OwnedPayload)>;
type Sends = Vec<(SendHeader, OwnedPayload)>;

pub struct RemoteEndpoint {
    stream: TcpStream,
    gid: (u8, Gid),
}

impl RemoteEndpoint {
    pub fn open(agent: IpAddr, role: Role) -> Result<Self> {
        let stream = TcpStream::connect((agent, PORT))?;
        stream.set_nodelay(true)?;
        stream.set_read_timeout(Some(2 * TIMEOUT))?;
        let gid = Default::default();
        let mut endpoint = Self { stream, gid };
        endpoint.gid = endpoint.exchange(role)?;
        Ok(endpoint)
    }

    fn call<T: Wire>(&mut self, name: &str, arguments: impl Wire) -> Result<T> {
        self.exchange((name.to_owned(), arguments))
    }

    fn exchange<T: Wire>(&mut self, request: impl Wire) -> Result<T> {
        wire::send(&mut self.stream, &request)?;
        let answer = wire::receive(&mut self.stream)?;
        let (complaint, Bytes(value)): (Option<String>, _) = Wire::take(&mut &answer[..])?;
        complaint.map_or_else(|| T::take(&mut &value[..]), |text| Err(anyhow!(text)))
    }
}

/// Serves one endpoint after another, each for as long as its connection lasts.
pub fn serve(host: &Host) -> Result<()> {
    let listener = TcpListener::bind(SocketAddr::new(host.address, PORT))?;
    for stream in listener.incoming() {
        let mut stream = stream?;
        stream.set_nodelay(true)?;
        let role = Role::take(&mut &wire::receive(&mut stream)?[..])?;
        let opened = host.guest(&role);
        let gid = opened.as_ref().map_err(|error| anyhow!("{error:#}"));
        answer(&mut stream, gid.map(|(guest, _)| encode(guest.gid())))?;
        let Ok((mut guest, _loss)) = opened else {
            continue;
        };
        while let Ok(request) = wire::receive(&mut stream) {
            answer(&mut stream, dispatch(&mut guest, &mut &request[..]))?;
        }
    }
    Ok(())
}

fn encode(value: impl Wire) -> Bytes {
    let mut bytes = Vec::new();
    value.put(&mut bytes);
    Bytes(bytes)
}

fn answer(stream: &mut TcpStream, result: Result<Bytes>) -> Result<()> {
    let answer = match result {
        Ok(value) => (None, value),
        Err(error) => (Some(format!("{error:#}")), encode(())),
    };
    wire::send(stream, &answer)
}

fn own_receives(requests: &[RecvWr<'_>]) -> Receives {
    let own = |request: &RecvWr<'_>| (request.header, OwnedPayload::new(request.payload));
    requests.iter().map(own).collect()
}

fn borrow_receives(requests: &Receives) -> Vec<RecvWr<'_>> {
    let requests = requests
        .iter()
        .map(|(header, payload)| (*header, payload.get()));
    requests
        .map(|(header, payload)| RecvWr { header, payload })
        .collect()
}

/// Makes both ends of every call. Those listed pass their arguments by value.
macro_rules! calls {
    ($($name:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {
        macro_rules! calls_by_value {
            () => {$(
                fn $name(&mut self, $($argument: $type),*) -> Result<$result> {
                    self.call(stringify!($name), nested!($($argument)*))
                }
            )*};
        }

        fn dispatch_by_value(end: &mut dyn Endpoint, name: &str, input: &mut &[u8]) -> Result<Bytes> {
            match name {
                $(stringify!($name) => end.$name($(<$type>::take(input)?),*).map(encode),)*
                _ => bail!("there is no call {name}"),
            }
        }
    };
}

macro_rules! nested {
    () => { () };
    ($first:ident $($rest:ident)*) => { ($first, nested!($($rest)*)) };
}

calls! {
    mtu() -> usize;
    alloc(len: usize) -> u64;
    create_pd() -> Pd;
    register(pd: Pd, address: u64, len: usize, access: Access) -> Mr;
    deregister(mr: Mr) -> ();
    create_cq(entries: u32) -> Cq;
    create_srq(pd: Pd, max_wr: u32, max_sge: u32) -> Srq;
    set_srq_limit(srq: Srq, limit: u32) -> ();
    query_srq(srq: Srq) -> SrqAttributes;
    query_qp(qp: Qp) -> QpAttributes;
    destroy_qp(qp: Qp) -> ();
    poll(cq: Cq) -> Option<Cqe>;
    arm(cq: Cq, solicited_only: bool) -> ();
    next_notification(patience: Duration) -> Option<Cq>;
    next_event(patience: Duration) -> Option<Event>;
}

fn dispatch(end: &mut dyn Endpoint, input: &mut &[u8]) -> Result<Bytes> {
    match String::take(input)?.as_str() {
        "store" => end
            .store(u64::take(input)?, &Bytes::take(input)?.0)
            .map(encode),
        "load" => {
            let (address, mut bytes) = (u64::take(input)?, vec![0; usize::take(input)?]);
            end.load(address, &mut bytes)?;
            Ok(encode(Bytes(bytes)))
        }
        "create_qp" => end
            .create_qp(Pd::take(input)?, &Wire::take(input)?)
            .map(encode),
        "modify_qp" => end
            .modify_qp(Qp::take(input)?, &Wire::take(input)?)
            .map(encode),
        "post_sends" => {
            let (qp, owned): (Qp, Sends) = Wire::take(input)?;
            let requests = owned
                .iter()
                .map(|(header, payload)| (*header, payload.get()));
            let requests: Vec<_> = requests
                .map(|(header, payload)| SendWr { header, payload })
                .collect();
            end.post_sends(qp, &requests).map(encode)
        }
        "post_recvs" => {
            let (qp, owned) = Wire::take(input)?;
            end.post_recvs(qp, &borrow_receives(&owned)).map(encode)
        }
        "post_srq_recvs" => {
            let (srq, owned) = Wire::take(input)?;
            end.post_srq_recvs(srq, &borrow_receives(&owned))
                .map(encode)
        }
        name => dispatch_by_value(end, name, input),
    }
}

impl Endpoint for RemoteEndpoint {
    calls_by_value!();

    fn gid(&self) -> (u8, Gid) {
        self.gid
    }

    fn store(&mut self, address: u64, bytes: &[u8]) -> Result<()> {
        self.call("store", (address, Bytes(bytes.into())))
    }

    fn load(&mut self, address: u64, into: &mut [u8]) -> Result<()> {
        let Bytes(bytes) = self.call("load", (address, into.len()))?;
        into.copy_from_slice(&bytes);
        Ok(())
    }

    fn create_qp(&mut self, pd: Pd, config: &QpConfig) -> Result<Qp> {
        self.call("create_qp", (pd, *config))
    }

    fn modify_qp(&mut self, qp: Qp, transition: &Transition) -> Result<()> {
        self.call("modify_qp", (qp, *transition))
    }

    fn post_sends(&mut self, qp: Qp, requests: &[SendWr<'_>]) -> Result<()> {
        let own = |request: &SendWr<'_>| (request.header, OwnedPayload::new(request.payload));
        self.call(
            "post_sends",
            (qp, requests.iter().map(own).collect::<Sends>()),
        )
    }

    fn post_recvs(&mut self, qp: Qp, requests: &[RecvWr<'_>]) -> Result<()> {
        self.call("post_recvs", (qp, own_receives(requests)))
    }

    fn post_srq_recvs(&mut self, srq: Srq, requests: &[RecvWr<'_>]) -> Result<()> {
        self.call("post_srq_recvs", (srq, own_receives(requests)))
    }
}
