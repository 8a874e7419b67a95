//! sockwatch tells why a Linux service runs out of file descriptors or ephemeral ports.
//!
//! The product is the `sockwatch` command, and [`run`] is this library's whole interface.

#[cfg(not(target_os = "linux"))]
compile_error!("sockwatch reads /proc and sock_diag, so it builds only for Linux");

mod agent;
mod capture;
mod cli;
mod collect;
mod history;
mod import;
mod loan;
mod observer;
mod outlook;
mod ports;
mod report;
mod rules;
mod runbook;
mod sample;
mod settings;
mod steady;
mod store;
mod survey;
mod top;
mod trend;
mod verdict;
mod words;

pub use cli::run;
