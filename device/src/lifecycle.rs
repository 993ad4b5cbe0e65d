//! What a VMM and the operator do to a device: start, pause, reset and a new policy.

use std::sync::Arc;

use pvrdma_ring::abi::extension::Features;
use pvrdma_ring::abi::{Capabilities, EventType, VERSION_QP_HANDLE};
use pvrdma_ring::{GuestRam, Layout};

use crate::address::AddressChange;
use crate::commands::{Teardown, capabilities};
use crate::device::{Device, NegotiatedAbi};
use crate::error::Result;
use crate::objects::GuestChannel;
use crate::policy::Policy;

impl Device {
    /// Addresses and connections that it forbids stop working. Objects beyond a quota stay.
    pub fn set_policy(&mut self, policy: Policy) {
        let old = std::mem::replace(&mut self.policy, policy);
        self.objects.registered_quota = self.policy.quotas.registered_bytes;
        if (old.mac, &old.addresses) != (self.policy.mac, &self.policy.addresses) {
            self.follow_address_policy();
        }
        if old.reach != self.policy.reach {
            self.follow_reach();
        }
    }

    fn follow_reach(&mut self) {
        self.objects.reach = self.policy.reach.clone();
        for id in Vec::from_iter(self.objects.qps.ids()) {
            let qp = &self.objects.qps[id];
            if qp.kind.is_connected()
                && qp.can_receive()
                && !self.objects.reach.contains(qp.peer().gid)
            {
                // Events go to the guest's memory, which must be left alone during a pause.
                let event = (!self.objects.is_frozen).then_some(EventType::QP_FATAL);
                self.objects.fail_qp(id, event);
            }
        }
    }

    /// A VMM has come.
    pub fn connect(&mut self, channel: Arc<dyn GuestChannel>) {
        (self.objects.channel, self.objects.is_frozen) = (Some(channel), false);
    }

    /// The VMM is leaving at the end of a migration, perhaps before the target has the guest.
    pub fn depart(&mut self) {
        self.backend.change_address(AddressChange::Departing);
    }

    /// The VMM has left, and the device was frozen. Returns its memory map, which is slow to drop.
    pub fn disconnect(&mut self) -> GuestRam {
        self.reset();
        self.backend.change_address(AddressChange::VmmLeft);
        self.objects.channel = None;
        self.objects.copies.set_ram(GuestRam::default());
        std::mem::take(&mut self.objects.ram)
    }

    /// The operator has removed the device, which has no VMM. It gives up every address.
    pub fn retire(&mut self) {
        self.policy = Policy::default();
        self.follow_address_policy();
    }

    /// Returns the old memory map, which the device no longer uses.
    pub fn replace_memory(&mut self, ram: GuestRam) -> GuestRam {
        self.objects.copies.set_ram(ram.clone());
        let old = std::mem::replace(&mut self.objects.ram, ram);
        self.backend.memory_changed(&self.objects);
        old
    }

    /// None while the device is frozen.
    pub fn ram(&self) -> Option<&GuestRam> {
        (!self.objects.is_frozen).then_some(&self.objects.ram)
    }

    /// While it is frozen, the device leaves the guest's memory alone.
    pub fn set_frozen(&mut self, is_frozen: bool) {
        let was_frozen = std::mem::replace(&mut self.objects.is_frozen, is_frozen);
        if is_frozen {
            self.backend.freeze(&mut self.objects);
        }
        match (was_frozen, is_frozen) {
            (false, true) => self.save_stop(),
            (true, false) => self.save_start(),
            _ => {}
        }
    }

    /// The daemon is about to stop. Returns false for as long as writes have arrived that no QP has
    /// counted yet, which the next daemon would store again.
    pub fn prepare_for_stop(&mut self) -> bool {
        self.objects.copies.is_stopping = true;
        let qps = &self.objects.qps;
        qps.ids().all(|id| qps[id].requester.written_ahead == 0)
    }

    /// Resets the device and starts it for a new driver.
    pub fn start(&mut self, abi: NegotiatedAbi) -> Result<Capabilities> {
        self.reset();
        let limits = self.objects.limits;
        let allowed = self.policy.quotas.lower(self.backend.offer());
        let capabilities = capabilities::describe(&allowed, self.identity.guid, abi)?;
        // The stock driver sizes its arrays by what it is told. Ours can follow a raised quota.
        let handles = if abi.layout == Layout::Stock {
            allowed
        } else {
            limits
        };
        self.objects
            .make_tables(&handles, abi.version < VERSION_QP_HANDLE);
        self.objects.gid_type = capabilities.gid_types;
        self.abi = Some(abi);
        self.restore_counters(Default::default());
        Ok(capabilities)
    }

    /// Frees all that the guest created. That is quick once [`Self::tear_down`] has ended.
    pub fn reset(&mut self) {
        let mut teardown = Teardown::default();
        while !self.tear_down(&mut teardown) {}
        self.reset_addresses();
        self.end_saved_state();
        (self.abi, self.objects.features) = (None, Features::empty());
        if let Some(channel) = &self.objects.channel {
            channel.discard_events();
        }
    }
}
