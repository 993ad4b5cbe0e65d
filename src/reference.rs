//! The manual page and shell completions, both made from the command line's definition.

use clap::CommandFactory;
use clap_complete::Shell;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, roman};

use crate::cli::Cli;

pub fn completions(shell: Shell) -> anyhow::Result<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "pvrdmad", &mut script);
    Ok(String::from_utf8(script)?)
}

/// One page, with a part for each subcommand.
pub fn manual() -> anyhow::Result<String> {
    let mut program = Cli::command().disable_help_subcommand(true);
    program.build();
    let (man, mut page) = (Man::new(program.clone()), Vec::new());
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;
    man.render_description_section(&mut page)?;
    man.render_options_section(&mut page)?;
    let mut page = String::from_utf8(page)? + ".SH COMMANDS\n";
    for command in program.get_subcommands().filter(|c| !c.is_hide_set()) {
        let about = command.get_long_about().or(command.get_about());
        let mut heading = Roff::new();
        heading.control("SS", [command.get_name()]);
        heading.text([roman(about.cloned().unwrap_or_default().to_string())]);
        page += &heading.to_roff();
        let (man, mut sections) = (Man::new(command.clone()), Vec::new());
        man.render_synopsis_section(&mut sections)?;
        man.render_options_section(&mut sections)?;
        // They stand under the subcommand's heading, not under their own.
        for line in String::from_utf8(sections)?.lines() {
            page.extend([if line.starts_with(".SH") { ".PP" } else { line }, "\n"]);
        }
    }
    Ok(page)
}
