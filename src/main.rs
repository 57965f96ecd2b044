fn main() -> std::process::ExitCode {
    rrmaj::run_command_line()
}
