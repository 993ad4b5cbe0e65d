//! A daemon's status as a table.

use comfy_table::{CellAlignment, Table, presets};
use pvrdmad::control::Status;

pub fn status_table(status: &Status) -> String {
    let mut table = Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header([
        "DEVICE", "NETWORK", "STATE", "QPS", "SENT", "RECEIVED", "GIDS",
    ]);
    for device in status.devices.iter().map(|served| &served.status) {
        let gids: Vec<_> = device.gids.iter().map(ToString::to_string).collect();
        table.add_row([
            device.name.clone(),
            device.network.clone(),
            format!("{:?}", device.state).to_lowercase(),
            device.objects.qps.to_string(),
            device.counters.messages_sent.to_string(),
            device.counters.messages_received.to_string(),
            gids.join("\n"),
        ]);
    }
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if (3..6).contains(&index) {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt()
}
