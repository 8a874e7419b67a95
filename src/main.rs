fn main() -> std::process::ExitCode {
    sockwatch::run()
}
