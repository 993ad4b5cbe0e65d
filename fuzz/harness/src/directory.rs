//! What the targets of the link and of etcd have in common: a guest here, and news of others.

use std::sync::Arc;

use pvrdma_backend::directory::{Change, Claim, Directory, Member, Partner, Route, Use};
use pvrdma_device::{Address, AddressChange, Destination};
use pvrdma_driver::abi::Gid;
use pvrdma_driver::numbered_gid;

use crate::commands::GROUP;
use crate::input::Input;

pub const NETWORKS: [&str; 2] = ["shared", "other"];
const OWN_HOST: usize = 9;
const OWN_QP: u32 = 2;

/// It has the first of the numbered GIDs.
pub fn own_guest(directory: &Arc<Directory>) -> Member {
    let mut guest = Member::join(
        directory,
        "guest".into(),
        NETWORKS[0],
        numbered_gid(OWN_HOST),
    );
    guest.change_address(AddressChange::Claim {
        address: Address::Gid(numbered_gid(0)),
        is_granted: false,
    });
    guest.add_qp(OWN_QP);
    guest
}

pub fn has_its_place(guest: &mut Member) -> bool {
    let (gid, host) = (numbered_gid(0), numbered_gid(OWN_HOST));
    guest.may_send_as(gid) && guest.route(routed(gid), OWN_QP) == Route::Qp(host)
}

/// By way of a MAC that no guest has.
pub fn routed(gid: Gid) -> Destination {
    Destination { gid, mac: [9; 6] }
}

pub fn change(input: &mut Input<'_>) -> Change {
    let (number, gid) = (input.below(3) as u32, numbered_gid(input.below(4)));
    match input.below(16) {
        0..=2 => {
            let network = input
                .pick(&NETWORKS)
                .repeat(input.pick(&[1, 1, 1, 1, 1, 1, 1, 20]));
            Change::Join { network, host: gid }
        }
        3 | 4 => Change::Bind(gid),
        // It announces no MAC, grant or earlier claim, with which its guest would be in the right.
        5 => {
            let usage = input.pick(&[Use::Active, Use::Suspended, Use::Yielded(u64::MAX)]);
            let claim = Claim {
                first: u64::MAX,
                last: input.pick(&[0, 1, u64::MAX]),
                is_granted: false,
                usage,
                tenant: None,
            };
            Change::Claims(Address::Gid(gid), (!input.one_in(4)).then_some(claim))
        }
        6 => Change::Unbind(gid),
        7 | 8 => Change::AddQp(number),
        9 => Change::RemoveQp(number),
        10 if input.one_in(2) => {
            let (mac, qp) = ([0; 6], input.below(3) as u32);
            Change::Connect(number, Some(Partner { gid, mac, qp }))
        }
        10 => Change::SetSource(number, gid),
        11 => Change::InGroup(GROUP, number > 0),
        12 => Change::OffAdapter(number, input.one_in(2)),
        13 => Change::LostAdapter,
        14 => Change::Depart,
        _ => Change::Leave,
    }
}
