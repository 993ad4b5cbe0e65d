//! Private copies of WQEs. Each is read from the guest once, and only the copy is used.

use pvrdma_ring::Span;
use pvrdma_ring::abi::{
    CqeOpcode, DatagramOperands, Opcode, Operands, QpType, RecvHeader, SendFlags, SendHeader, Sge,
    Status,
};
use pvrdma_ring::{Layout, abi::KERNEL_CONTEXT};

use crate::objects::Qp;

pub const MAX_SGES: usize = 16;

/// What became of a request that cannot be carried out.
pub type Checked<T> = Result<T, Status>;

#[derive(Clone, Debug, Default)]
pub struct SgeList {
    sges: [Sge; MAX_SGES],
    count: usize,
    bytes: u64,
}

impl SgeList {
    #[inline]
    fn load(&mut self, slot: Span<'_>, at: usize, count: u32, limit: u32) -> Checked<()> {
        (self.count, self.bytes) = (0, 0);
        let sges = self
            .sges
            .get_mut(..count as usize)
            .filter(|_| count <= limit);
        for (index, sge) in sges
            .ok_or(Status::LOCAL_QP_OPERATION)?
            .iter_mut()
            .enumerate()
        {
            *sge = slot
                .read(at + index * size_of::<Sge>())
                .map_err(|_| Status::LOCAL_QP_OPERATION)?;
            self.bytes += u64::from(sge.length);
        }
        self.count = count as usize;
        Ok(())
    }

    #[inline]
    pub fn as_slice(&self) -> &[Sge] {
        &self.sges[..self.count]
    }

    /// The sum of the lengths.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.bytes
    }
}

#[derive(Clone, Debug, Default)]
pub struct SendWork {
    pub header: SendHeader,
    /// Empty for inline data.
    pub sges: SgeList,
    /// The length of the payload, where it follows the header in the slot.
    pub inline_bytes: Option<u32>,
}

impl SendWork {
    /// Copies the WQE in `slot`, and checks that `qp` may post it. Keys are not checked here.
    /// After an error the header is still that of this WQE.
    #[inline]
    pub fn load(&mut self, slot: Span<'_>, qp: &Qp) -> Checked<()> {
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
        if !is_allowed(opcode, qp) {
            return Err(Status::LOCAL_QP_OPERATION);
        }
        if qp.kind != QpType::RC {
            self.keep_within_reach(qp);
        }
        let inline = is_inline(&self.header, qp);
        self.inline_bytes = inline.then_some(num_sge);
        if inline && num_sge as usize > slot.len() - BODY {
            return Err(Status::LOCAL_LENGTH);
        }
        let has_sges = !inline && !matches!(opcode, Opcode::LOCAL_INV | Opcode::FAST_REGISTER);
        let count = if has_sges { num_sge } else { 0 };
        self.sges
            .load(slot, BODY, count, qp.attributes.sizes.max_send_sge)
    }

    /// Readdresses a forbidden datagram to nobody, so that every backend drops it.
    #[inline]
    fn keep_within_reach(&mut self, qp: &Qp) {
        let operands: DatagramOperands = self.header.operands.get();
        if !qp.reach.contains(operands.address.dgid) {
            self.header.operands = Operands::default();
        }
    }

    /// The length of the message.
    #[inline]
    pub fn bytes(&self) -> u64 {
        self.inline_bytes.map_or(self.sges.bytes(), u64::from)
    }

    #[inline]
    pub fn is_solicited(&self) -> bool {
        self.header.send_flags.contains(SendFlags::SOLICITED)
    }
}

/// Whether the payload follows the header in the slot, with its length in `num_sge`.
#[inline]
pub(crate) fn is_inline(header: &SendHeader, qp: &Qp) -> bool {
    // The stock provider passes the flag on, with ordinary SGEs behind it.
    header.send_flags.contains(SendFlags::INLINE)
        && qp.send.ring().layout() == Layout::Fast
        && carries_payload(header.opcode)
}

fn is_a_stock_process(qp: &Qp) -> bool {
    qp.context != KERNEL_CONTEXT && qp.send.ring().layout() == Layout::Stock
}

#[inline]
fn is_allowed(opcode: Opcode, qp: &Qp) -> bool {
    let connected = qp.kind == QpType::RC;
    match opcode {
        Opcode::SEND | Opcode::SEND_WITH_IMM => true,
        Opcode::WRITE
        | Opcode::WRITE_WITH_IMM
        | Opcode::READ
        | Opcode::COMPARE_SWAP
        | Opcode::FETCH_ADD => connected,
        // From the stock provider this number means the binding of a memory window.
        Opcode::SEND_WITH_INV => connected && !is_a_stock_process(qp),
        Opcode::LOCAL_INV | Opcode::FAST_REGISTER => connected && qp.context == KERNEL_CONTEXT,
        _ => false,
    }
}

/// Whether the request's own bytes travel to the responder.
#[inline]
pub fn carries_payload(opcode: Opcode) -> bool {
    matches!(
        completion_opcode(opcode),
        CqeOpcode::SEND | CqeOpcode::WRITE
    )
}

#[inline]
pub fn completion_opcode(opcode: Opcode) -> CqeOpcode {
    match opcode {
        Opcode::WRITE | Opcode::WRITE_WITH_IMM => CqeOpcode::WRITE,
        Opcode::READ => CqeOpcode::READ,
        Opcode::COMPARE_SWAP => CqeOpcode::COMPARE_SWAP,
        Opcode::FETCH_ADD => CqeOpcode::FETCH_ADD,
        Opcode::LOCAL_INV => CqeOpcode::LOCAL_INV,
        Opcode::FAST_REGISTER => CqeOpcode::FAST_REGISTER,
        _ => CqeOpcode::SEND,
    }
}

#[derive(Clone, Debug, Default)]
pub struct RecvWork {
    pub wr_id: u64,
    pub sges: SgeList,
}

impl RecvWork {
    /// Copies the WQE in `slot`. After an error `wr_id` is still that of this WQE.
    #[inline]
    pub fn load(&mut self, slot: Span<'_>, max_sge: u32) -> Checked<()> {
        let header: RecvHeader = slot.read(0).map_err(|_| Status::LOCAL_QP_OPERATION)?;
        self.wr_id = header.wr_id;
        self.sges
            .load(slot, size_of::<RecvHeader>(), header.num_sge, max_sge)
    }
}
