//! The RC opcodes as data, for cases that try each in turn.

use pvrdma_driver::abi::{Access, CqeOpcode, Sge};
use pvrdma_driver::{Remote, SendWr};

pub const IMMEDIATE: u32 = 0x0102_03f4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send,
    SendWithImmediate,
    Write,
    WriteWithImmediate,
    Read,
    CompareSwap,
    FetchAdd,
}

use Operation::*;

impl Operation {
    pub const ALL: [Self; 7] = [
        Send,
        SendWithImmediate,
        Write,
        WriteWithImmediate,
        Read,
        CompareSwap,
        FetchAdd,
    ];
    /// Those of which the responder's program sees nothing.
    pub const ONE_SIDED: [Self; 4] = [Write, Read, CompareSwap, FetchAdd];

    pub fn request(self, local: Sge, remote: Remote) -> SendWr<'static> {
        match self {
            Send => SendWr::send(local),
            SendWithImmediate => SendWr::send(local).with_immediate(IMMEDIATE),
            Write => SendWr::write(local, remote),
            WriteWithImmediate => SendWr::write(local, remote).with_immediate(IMMEDIATE),
            Read => SendWr::read(local, remote),
            CompareSwap => SendWr::compare_swap(local, remote, 0, 1),
            FetchAdd => SendWr::fetch_add(local, remote, 1),
        }
    }

    pub fn completes_as(self) -> CqeOpcode {
        match self {
            Send | SendWithImmediate => CqeOpcode::SEND,
            Write | WriteWithImmediate => CqeOpcode::WRITE,
            Read => CqeOpcode::READ,
            CompareSwap => CqeOpcode::COMPARE_SWAP,
            FetchAdd => CqeOpcode::FETCH_ADD,
        }
    }

    /// The opcode of the responder's completion, if it gets one.
    pub fn arrives_as(self) -> Option<CqeOpcode> {
        match self {
            Send | SendWithImmediate => Some(CqeOpcode::RECV),
            WriteWithImmediate => Some(CqeOpcode::RECV_WRITE_WITH_IMM),
            _ => None,
        }
    }

    pub fn has_immediate(self) -> bool {
        matches!(self, SendWithImmediate | WriteWithImmediate)
    }

    /// The right that it needs at the responder.
    pub fn right(self) -> Access {
        match self {
            Send | SendWithImmediate => Access::empty(),
            Write | WriteWithImmediate => Access::REMOTE_WRITE,
            Read => Access::REMOTE_READ,
            CompareSwap | FetchAdd => Access::REMOTE_ATOMIC,
        }
    }
}
