//! The files that an operator writes or may edit: the configuration, the added devices and the key.
//!
//! Each is taken, or refused in one line of plain text. Its line ends make no difference.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, ensure};
use pvrdma_backend::link::Key;
use pvrdmad::config::{DeviceConfig, read_config, store};
use serde_json::json;

use crate::input::Input;

/// Each with values that it takes.
const OPTIONS: &[(&str, &[&str])] = &[
    ("socket-path", &["'one.sock'"]),
    ("fd", &["3"]),
    ("backend", &["'verbs'", "'Local'", "'auto'"]),
    ("ib-port", &["1", "0x2"]),
    (
        "peer",
        &["['192.0.2.2', 'Host3:9']", "'[2001:db8::2]:7820'"],
    ),
    ("peer-listen", &["'192.0.2.1'", "'[::]:9'"]),
    ("peer-encryption", &["false", "'on'"]),
    ("etcd", &["['https://etcd1/', 'http://[::1]']", "'a:1,b'"]),
    ("etcd-cert", &["'a.pem'"]),
    ("etcd-key", &["'a.key'"]),
    ("etcd-prefix", &["'/a//'"]),
    ("etcd-lease", &["2"]),
    ("control", &["'control.sock'"]),
    ("state-file", &["'/added'"]),
    ("socket-group", &["0", "'root'"]),
    ("sandbox", &["true", "'off'"]),
    ("workers", &["1", "2"]),
    ("worker-cpus", &["[0, 1]", "'0-1'", "'1,1'"]),
    ("spin-time", &["1_000"]),
    ("log-level", &["'Debug'"]),
];

const DEVICE_KEYS: &[(&str, &[&str])] = &[
    ("socket", &["'a.sock'", "'/run/b.sock'"]),
    ("network", &["'red'", "7"]),
    ("mac", &["'52:54:00:00:00:01'", "'01:00:00:00:00:01'"]),
    ("transport", &["'vfio-user'", "'VHOST-USER'"]),
    ("socket-group", &["'root'"]),
    ("worker", &["0", "1"]),
    ("host-gid", &["'192.0.2.9'"]),
    ("host-ports", &["[4420, 7174]"]),
    ("traffic-class", &["104"]),
    ("addresses", &["['192.0.2.0/24', '2001:db8::1']"]),
    ("reach", &["'::/0'"]),
    ("max-qps", &["16", "1000000"]),
    ("max-registered", &["'16GiB'", "16"]),
];

const SLIPS: [&str; 9] = [
    "''",
    "0",
    "-1",
    "1.5",
    "[[]]",
    "52:54:00:00:00:01",
    "[a, b]",
    "\u{201c}a\u{201d}",
    r#""\u001b[1m\n""#,
];

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("file");
    match input.below(16) {
        0 => check_key(input, &path),
        1 | 2 => check_added_devices(input, &path),
        _ => check_configuration(input, &path),
    }
}

fn line(input: &mut Input<'_>, usual: &[(&str, &[&str])]) -> String {
    let known = match input.one_in(32) {
        true => input.pick(&[OPTIONS, DEVICE_KEYS]),
        false => usual,
    };
    let (key, values) = input.pick(known);
    let values = if input.one_in(16) { &SLIPS } else { values };
    let line = format!("{key} = {}\n", input.pick(values));
    input.spoil_text(line)
}

fn configuration(input: &mut Input<'_>) -> String {
    let start = ["socket-folder = 'run'\n", "", "peer-key = 'key'\n"];
    let mut text = start[input.below(2)..][..2].concat();
    text.extend((0..input.below(5)).map(|_| line(input, OPTIONS)));
    for _ in 0..input.below(4) {
        let heading = format!("[[device]]\nname = 'vm{}'\n", input.below(8));
        text += &input.spoil_text(heading);
        text.extend((0..input.below(4)).map(|_| line(input, DEVICE_KEYS)));
    }
    text
}

/// The files that it names are not opened, since they could be any.
fn check_configuration(input: &mut Input<'_>, path: &Path) -> Result<()> {
    let read = |text: &str| -> Result<_> {
        fs::write(path, text)?;
        let config = read_config(vec!["pvrdmad".into(), "--config".into(), path.into()]);
        let meaning = config.and_then(|it| it.check_sense().map(|()| format!("{it:?}")));
        Ok(meaning.map_err(|error| format!("{error:#}")))
    };
    let text = configuration(input);
    let outcome = read(&text)?;
    if let Err(complaint) = &outcome {
        expect_plain(complaint, path)?;
    }
    // TOML leaves open which line ends a string of several lines has.
    if !["\r", "'''", r#"""""#].iter().any(|it| text.contains(it)) {
        let other = read(&text.replace('\n', "\r\n"))?;
        ensure!(outcome.ok() == other.ok(), "CRLF changes {text:?}");
    }
    Ok(())
}

fn check_added_devices(input: &mut Input<'_>, path: &Path) -> Result<()> {
    let devices = (0..input.below(3)).map(|index| {
        let (key, values) = input.pick(DEVICE_KEYS);
        let value = input.pick(values).replace(['[', ']', '\''], "");
        json!({"name": format!("vm{index}"), key: input.spoil_text(value)})
    });
    let devices = Vec::from_iter(devices);
    let stored = json!({"version": input.pick(&[1, 1, 1, 2]), "devices": devices});
    fs::write(path, input.spoil_text(stored.to_string()))?;
    let load = || store::load(path, Path::new("/run"));
    let loaded = match load() {
        Ok(devices) => devices,
        Err(error) => return expect_plain(&format!("{error:#}"), path),
    };
    store::save(path, &loaded)?;
    let again = load()?;
    let is_same = |(old, new)| DeviceConfig::means_the_same(old, new);
    ensure!(
        loaded.len() == again.len() && loaded.iter().zip(&again).all(is_same),
        "{loaded:?} came back as {again:?}"
    );
    Ok(())
}

fn check_key(input: &mut Input<'_>, path: &Path) -> Result<()> {
    let (mode, len) = (input.pick(&[0o600, 0o640, 0o604]), input.below(4) + 30);
    let bytes = input.bytes(len);
    fs::write(path, bytes)?;
    fs::set_permissions(path, Permissions::from_mode(mode))?;
    let expected = bytes.try_into().ok().filter(|_| mode != 0o604);
    ensure!(Key::read(path).ok().as_ref().map(Key::bytes) == expected);
    Ok(())
}

fn expect_plain(complaint: &str, path: &Path) -> Result<()> {
    ensure!(
        complaint.contains(&*path.to_string_lossy()) && !complaint.contains(char::is_control),
        "it was refused with {complaint:?}"
    );
    Ok(())
}
