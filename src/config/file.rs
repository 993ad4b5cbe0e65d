//! The configuration file. The keys are the flags' names and the values go through the flags'
//! parsers, so each setting has one definition.

use std::error::Error;
use std::ffi::OsString;
use std::num::{IntErrorKind, ParseIntError};
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::error::{ContextKind, ErrorKind};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Command, ValueHint};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::device::LIST_KEYS;
use super::places::HEADING;
use super::{DeviceConfig, Mistake, Places, Setting, unknown_key};

pub struct ConfigFile {
    path: PathBuf,
    /// Where each line starts.
    line_starts: Vec<usize>,
    flags: Command,
    /// All but the devices, each with its key and as a flag.
    arguments: Vec<(String, OsString)>,
    pub devices: Vec<Vec<Setting>>,
    pub places: Places,
}

impl ConfigFile {
    /// `flags` defines the keys.
    pub fn read(path: &Path, mut flags: Command) -> Result<Self> {
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read the configuration file {path:?}"))?;
        flags.build();
        let later_starts = text.match_indices('\n').map(|(end, _)| end + 1);
        let mut file = Self {
            path: path.into(),
            line_starts: std::iter::once(0).chain(later_starts).collect(),
            flags,
            arguments: Vec::new(),
            devices: Vec::new(),
            places: Places::new(path),
        };
        let table = DeTable::parse(&text).map_err(|error| {
            let line = error.span().map(|span| file.line_at(span));
            let words = line.and_then(|line| text.lines().nth(line - 1));
            let message = describe(error.message(), words.unwrap_or_default());
            file.places.complain(line, &message)
        })?;
        for (key, value) in table.get_ref() {
            let name: &str = key.get_ref();
            file.places.note(None, name, file.line_at(key.span()));
            let taken = match name {
                "device" => file.take_devices(value.get_ref()),
                _ => file.take_option(name, value.get_ref()),
            };
            taken.map_err(|mistake| file.places.locate(mistake))?;
        }
        Ok(file)
    }

    /// `command_line` with the file's options, but for those that it overrides.
    pub fn combine(&self, mut command_line: Vec<OsString>) -> Result<Vec<OsString>> {
        let given = self.flags.clone().try_get_matches_from(&command_line)?;
        let is_overridden = |flag: &Arg| {
            let source = given.value_source(flag.get_id().as_str());
            source == Some(ValueSource::CommandLine) && !is_list(flag)
        };
        let kept =
            (self.arguments.iter()).filter(|(key, _)| !self.flag(key).is_some_and(is_overridden));
        command_line.splice(1..1, kept.map(|(_, argument)| argument.clone()));
        Ok(command_line)
    }

    fn line_at(&self, span: Range<usize>) -> usize {
        self.line_starts
            .partition_point(|&start| start <= span.start)
    }

    fn options(&self) -> impl Iterator<Item = (&str, &Arg)> {
        let with_values =
            (self.flags.get_arguments()).filter(|flag| flag.get_action().takes_values());
        let named = with_values.filter_map(|flag| Some((flag.get_long()?, flag)));
        named.filter(|&(key, _)| key != "config")
    }

    fn flag(&self, key: &str) -> Option<&Arg> {
        (self.options()).find_map(|(name, flag)| (name == key).then_some(flag))
    }

    /// A relative path starts at the file's folder.
    fn resolve(&self, path: &str) -> PathBuf {
        match self.path.parent() {
            Some(folder) if !path.is_empty() => folder.join(path),
            _ => path.into(),
        }
    }

    fn take_option(&mut self, key: &str, value: &DeValue<'_>) -> Result<(), Mistake> {
        let Some(flag) = self.flag(key) else {
            let message = match key == "socket" || DeviceConfig::optional_keys().contains(&key) {
                true => format!("{key} is a device's key; put it below a [[device]] line"),
                false => unknown_key(key, self.options().map(|(key, _)| key).collect()),
            };
            return Err(Mistake::new(key, message));
        };
        let is_path = flag.get_value_hint() == ValueHint::AnyPath;
        // One value of each earlier key shows a conflict, and keeps a long list from taking long.
        let by_key = self.arguments.chunk_by(|a, b| a.0 == b.0);
        let earlier = by_key.map(|values| values[0].1.clone());
        let earlier = Vec::from_iter(std::iter::once(OsString::new()).chain(earlier));
        for text in texts(key, value, is_list(flag))? {
            let mut argument = OsString::from(format!("--{key}="));
            argument.push(if is_path {
                self.resolve(&text)
            } else {
                PathBuf::from(&text)
            });
            // Parsing each one tells which is at fault.
            let command_line = earlier.iter().chain([&argument]);
            if let Err(error) = self.flags.try_get_matches_from_mut(command_line) {
                return Err(Mistake::new(
                    key,
                    format!("bad {key} {text:?}: {}", fix_for(&error)),
                ));
            }
            self.arguments.push((key.into(), argument));
        }
        Ok(())
    }

    fn take_devices(&mut self, value: &DeValue<'_>) -> Result<(), Mistake> {
        let misshapen = || Mistake::new("device", "start each device with a [[device]] line");
        for device in value.as_array().ok_or_else(misshapen)?.iter() {
            let index = self.devices.len();
            let table = device.get_ref().as_table().ok_or_else(misshapen)?;
            let keys = table
                .keys()
                .map(|key| (key.get_ref().to_string(), key.span()));
            for (key, place) in keys.chain([(HEADING.into(), device.span())]) {
                self.places.note(Some(index), &key, self.line_at(place));
            }
            let device = self.device(table);
            self.devices
                .push(device.map_err(|mistake| mistake.of_device(index))?);
        }
        Ok(())
    }

    fn device(&self, table: &DeTable<'_>) -> Result<Vec<Setting>, Mistake> {
        let mut settings = Vec::new();
        for (key, value) in table {
            let key: &str = key.get_ref();
            if self.flag(key).is_some() && !DeviceConfig::optional_keys().contains(&key) {
                let fix =
                    format!("{key} is not a device's key; move it above the first [[device]]");
                return Err(Mistake::new(key, fix));
            }
            let text = texts(key, value.get_ref(), LIST_KEYS.contains(&key))?.join(",");
            let text = match key {
                "socket" => self.resolve(&text).to_string_lossy().into_owned(),
                _ => text,
            };
            settings.push((key.into(), text));
        }
        Ok(settings)
    }
}

/// TOML takes a bare MAC for a time, and a bare address or size for a number, and says so.
fn describe(syntax_error: &str, line: &str) -> String {
    if syntax_error == "duplicate key" {
        return format!("{syntax_error}; remove one, or start another [[device]] between them");
    }
    let line = line.split('#').next().unwrap_or_default();
    if let Some(odd) = line.chars().find(|&c| !c.is_ascii() && c != '\u{feff}') {
        let code = u32::from(odd);
        return format!(
            "{syntax_error}; the line has U+{code:04X}, and TOML needs plain spaces and quotes"
        );
    }
    let setting = line.split_once('=');
    let (key, value) = setting.map_or(("", ""), |(key, value)| (key.trim(), value.trim()));
    let is_plain = |c: char| c.is_ascii_alphanumeric() || " .,:/_-".contains(c);
    let is_bare = |text: &str| !text.is_empty() && text.chars().all(is_plain);
    let list = value.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
    let quoted = |text: &str| format!("{:?}", text.trim());
    let fixed = match list {
        Some(list) => format!(
            "[{}]",
            Vec::from_iter(list.split(',').map(quoted)).join(", ")
        ),
        None => quoted(value),
    };
    match is_bare(key) && !key.contains(' ') && is_bare(list.unwrap_or(value)) {
        true => format!("the value must be quoted: {key} = {fixed}"),
        false => syntax_error.into(),
    }
}

fn is_list(flag: &Arg) -> bool {
    matches!(flag.get_action(), ArgAction::Append)
}

/// A value as it would be typed after a flag, or several if `is_list`.
fn texts(key: &str, value: &DeValue<'_>, is_list: bool) -> Result<Vec<String>, Mistake> {
    let text = |value: &DeValue<'_>| match value {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(switch) => Ok(switch.to_string()),
        DeValue::Integer(number) => Ok(i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string())),
        other => {
            let kind = other.type_str();
            let message = format!("{key} takes no {kind}; give one whole number or quoted text");
            Err(Mistake::new(key, message))
        }
    };
    match value {
        DeValue::Array(items) if is_list => items.iter().map(Spanned::get_ref).map(text).collect(),
        value => Ok(vec![text(value)?]),
    }
}

fn fix_for(error: &clap::Error) -> String {
    let context = |kind| error.get(kind).map(ToString::to_string).unwrap_or_default();
    let Some(cause) = error.source() else {
        return match (error.kind(), context(ContextKind::ValidValue)) {
            (ErrorKind::ArgumentConflict, _) => {
                let both = [ContextKind::InvalidArg, ContextKind::PriorArg].map(context);
                format!("give only one of {}", both.join(" and "))
            }
            (_, choices) if choices.is_empty() => "give it a value".into(),
            (_, choices) => format!("use one of {choices}"),
        };
    };
    match cause.downcast_ref().map(ParseIntError::kind) {
        Some(IntErrorKind::Zero) => "use 1 or more".into(),
        Some(_) => "write it as a whole number".into(),
        None => cause.to_string(),
    }
}
