//! The `weightpack` command, as a function, so that the Python package can offer it too.

mod arguments;
mod commands;
mod console;
mod messages;
mod modes;
mod units;

use std::ffi::OsString;
use std::io::Write;

use arguments::{Arguments, Command};
use clap::{CommandFactory, Parser};
use console::complain;
pub use messages::print_notices;
use weightpack::Result;

/// Runs a command line, whose first word is the program's name, and returns the exit status. From then on, the
/// process's interrupt and termination signals are the command's.
pub fn run(args: impl IntoIterator<Item = OsString>) -> u8 {
    let arguments = match Arguments::try_parse_from(arguments::respell_zstd_flags(args.into_iter().collect()))
    {
        Ok(arguments) => arguments,
        Err(refusal) => {
            let refusal = messages::without_secrets(refusal);
            let _ = refusal.print();
            return refusal.exit_code() as u8;
        }
    };
    print_notices();
    dispatch(arguments.command).unwrap_or_else(|error| complain(&error))
}

fn dispatch(command: Command) -> Result<u8> {
    match command {
        Command::Compress(arguments) if arguments.in_place => commands::in_place::compress(&arguments)?,
        Command::Decompress(arguments) if arguments.in_place => commands::in_place::decompress(&arguments)?,
        Command::Compress(arguments) => commands::files::compress(&arguments)?,
        Command::Decompress(arguments) => commands::files::decompress(&arguments)?,
        Command::Verify(arguments) => commands::files::verify(&arguments)?,
        Command::Info(arguments) => commands::info::run(&arguments)?,
        Command::Diff(arguments) => return Ok(commands::diff::run(&arguments)),
        Command::Convert(arguments) => commands::files::convert(&arguments)?,
        Command::Bench(arguments) => commands::bench::run(&arguments)?,
        Command::Zstd(arguments) => return Ok(commands::zstd::run(&arguments)),
        Command::Conformance(arguments) => return commands::conformance::run(&arguments),
        Command::Run { program } => return commands::run::run(&program),
        Command::Cache(command) => return commands::cache::run(&command),
        Command::Mount(arguments) => commands::mount::run(&arguments)?,
        Command::Doctor(common) => commands::doctor::run(&common)?,
        Command::Completions { shell } => {
            // The generator would panic on a closed pipe.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "weightpack", &mut script);
            std::io::stdout().write_all(&script)?;
        }
    }
    Ok(0)
}
