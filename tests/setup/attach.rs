//! `pvrdmad attach-args`.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::Result;
use pvrdma_testkit::{Daemon, binary};
use quick_xml::events::Event;
use serde_json::Value;

use crate::{Outcome, run};

const AWKWARD: &str = r#"/run/a,b 'c' "d" <&> [$e] `f`\"#;

fn attach(words: &str, socket: impl AsRef<OsStr>) -> Outcome {
    let mut command = Command::new(binary());
    command.current_dir("/").arg("attach-args");
    run(command.args(words.split(' ')).arg("--socket").arg(socket))
}

fn arguments(words: &str, socket: &str) -> Vec<String> {
    let printed = attach(&format!("{words} --json"), socket);
    serde_json::from_str(&printed.output).expect(&printed.complaint)
}

#[test]
fn a_shell_reads_the_same_words_as_the_json_has() {
    for words in [
        "qemu --memory 4G",
        "qemu --memory 4G --transport vfio-user --netdev lan",
        "cloud-hypervisor --memory 4G",
    ] {
        let script = format!("printf '%s\\n' {}", attach(words, AWKWARD).output);
        let read = run(Command::new("sh").args(["-c", &script])).output;
        assert_eq!(Vec::from_iter(read.lines()), arguments(words, AWKWARD));
    }
}

#[test]
fn each_vmm_gets_a_path_in_its_own_quoting() -> Result<()> {
    let chardev = &arguments("qemu --device-only", "/a,b=c")[1];
    assert!(chardev.contains(",path=/a,,b=c,reconnect"), "{chardev}");

    let stock = arguments("qemu --memory 1G --transport vfio-user --netdev n", AWKWARD);
    let device: Value = serde_json::from_str(&stock[stock.len() - 1])?;
    assert_eq!(device["socket"]["path"], AWKWARD);

    for (path, quoted) in [
        ("relative", "/relative"),
        ("/a,b", r#""/a,b""#),
        (r#"/a"b"#, r#""/a""b""#),
        ("/a]", r#""/a]""#),
        ("/a ", r#""/a ""#),
    ] {
        let device = &arguments("cloud-hypervisor --memory 1G", path)[3];
        assert!(device.contains(&format!(",socket={quoted},")), "{device}");
    }
    Ok(())
}

/// Each value of `attribute` in the XML that `words` print.
fn in_xml(words: &str, socket: &str, attribute: &str) -> Result<Vec<String>> {
    let xml = attach(words, socket).output;
    let (mut reader, mut values) = (quick_xml::Reader::from_str(&xml), Vec::new());
    loop {
        match reader.read_event()? {
            Event::Empty(element) | Event::Start(element) => {
                if let Some(value) = element.try_get_attribute(attribute)? {
                    values.push(value.unescape_value()?.into_owned());
                }
            }
            Event::Eof => return Ok(values),
            _ => {}
        }
    }
}

#[test]
fn the_xml_of_a_stock_device_holds_the_arguments_of_qemu() -> Result<()> {
    let options = "--transport vfio-user --slot 7";
    let libvirt = format!("libvirt {options}");
    let values = in_xml(&libvirt, AWKWARD, "value")?;
    let qemu = arguments(&format!("qemu {options} --memory 1G --netdev n"), AWKWARD);
    assert!(values.len() == 2 && qemu.ends_with(&values), "{values:?}");
    assert_eq!(in_xml(&libvirt, AWKWARD, "slot")?, ["0x7"]);
    Ok(())
}

#[test]
fn libvirt_gets_a_plain_disk() -> Result<()> {
    assert!(!attach("libvirt", "/a").output.contains("qemu:"));
    assert_eq!(in_xml("libvirt", AWKWARD, "path")?, [AWKWARD]);
    assert_eq!(in_xml("libvirt --slot 7", "/a", "slot")?, ["0x7"]);
    assert_eq!(in_xml("libvirt --target vdz", "/a", "dev")?, ["vdz"]);
    let disk = attach("libvirt --device-only", "/a").output;
    assert!(disk.starts_with("<disk type='vhostuser'") && disk.ends_with("</disk>\n"));
    Ok(())
}

#[test]
fn two_devices_have_nothing_in_common_that_must_be_unique() -> Result<()> {
    let sockets = [
        "/run/pvrdmad/a.sock",
        "/run/pvrdmad/b.sock",
        "/run/pvrdmad/a b.sock",
        "/run/other/a.sock",
    ];
    let (mut ids, mut targets) = (HashSet::new(), HashSet::new());
    for socket in sockets {
        let qemu = arguments("qemu --device-only", socket);
        let id = qemu[1].split(',').nth(1).expect("it has one").to_owned();
        assert!(qemu.len() == 4 && qemu[3].contains(&id) && !qemu[3].contains("addr="));
        assert!(arguments("cloud-hypervisor --device-only", socket)[1].starts_with(&id));
        assert!(!id.contains(' ') && ids.insert(id));
        assert!(targets.insert(in_xml("libvirt", socket, "dev")?));
    }
    assert!(ids.contains("id=pvrdmad-a"));
    Ok(())
}

#[test]
fn each_qemu_gets_the_reconnect_option_that_it_knows() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let printed = |options: &[&str]| {
        let mut command = Command::new(binary());
        command.env("PATH", folder.path());
        command.args(["attach-args", "qemu", "--device-only", "--socket=/a"]);
        run(command.args(options)).output
    };
    assert!(printed(&[]).contains(",reconnect-ms=1000"));
    for (version, option) in [("9.1.3", ",reconnect=1"), ("10.0.2", ",reconnect-ms=1000")] {
        assert!(printed(&["--qemu-version", version]).contains(option));
        let qemu = folder.path().join("qemu-kvm");
        fs::write(
            &qemu,
            format!("#!/bin/sh\necho QEMU emulator version {version}"),
        )?;
        fs::set_permissions(&qemu, Permissions::from_mode(0o755))?;
        assert!(printed(&[]).contains(option));
    }
    Ok(())
}

#[test]
fn sizes_are_spelled_as_the_vmms_want_them() {
    for (given, printed) in [("512m", "512M"), ("4GiB", "4G")] {
        let words = arguments(&format!("cloud-hypervisor --memory {given}"), "/a");
        assert_eq!(words[1], format!("size={printed},shared=on"));
    }
}

#[test]
fn what_cannot_work_is_refused_with_its_cause() {
    let long = "/a".repeat(54);
    let cases: [(&str, &[u8], &str); 13] = [
        ("qemu --memory 4096", b"/a", "like 512M or 4G"),
        ("qemu --memory 0G", b"/a", "like 512M or 4G"),
        ("qemu --memory 1G,x=1G", b"/a", "like 512M or 4G"),
        ("qemu --memory 1G --transport vfio-user", b"/a", "--netdev"),
        (
            "cloud-hypervisor --memory 1G --transport vfio-user",
            b"/a",
            "no vmxnet3",
        ),
        ("qemu", b"/a", "--memory"),
        ("qemu --memory 1G --qemu-version 7", b"/a", "like 7.2"),
        ("libvirt --target vda1", b"/a", "like vdz"),
        (
            "libvirt --device-only --transport vfio-user",
            b"/a",
            "no element",
        ),
        ("libvirt --slot 32", b"/a", "1..32"),
        ("libvirt", b"/a\x1b[2J\n", "printable"),
        ("libvirt", b"/\xff", "printable"),
        ("libvirt", long.as_bytes(), "too long"),
    ];
    for (words, socket, cause) in cases {
        let refused = attach(words, OsStr::from_bytes(socket));
        assert!(refused.status != Some(0) && refused.output.is_empty());
        assert!(refused.complaint.contains(cause), "{}", refused.complaint);
        assert!(!refused.complaint.contains('\x1b'));
    }
}

#[test]
fn a_running_daemon_supplies_what_it_knows_of_a_device() -> Result<()> {
    let daemon = Daemon::with_devices(&["name=a", "name=b,transport=vfio-user"], &[])?;
    for (index, name, transport) in [(0, "a", "vhost-user"), (1, "b", "vfio-user")] {
        let words = format!("libvirt --transport {transport}");
        let by_name = daemon.ask(&["attach-args", "libvirt", name])?;
        assert_eq!(by_name, attach(&words, daemon.socket(index)).output);
    }
    let unknown = daemon.ask(&["attach-args", "libvirt", "c"]).unwrap_err();
    assert!(unknown.to_string().contains("no device \"c\""), "{unknown}");
    Ok(())
}
