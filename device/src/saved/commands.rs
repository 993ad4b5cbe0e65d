//! Saving what a command has changed, together with its response.

use std::mem::offset_of;

use pvrdma_ring::PageList;
use pvrdma_ring::abi::command::{
    Command, CreateBind, CreateCq, CreateMrResponse, CreateQpResponse, CreateSrq, DestroyBind,
    ResponseHeader,
};
use pvrdma_ring::abi::extension::{GroupAttachment, ResizeQueue, SAVED_PAGE_LIST};
use zerocopy::FromBytes;

use super::Key;
use super::format::{ANSWER_OFFSET, Answer, Record, padded, prefix, progress, root};
use super::journal::store_double;
use crate::commands::parse;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::objects::{Object, Objects};

/// Each comes after those that it can depend on.
pub(super) const CREATING_COMMANDS: [Command; 8] = [
    Command::CREATE_UC,
    Command::CREATE_PD,
    Command::CREATE_MR,
    Command::CREATE_CQ,
    Command::CREATE_SRQ,
    Command::CREATE_QP,
    Command::ATTACH_TO_GROUP,
    Command::CREATE_BIND,
];

impl Objects {
    /// What `command` has made, by its request and the handle in its response.
    pub(super) fn key_of(&self, command: Command, request: &[u8], handle: u32) -> Result<Key> {
        Ok(Key::Object(match command {
            Command::CREATE_UC => Object::Context(self.contexts.find(handle)?),
            Command::CREATE_PD => Object::Pd(self.pds.find(handle)?),
            Command::CREATE_MR => Object::Mr(self.mrs.find(handle)?),
            Command::CREATE_CQ => Object::Cq(self.cqs.find(handle)?),
            Command::CREATE_SRQ => Object::Srq(self.srqs.find(handle)?),
            Command::CREATE_QP => Object::Qp(self.qps.find(handle)?),
            Command::CREATE_BIND => return Ok(Key::Gid(parse::<CreateBind>(request)?.index)),
            _ => {
                let GroupAttachment { qp_handle, gid, .. } = parse(request)?;
                return Ok(Key::Attachment(self.qps.find(qp_handle)?, gid));
            }
        }))
    }

    /// The address of an object's record, if it has one that may be written now.
    pub(super) fn record_of(&self, object: Object) -> Option<u64> {
        let record = self.saved.records.get(Key::Object(object));
        record.filter(|_| !self.is_frozen)
    }

    /// The record's address and what it holds, which is only ever written back.
    pub(super) fn read_record(&self, object: Object) -> Result<(u64, Record)> {
        let address = self.record_of(object).ok_or(Error::NotStarted)?;
        Ok((address, self.ram.read(address)?))
    }

    /// The record goes with the next commit.
    pub(crate) fn stage_removal(&mut self, object: Object) {
        if self.saved.root == 0 || self.is_frozen {
            return;
        }
        if let Object::Qp(qp) = object {
            for group in Vec::from_iter(self.groups.of_qp(qp)) {
                self.free_record(Key::Attachment(qp, group));
                self.saved.commit(&self.ram);
            }
        }
        self.free_record(Key::Object(object));
    }

    fn free_record(&mut self, key: Key) {
        if let Some(address) = self.saved.records.remove(key) {
            self.saved.transaction.stage(address, &0_u32);
            self.saved.free_records.push(address);
        }
    }

    /// Remembers the pages that the command under way brings, if they fit into a record.
    pub(crate) fn note_command_pages(&mut self, pages: &PageList) {
        self.saved.command_pages.clear();
        if self.saved.root != 0 && pages.addresses().len() <= SAVED_PAGE_LIST {
            (self.saved.command_pages).extend_from_slice(pages.addresses());
        }
    }

    fn stage_creation(&mut self, command: Command, request: &[u8], response: &[u8]) -> Result<()> {
        let (handle, name) = match command {
            Command::CREATE_MR => {
                parse(response).map(|mr: CreateMrResponse| (mr.mr_handle, mr.lkey))?
            }
            Command::CREATE_QP => {
                parse(response).map(|qp: CreateQpResponse| (qp.qp_handle, qp.qpn))?
            }
            _ => (parse(response).unwrap_or(0), 0),
        };
        let key = self.key_of(command, request, handle)?;
        let saved = &mut self.saved;
        let address = saved.records.get(key).or_else(|| saved.free_records.pop());
        let address = address.ok_or(Error::NoRoomToSave)?;
        saved.records.insert(key, address);
        let record = Record {
            command,
            handle,
            name,
            page_count: saved.command_pages.len() as u32,
            request: padded(request),
            pages: zerocopy::transmute!(padded::<{ 8 * SAVED_PAGE_LIST }>(
                &saved.command_pages[..]
            )),
            ..Record::default()
        };
        saved.transaction.stage(address, &record);
        if let Key::Object(Object::Qp(id)) = key {
            self.link_qp_records(id, address);
        }
        Ok(())
    }

    /// The queue keeps its cursor, and is made with the new ring from now on.
    fn stage_move(&mut self, command: Command, request: ResizeQueue) -> Result<()> {
        let ResizeQueue {
            pdir_dma,
            handle,
            entries,
            nchunks,
            ..
        } = request;
        let (address, mut record) = self.read_record(match command {
            Command::MOVE_CQ => Object::Cq(self.cqs.find(handle)?),
            _ => Object::Srq(self.srqs.find(handle)?),
        })?;
        record.request = if command == Command::MOVE_CQ {
            padded(&CreateCq {
                pdir_dma,
                cqe: entries,
                nchunks,
                ..prefix(&record.request)
            })
        } else {
            let mut srq = CreateSrq {
                pdir_dma,
                nchunks,
                ..prefix(&record.request)
            };
            srq.attributes.max_wr = entries;
            padded(&srq)
        };
        let pages = &self.saved.command_pages;
        record.pages[..pages.len()].copy_from_slice(pages);
        record.page_count = pages.len() as u32;
        self.saved.transaction.stage(address, &record);
        Ok(())
    }

    /// Returns false for a command that has changed nothing.
    fn stage_command(&mut self, command: Command, request: &[u8], response: &[u8]) -> Result<bool> {
        let handle = || parse::<u32>(request);
        match command {
            Command::HEARTBEAT
            | Command::QUERY_COUNTERS
            | Command::QUERY_PORT
            | Command::QUERY_PKEY
            | Command::QUERY_QP
            | Command::QUERY_SRQ => return Ok(false),
            // These have staged their changes themselves.
            Command::KEEP_STATE
            | Command::DESTROY_UC
            | Command::DESTROY_PD
            | Command::DESTROY_MR
            | Command::DESTROY_CQ
            | Command::DESTROY_SRQ
            | Command::DESTROY_QP => {}
            _ if CREATING_COMMANDS.contains(&command) => {
                self.stage_creation(command, request, response)?
            }
            Command::DESTROY_BIND => {
                self.free_record(Key::Gid(parse::<DestroyBind>(request)?.index))
            }
            Command::DETACH_FROM_GROUP => self.free_record(self.key_of(command, request, 0)?),
            Command::SET_LINK => {
                let address = root!(self.saved.root, is_link_up);
                (self.saved.transaction).stage(address, &u32::from(self.is_link_up));
            }
            Command::MODIFY_QP => {
                let id = self.qps.find(handle()?)?;
                let (qp, progress) = (&self.qps[id], self.progress_of(id));
                let (record, transaction) = (qp.saved.record, &mut self.saved.transaction);
                transaction.stage(record + offset_of!(Record, progress) as u64, &progress);
                transaction.stage(record + offset_of!(Record, detail) as u64, &qp.attributes);
            }
            Command::MODIFY_SRQ => {
                let id = self.srqs.find(handle()?)?;
                let record = self.record_of(Object::Srq(id)).ok_or(Error::NotStarted)?;
                (self.saved.transaction).stage(progress!(record, status), &self.srqs[id].limit);
            }
            Command::LOAD_MR => self.stage_mr(self.mrs.find(handle()?)?),
            Command::REREGISTER_MR => self.stage_reregistration(parse(request)?)?,
            Command::MOVE_CQ | Command::MOVE_SRQ => self.stage_move(command, parse(request)?)?,
            _ => return Err(Error::Unsupported("saving this command")),
        }
        Ok(true)
    }
}

impl Device {
    /// Fails if the driver must give more pages before `command` can be carried out.
    pub(crate) fn check_room_to_save(&self, command: Command) -> Result<()> {
        let saved = &self.objects.saved;
        let is_full = saved.root != 0 && saved.free_records.is_empty();
        match is_full && CREATING_COMMANDS.contains(&command) {
            true => Err(Error::NoRoomToSave),
            false => Ok(()),
        }
    }

    /// `command` has succeeded. `response` has its header, and `request` has not.
    pub(crate) fn save_command(&mut self, command: Command, request: &[u8], response: &[u8]) {
        let (Some(root), objects) = (self.saved_root(), &mut self.objects) else {
            return;
        };
        match objects.stage_command(command, request, &response[size_of::<ResponseHeader>()..]) {
            Ok(false) => {}
            Ok(true) => {
                let len = [response.len() as u32, 0];
                let transaction = &mut objects.saved.transaction;
                transaction.stage(root + ANSWER_OFFSET, &len);
                transaction.stage(
                    root + ANSWER_OFFSET + offset_of!(Answer, bytes) as u64,
                    response,
                );
            }
            Err(error) => {
                log::warn!(target: &objects.name, "a restart would lose the guest's objects: {command:?}: {error}");
                store_double(&objects.ram, root!(root, magic), 0);
            }
        }
        objects.saved.commit(&objects.ram);
        objects.saved.command_pages.clear();
    }

    /// The response of an earlier daemon, if that carried out this command and could not answer.
    pub(crate) fn take_earlier_response(
        &mut self,
        number: u64,
        command: Command,
    ) -> Option<Vec<u8>> {
        let answer = self.objects.saved.last_answer.take()?;
        let bytes = answer.bytes.get(..answer.len as usize)?;
        let (header, _) = ResponseHeader::read_from_prefix(bytes).ok()?;
        (header.response == number && header.ack == command.ack()).then(|| bytes.into())
    }
}
