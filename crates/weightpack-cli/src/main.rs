//! The `weightpack` command.

fn main() -> std::process::ExitCode {
    weightpack_cli::run(std::env::args_os()).into()
}
