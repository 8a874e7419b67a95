//! `sockwatch explain`

use anyhow::ensure;

use super::common;
use crate::{
    report::explain,
    verdict::{Cause, Status},
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Such as fd_leak/close_wait, or fd_leak for all its causes; with none, list them
    #[arg(value_name = "VERDICT[/CAUSE]")]
    finding: Option<String>,
    /// Print every entry
    #[arg(long, conflicts_with = "finding")]
    all: bool,
    /// The form of the entries
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Markdown,
}

pub fn run(arguments: Arguments) -> anyhow::Result<Status> {
    let id = arguments.finding.map(|id| id.to_lowercase().replace('-', "_"));
    let causes: Vec<_> =
        Cause::all().filter(|cause| id.as_ref().is_none_or(|id| cause.is_called(id) || cause.name() == id)).collect();
    ensure!(!causes.is_empty(), "there is no finding \"{}\"; `sockwatch explain` lists them", id.unwrap_or_default());
    common::print(&match arguments.format {
        Format::Text if id.is_none() && !arguments.all => explain::index(common::width()),
        Format::Text => explain::text(&causes, common::width()),
        Format::Markdown => explain::markdown(&causes),
    })?;
    Ok(Status::Ok)
}
