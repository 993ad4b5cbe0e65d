//! Calls and their results as bytes. Both ends are the same program.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use anyhow::{Context as _, Result};
use pvrdma_driver::abi::command::SrqAttributes;
use pvrdma_driver::abi::{
    Access, Cqe, Event, Gid, QpAttrMask, QpAttributes, QpSizes, QpType, RecvHeader, SendHeader, Sge,
};
use pvrdma_driver::{Context, Cq, Mr, Payload, Pd, Qp, QpConfig, Srq, Transition};
use zerocopy::{FromBytes, IntoBytes};

use crate::host::Role;

pub trait Wire: Sized {
    fn put(&self, out: &mut Vec<u8>);
    fn take(input: &mut &[u8]) -> Result<Self>;
}

pub fn send(stream: &mut TcpStream, value: &impl Wire) -> Result<()> {
    let mut frame = vec![0; 4];
    value.put(&mut frame);
    let len = frame.len() as u32 - 4;
    frame[..4].copy_from_slice(&len.to_le_bytes());
    Ok(stream.write_all(&frame)?)
}

pub fn receive(stream: &mut TcpStream) -> Result<Vec<u8>> {
    let mut len = [0; 4];
    stream.read_exact(&mut len)?;
    let mut frame = vec![0; u32::from_le_bytes(len) as usize];
    stream.read_exact(&mut frame)?;
    Ok(frame)
}

macro_rules! as_they_are {
    ($($type:ty),*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                out.extend_from_slice(self.as_bytes());
            }

            fn take(input: &mut &[u8]) -> Result<Self> {
                let (value, rest) = Self::read_from_prefix(input).ok().context("a short frame")?;
                *input = rest;
                Ok(value)
            }
        }
    )*};
}

as_they_are! {
    (), u8, u32, u64, usize, Access, Cqe, Event, Gid, QpAttrMask, QpAttributes, QpSizes, QpType,
    RecvHeader, SendHeader, Sge, SrqAttributes
}

macro_rules! field_by_field {
    ($($type:ident { $($field:ident),* })*) => {$(
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                $(self.$field.put(out);)*
            }

            fn take(input: &mut &[u8]) -> Result<Self> {
                Ok(Self { $($field: Wire::take(input)?),* })
            }
        }
    )*};
}

field_by_field! {
    Context { handle, doorbell_page }
    Pd { handle, context }
    Mr { handle, lkey, rkey, address }
    Cq { handle }
    Srq { handle }
    Qp { handle, number }
    QpConfig { kind, send_cq, recv_cq, srq, sizes, signal_all }
    Transition { mask, attributes }
    Role { network, granted, kernel, lossy }
    OwnedPayload { inline, sges }
}

/// Implements `Wire` by way of another type.
macro_rules! through {
    ($type:ty => $other:ty, $there:expr, $back:expr) => {
        impl Wire for $type {
            fn put(&self, out: &mut Vec<u8>) {
                let there: fn(&$type) -> $other = $there;
                there(self).put(out);
            }

            fn take(input: &mut &[u8]) -> Result<Self> {
                <$other>::take(input).map($back)
            }
        }
    };
}

through!(bool => u8, |&flag| flag.into(), |byte| byte != 0);
through!(Duration => u64, |time| time.as_micros() as u64, Duration::from_micros);
through!(String => Bytes, |text| Bytes(text.clone().into()), |Bytes(bytes)| {
    String::from_utf8_lossy(&bytes).into()
});

/// Goes in one piece, unlike a `Vec<u8>`.
pub struct Bytes(pub Vec<u8>);

impl Wire for Bytes {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.len().put(out);
        out.extend_from_slice(&self.0);
    }

    fn take(input: &mut &[u8]) -> Result<Self> {
        let len = usize::take(input)?;
        Ok(Self(
            input.split_off(..len).context("a short frame")?.into(),
        ))
    }
}

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.len().put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Result<Self> {
        (0..usize::take(input)?).map(|_| T::take(input)).collect()
    }
}

impl<T: Wire> Wire for Option<T> {
    fn put(&self, out: &mut Vec<u8>) {
        self.is_some().put(out);
        self.iter().for_each(|item| item.put(out));
    }

    fn take(input: &mut &[u8]) -> Result<Self> {
        bool::take(input)?.then(|| T::take(input)).transpose()
    }
}

impl<A: Wire, B: Wire> Wire for (A, B) {
    fn put(&self, out: &mut Vec<u8>) {
        self.0.put(out);
        self.1.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Self> {
        Ok((A::take(input)?, B::take(input)?))
    }
}

pub struct OwnedPayload {
    inline: Option<Bytes>,
    sges: Vec<Sge>,
}

impl OwnedPayload {
    pub fn new(payload: Payload<'_>) -> Self {
        let (inline, sges) = match payload {
            Payload::One(sge) => (None, vec![sge]),
            Payload::List(sges) => (None, sges.into()),
            Payload::Inline(bytes) => (Some(Bytes(bytes.into())), Vec::new()),
        };
        Self { inline, sges }
    }

    pub fn get(&self) -> Payload<'_> {
        match &self.inline {
            Some(Bytes(bytes)) => Payload::Inline(bytes),
            None => Payload::List(&self.sges),
        }
    }
}
