//! The subcommands that help to set a host up. The lab gives their output to real VMMs.

mod attach;
mod doctor;

use std::process::Command;

struct Outcome {
    status: Option<i32>,
    output: String,
    complaint: String,
}

fn run(command: &mut Command) -> Outcome {
    let ended = command.output().expect("the program starts");
    Outcome {
        status: ended.status.code(),
        output: String::from_utf8_lossy(&ended.stdout).into(),
        complaint: String::from_utf8_lossy(&ended.stderr).into(),
    }
}
