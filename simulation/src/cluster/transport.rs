//! How a guest's driver reaches whichever daemon serves its VM now.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pvrdma_driver::link::{DeviceInfo, Link, MemoryChange, with_header};
use pvrdma_driver::{Error, Result};
use pvrdma_ring::abi::Event;
use pvrdma_ring::abi::command::{Command, ResponseHeader};
use pvrdma_ring::abi::extension::{Doorbell, Features, Hello, HelloResponse};
use pvrdma_ring::{GuestRam, Layout};
use zerocopy::IntoBytes;

use super::{Cluster, VmId};

pub struct Transport {
    pub cluster: Arc<Mutex<Cluster>>,
    pub vm: VmId,
}

impl Link for Transport {
    fn start(&mut self, ram: &GuestRam) -> Result<DeviceInfo> {
        let mut cluster = self.cluster.lock();
        cluster.await_service(self.vm);
        let vm = &mut cluster.vms[self.vm];
        (vm.needs_driver, vm.flaw, vm.crashes_in_restore) = (false, None, 0);
        // Its queues are set up anew.
        vm.root = None;
        vm.queues.events.lock().clear();
        drop(cluster);
        let features =
            Features::FAST_RINGS | Features::SEND_BITMAP | Features::SAVED_STATE | Features::VERBS;
        let (hello, mut answer) = (Hello { features }, HelloResponse::default());
        self.command(ram, Command::HELLO, hello.as_bytes(), answer.as_mut_bytes())?;
        Ok(DeviceInfo {
            layout: Layout::Stamped,
            features: answer.features,
            capabilities: answer.capabilities,
            max_inline_data: 0,
            doorbell_frame: 0,
        })
    }

    fn stop(&mut self, ram: &GuestRam) -> Result<()> {
        self.command(ram, Command::GOODBYE, &[], &mut [])
    }

    /// Time passes for all daemons while a command waits for the next one of its own host.
    fn command(
        &mut self,
        _: &GuestRam,
        command: Command,
        request: &[u8],
        response: &mut [u8],
    ) -> Result<()> {
        let mut cluster = self.cluster.lock();
        cluster.vms[self.vm].commands_sent += 1;
        let request = with_header(command, cluster.vms[self.vm].commands_sent, request);
        let (reply, root) = loop {
            cluster.await_service(self.vm);
            if cluster.vms[self.vm].needs_driver {
                return Err(Error::Disconnected);
            }
            let outcome = cluster.with_device(self.vm, |device| {
                (
                    device.execute(&request, Instant::now()),
                    device.saved_root(),
                )
            });
            if let Some(outcome) = outcome {
                break outcome;
            }
        };
        cluster.vms[self.vm].root = root;
        if reply.errno != 0 {
            let errno = reply.errno.into();
            return Err(Error::Refused { command, errno });
        }
        let body = &reply.bytes()[size_of::<ResponseHeader>()..];
        response.copy_from_slice(body.get(..response.len()).ok_or(Error::Disconnected)?);
        Ok(())
    }

    fn ring(&mut self, _: &GuestRam, _: u32, doorbell: Doorbell) -> Result<()> {
        let mut cluster = self.cluster.lock();
        let queues = &cluster.vms[self.vm].queues;
        queues.doorbells.lock().push_back(doorbell);
        cluster.with_device(self.vm, |device| device.kick_and_wake());
        Ok(())
    }

    fn next_event(&mut self, _: &GuestRam, _: Duration) -> Result<Option<Event>> {
        let cluster = self.cluster.lock();
        Ok(cluster.vms[self.vm].queues.events.lock().pop_front())
    }

    /// [`Cluster::set_ram`] follows, once the guest has its new map.
    fn change_memory(&mut self, _: MemoryChange<'_>) -> Result<()> {
        Ok(())
    }

    fn pause(&mut self) -> Result<()> {
        self.cluster.lock().pause(self.vm);
        Ok(())
    }

    fn resume(&mut self, _: &GuestRam) -> Result<()> {
        self.cluster.lock().resume(self.vm);
        Ok(())
    }

    fn reset(&mut self, ram: &GuestRam) -> Result<()> {
        self.stop(ram)
    }
}
