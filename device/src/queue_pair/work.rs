//! The private copy of a send WQE. It is read from the guest once, and only the copy is used.

use getset::Getters;
use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{
    BindOperands, CqeOpcode, FastRegisterOperands, Opcode, QpType, SendFlags, SendHeader, Sge,
    Status,
};
use pvrdma_ring::{Layout, Span};

use super::copy::Payload;
use crate::limits::{Limits, MAX_INLINE_BYTES};
use crate::objects::{Checked, Objects, PdId, Qp, SgeList};

#[derive(Getters)]
pub struct SendWork {
    #[getset(get = "pub")]
    pub(super) header: SendHeader,
    /// Empty for inline data.
    sges: SgeList,
    inline: [u8; MAX_INLINE_BYTES],
    inline_len: Option<usize>,
}

impl Default for SendWork {
    fn default() -> Self {
        Self {
            header: SendHeader::default(),
            sges: SgeList::default(),
            inline: [0; MAX_INLINE_BYTES],
            inline_len: None,
        }
    }
}

/// What the completion of a send needs of its WQE.
#[derive(Clone, Copy)]
pub struct SentRequest {
    pub(super) wr_id: u64,
    pub(super) opcode: Opcode,
    pub(super) flags: SendFlags,
    pub(super) bytes: u32,
}

impl SentRequest {
    #[inline(always)]
    pub(super) fn new(header: &SendHeader, bytes: u32) -> Self {
        Self {
            wr_id: header.wr_id,
            opcode: header.opcode,
            flags: header.send_flags,
            bytes,
        }
    }
}

impl SendWork {
    /// Copies the WQE in `slot`, and checks that `qp` may post it. Returns the message's length.
    /// Keys are not checked here. After an error the header is still that of this WQE.
    #[inline]
    pub(super) fn load(
        &mut self,
        slot: Span<'_>,
        qp: &Qp,
        limits: &Limits,
        features: Features,
    ) -> Checked<u32> {
        const BODY: usize = size_of::<SendHeader>();
        self.header = slot.read(0).map_err(|_| Status::LOCAL_QP_OPERATION)?;
        if self.header.opcode == Opcode::STOCK_USER_SEND_WITH_INV
            && qp.kind == QpType::RC
            && is_a_stock_process(qp)
        {
            // The key never reaches us. Its owner sees no invalidation, and so does that itself.
            self.header.opcode = Opcode::SEND;
        }
        let SendHeader {
            opcode, num_sge, ..
        } = self.header;
        if !is_allowed(opcode, qp, limits, features) {
            return Err(Status::LOCAL_QP_OPERATION);
        }
        self.inline_len = is_inline(&self.header, qp).then_some(num_sge as usize);
        let count = if self.inline_len.is_some() || has_no_sges(opcode) {
            0
        } else {
            num_sge
        };
        (self.sges).load(slot, BODY, count, qp.attributes.sizes.max_send_sge)?;
        if let Some(len) = self.inline_len {
            let room = self.inline[..limits.inline_bytes as usize].get_mut(..len);
            let copied = room.and_then(|room| slot.read_payload(BODY, room).ok());
            copied.ok_or(Status::LOCAL_LENGTH)?;
        }
        let bytes = self.inline_len.map_or(self.sges.bytes(), |len| len as u64);
        let fits = match (opcode, qp.kind) {
            (Opcode::COMPARE_SWAP | Opcode::FETCH_ADD, _) => bytes == 8,
            (Opcode::ATOMIC_WRITE, _) => return Ok(8),
            (_, QpType::RC | QpType::UC) => bytes <= limits.message_bytes.into(),
            _ => bytes <= limits.mtu.bytes().unwrap_or(0).into(),
        };
        fits.then_some(bytes as u32).ok_or(Status::LOCAL_LENGTH)
    }

    /// The bytes that followed the header in the slot, in place of SGEs.
    #[inline]
    pub fn inline_data(&self) -> Option<&[u8]> {
        self.inline_len.map(|len| &self.inline[..len])
    }

    #[inline]
    pub fn sges(&self) -> &[Sge] {
        self.sges.as_slice()
    }

    /// The key of the guest's own that it changes, if it is such a request.
    #[inline]
    pub fn changed_key(&self) -> Option<u32> {
        is_local(self.header.opcode).then(|| key_in(&self.header))
    }

    /// Whether its own bytes travel to the responder. Otherwise its SGEs take the result.
    #[inline]
    pub fn carries_payload(&self) -> bool {
        carries_payload(self.header.opcode)
    }

    /// See [`Payload::Registered`] for `owner`.
    #[inline]
    pub(super) fn payload<'a>(&'a self, owner: Option<&'a Objects>, pd: PdId) -> Payload<'a> {
        let sges = self.sges();
        (self.inline_data()).map_or(Payload::Registered { owner, pd, sges }, Payload::Bytes)
    }
}

/// Whether the payload follows the header in the slot, with its length in `num_sge`.
#[inline]
pub(super) fn is_inline(header: &SendHeader, qp: &Qp) -> bool {
    // The stock provider passes the flag on, with ordinary SGEs behind it.
    header.send_flags.contains(SendFlags::INLINE)
        && qp.send.ring().layout() == Layout::Stamped
        && carries_payload(header.opcode)
}

/// Whether the request changes one of the guest's own MRs, and needs no responder.
#[inline]
pub(super) fn is_local(opcode: Opcode) -> bool {
    matches!(
        opcode,
        Opcode::LOCAL_INV | Opcode::FAST_REGISTER | Opcode::BIND_WINDOW
    )
}

/// For a request that [`is_local`].
pub(crate) fn key_in(header: &SendHeader) -> u32 {
    match header.opcode {
        Opcode::FAST_REGISTER => header.operands.get::<FastRegisterOperands>().rkey,
        Opcode::BIND_WINDOW => header.operands.get::<BindOperands>().rkey,
        _ => header.immediate,
    }
}

#[inline]
fn has_no_sges(opcode: Opcode) -> bool {
    is_local(opcode) || matches!(opcode, Opcode::FLUSH | Opcode::ATOMIC_WRITE)
}

fn is_a_stock_process(qp: &Qp) -> bool {
    qp.context.is_some() && qp.send.ring().layout() == Layout::Stock
}

#[inline]
fn is_allowed(opcode: Opcode, qp: &Qp, limits: &Limits, features: Features) -> bool {
    let (connected, reliable) = (qp.kind.is_connected(), qp.kind == QpType::RC);
    let registers = limits.fast_pages > 0 && qp.context.is_none();
    let has_windows = features.contains(Features::WINDOWS);
    match opcode {
        Opcode::SEND | Opcode::SEND_WITH_IMM => true,
        Opcode::WRITE | Opcode::WRITE_WITH_IMM => connected,
        Opcode::READ => reliable,
        Opcode::COMPARE_SWAP | Opcode::FETCH_ADD => reliable && limits.atomics,
        // From the stock provider this number means the binding of a memory window.
        Opcode::SEND_WITH_INV => reliable && limits.fast_pages > 0 && !is_a_stock_process(qp),
        Opcode::FAST_REGISTER => connected && registers,
        Opcode::LOCAL_INV => connected && (registers || has_windows),
        Opcode::BIND_WINDOW => connected && has_windows,
        Opcode::FLUSH => reliable && features.contains(Features::FLUSH),
        Opcode::ATOMIC_WRITE => reliable && features.contains(Features::ATOMIC_WRITE),
        _ => false,
    }
}

#[inline]
fn carries_payload(opcode: Opcode) -> bool {
    matches!(
        completion_opcode(opcode),
        CqeOpcode::SEND | CqeOpcode::WRITE
    )
}

#[inline]
pub(super) fn completion_opcode(opcode: Opcode) -> CqeOpcode {
    match opcode {
        Opcode::WRITE | Opcode::WRITE_WITH_IMM => CqeOpcode::WRITE,
        Opcode::READ => CqeOpcode::READ,
        Opcode::COMPARE_SWAP => CqeOpcode::COMPARE_SWAP,
        Opcode::FETCH_ADD => CqeOpcode::FETCH_ADD,
        Opcode::LOCAL_INV => CqeOpcode::LOCAL_INV,
        Opcode::FAST_REGISTER => CqeOpcode::FAST_REGISTER,
        Opcode::BIND_WINDOW => CqeOpcode::BIND_WINDOW,
        Opcode::FLUSH => CqeOpcode::FLUSH,
        Opcode::ATOMIC_WRITE => CqeOpcode::ATOMIC_WRITE,
        _ => CqeOpcode::SEND,
    }
}
