//! The control socket: whatever is asked, the answer is JSON, and the next client is served.

use std::io::{BufReader, Write};
use std::net::Shutdown;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use pvrdmad::config::{Config, DeviceConfig, Setting};
use pvrdmad::control::{self, Service, Status};
use pvrdmad::socket::Stopper;
use serde_json::{Value, json};

use crate::input::Input;

/// Checks settings as the daemon does, and makes no socket, since the input names the paths.
#[derive(Default)]
struct Devices(Vec<DeviceConfig>);

impl Service for Devices {
    fn status(&mut self) -> Status {
        Status::default()
    }

    fn inspect(&mut self, _device: Option<&str>) -> Result<Status> {
        Ok(self.status())
    }

    fn sample(&mut self) -> Duration {
        Duration::from_secs(1)
    }

    fn add(&mut self, settings: Vec<Setting>) -> Result<PathBuf> {
        let device = DeviceConfig::from_settings(&settings, Some(Path::new("/")))?;
        device.check(&Config::default(), &self.0)?;
        device.check_sense(&self.0)?;
        assert!(device.amended(&[], None)?.means_the_same(&device));
        let is_tame = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        let mut names = device.name.bytes().chain(device.network.bytes());
        assert!(names.all(is_tame), "{device:?} is not safe to log");
        self.0.push(device);
        Ok(PathBuf::new())
    }

    fn remove(&mut self, name: &str, _force: bool) -> Result<Option<String>> {
        let index = self.0.iter().position(|device| &*device.name == name);
        self.0
            .remove(index.with_context(|| format!("no {name:?}"))?);
        Ok(None)
    }

    fn reload(&mut self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }
}

fn text(input: &mut Input<'_>) -> String {
    let likely = [
        "a",
        "/a/b.sock",
        "7",
        "1GiB",
        "::1",
        "192.0.2.0/24",
        "52:54:00:00:00:01",
        "",
    ];
    let length = input.pick(&[0, 0, 0, 1, 4, 80]);
    format!(
        "{}{}",
        input.pick(&likely),
        String::from_utf8_lossy(input.bytes(length))
    )
}

/// Mostly well-formed, or else the start of a request and then anything.
fn request(input: &mut Input<'_>) -> Vec<u8> {
    let request = match input.below(7) {
        0 => {
            let starts = [
                "",
                r#"{"command":"#,
                r#"{"command":"status","#,
                r#"{"command":"add","settings":"#,
            ];
            let (start, length) = (input.pick(&starts), input.below(4096));
            return [start.as_bytes(), input.bytes(length)].concat();
        }
        1 => json!({"command": "remove", "name": text(input), "force": input.one_in(2)}),
        2 => json!({"command": "inspect", "device": input.one_in(2).then(|| text(input))}),
        3 => json!({"command": "reload"}),
        _ => {
            let keys = DeviceConfig::optional_keys();
            let mut settings = vec![("socket", text(input))];
            settings.extend((0..input.below(4)).map(|_| (input.pick(&keys), text(input))));
            json!({"command": "add", "settings": settings})
        }
    };
    request.to_string().into()
}

pub fn run(bytes: &[u8]) -> Result<()> {
    let input = &mut Input(bytes);
    let folder = tempfile::tempdir()?;
    let path = folder.path().join("control");
    let (listener, stopper) = (UnixListener::bind(&path)?, Stopper::new()?);
    let mut ask = || -> Result<()> {
        // More than the daemon keeps, now and then.
        let count = if input.one_in(64) {
            260
        } else {
            input.below(3)
        };
        let _silent =
            Result::<Vec<_>, _>::from_iter((0..count).map(|_| UnixStream::connect(&path)))?;
        for _ in 0..=input.below(8) {
            let mut client = UnixStream::connect(&path)?;
            let request = request(input);
            let (first, rest) = request.split_at(input.below(request.len() + 1));
            client.write_all(first)?;
            if input.one_in(8) {
                continue;
            }
            // A line's end in the first part has had its answer.
            let _ = client.write_all(rest);
            client.shutdown(Shutdown::Write)?;
            let mut answer = serde_json::Deserializer::from_reader(BufReader::new(client));
            let _: Result<Value, String> = serde::Deserialize::deserialize(&mut answer)?;
        }
        control::request_status(&path).map(drop)
    };
    std::thread::scope(|scope| {
        let server = scope.spawn(|| control::serve(&listener, &stopper, Devices::default()));
        let outcome = ask();
        stopper.stop();
        outcome.and(server.join().expect("the server does not panic"))
    })
}
