//! One line for each event, on standard error. The journal adds the time, and reads `<4>` as a priority.

use std::{fmt::Arguments, io::Write};

use crate::sample::Name;

fn write(priority: u8, message: Arguments) {
    let prefix = if std::env::var_os("JOURNAL_STREAM").is_some() { format!("<{priority}>") } else { String::new() };
    // A full disk or a closed pipe behind the log must not stop the agent.
    std::io::stderr().write_all(format!("{prefix}{}\n", Name::from(message.to_string())).as_bytes()).ok();
}

pub fn error(message: Arguments) {
    write(3, message);
}

pub fn warning(message: Arguments) {
    write(4, message);
}

pub fn info(message: Arguments) {
    write(6, message);
}
