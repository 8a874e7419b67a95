//! Grafana's CSV exports, also after a spreadsheet has had them: a column for each series, or a row for each value.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, bail, ensure};
use csv::{ReaderBuilder, StringRecord, Trim};
use rustc_hash::FxHashMap;

use super::{
    Imported, MAX_SERIES,
    numbers::{self, Notation},
    point,
    times::{self, Readings},
};
use crate::sample::Name;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// Titles, `sep=` lines and the heading come within this many rows.
const MAX_ROWS_BEFORE_DATA: usize = 30;

/// Where things are in the file.
struct Layout {
    delimiter: u8,
    first_line: u64,
    headings: Vec<String>,
    /// One column, or a date and a time of day.
    time: std::ops::Range<usize>,
    /// In the long form, the column that names each row's series.
    series: Option<usize>,
}

/// What a column holds. One without a single number is the user's remarks, and no series.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Content {
    Nothing,
    Remarks,
    Counts,
}

impl Content {
    fn of(cell: &str) -> Self {
        match numbers::read(cell, Notation::Point).or_else(|| numbers::read(cell, Notation::Comma)) {
            Some(count) if count.is_nan() => Self::Nothing,
            // Such as "12 fds", which must be refused rather than passed over.
            None if !cell.starts_with(|c: char| c.is_numeric()) => Self::Remarks,
            _ => Self::Counts,
        }
    }
}

fn rows(text: &str, delimiter: u8) -> impl Iterator<Item = csv::Result<(u64, StringRecord)>> {
    let reader = ReaderBuilder::new()
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true)
        .trim(Trim::All)
        .from_reader(text.as_bytes());
    let (mut line, mut counted) = (1, 0);
    // The reader's own line numbers lag behind empty lines and CRLF.
    let numbered = reader.into_records().map(move |row| {
        let row = row?;
        let start = row.position().map_or(0, |position| position.byte() as usize);
        let start = start + text.as_bytes()[start..].iter().take_while(|byte| b"\r\n".contains(byte)).count();
        let ends_a_line = |at: &usize| {
            matches!(text.as_bytes()[*at..], [b'\n' | b'\r', ..]) && !text.as_bytes()[*at..].starts_with(b"\r\n")
        };
        line += (counted..start).filter(ends_a_line).count() as u64;
        counted = start;
        Ok((line, row))
    });
    let is_blank = |row: &StringRecord| row.iter().all(str::is_empty) || row[0].starts_with('#');
    numbered.filter(move |row| !row.as_ref().is_ok_and(|(_, row)| is_blank(row)))
}

fn is_named(heading: &str, names: &[&str]) -> bool {
    names.iter().any(|name| heading.eq_ignore_ascii_case(name))
}

fn time_column(heading: &StringRecord) -> Option<usize> {
    heading.iter().position(|cell| is_named(cell, &["time", "timestamp", "date", "datetime"]))
}

fn find_layout(text: &str, delimiter: u8) -> Option<Layout> {
    let head: Vec<_> = rows(text, delimiter).take(MAX_ROWS_BEFORE_DATA).map_while(Result::ok).collect();
    let candidate = |at: usize| {
        let (first_line, row) = &head[at];
        // A row of units may stand between the heading and the data.
        let mut above = head[..at].iter().rev().take(2).map(|(_, row)| row).filter(|row| row.len() > 1);
        let heading = above.clone().find(|heading| time_column(heading).is_some()).or(above.next());
        let named = heading.and_then(time_column);
        let column = named.or_else(|| row.iter().position(|cell| !cell.is_empty()))?;
        times::read(row.get(column)?).filter(|_| row.len() > 1)?;
        let has_time_of_day = row
            .get(column + 1)
            .is_some_and(|next| next.contains(':') && times::read(&format!("{} {next}", &row[column])).is_some());
        let headings: Vec<_> = heading.map_or_else(
            || (1..=row.len()).map(|n| format!("column {n}")).collect(),
            |it| it.iter().map(String::from).collect(),
        );
        let is_text =
            |column: &usize| row.get(*column).is_some_and(|cell| numbers::read(cell, Notation::Point).is_none());
        let series = headings.iter().position(|heading| is_named(heading, &["series", "metric", "name", "instance"]));
        let series =
            series.filter(|column| is_text(column) || headings.iter().any(|heading| is_named(heading, &["value"])));
        let layout = Layout {
            delimiter,
            first_line: *first_line,
            headings,
            time: column..column + 1 + usize::from(has_time_of_day),
            series,
        };
        Some((named.is_some(), layout))
    };
    // A title row may hold a date too, so a row under a heading that names the time comes first.
    let mut candidates = (0..head.len()).filter_map(candidate);
    candidates
        .clone()
        .find(|(is_under_a_heading, _)| *is_under_a_heading)
        .or(candidates.next())
        .map(|(_, layout)| layout)
}

pub fn parse(text: &str) -> anyhow::Result<Vec<Imported>> {
    let layouts = DELIMITERS.into_iter().filter_map(|delimiter| find_layout(text, delimiter));
    let layout = layouts.min_by_key(|layout| (layout.headings[0] == "column 1", layout.first_line));
    let layout = layout
        .context("no row has a time and a value; expected a Prometheus range-query reply or a Grafana CSV export")?;
    ensure!(layout.headings.len() <= MAX_SERIES, "line {} has more than {MAX_SERIES} columns", layout.first_line);
    let data =
        || rows(text, layout.delimiter).filter(|row| row.as_ref().map_or(true, |(line, _)| *line >= layout.first_line));
    // pandas and R write their row numbers first, under an empty heading.
    let is_row_number = |column: usize| column == 0 && layout.headings[0].is_empty();
    let is_value =
        |column: usize| !layout.time.contains(&column) && Some(column) != layout.series && !is_row_number(column);

    // How dates and numbers are spelt shows only over the whole file.
    let mut readings: Vec<Readings> = Vec::new();
    let mut clues = numbers::Clues::default();
    let mut contents = vec![Content::Nothing; layout.headings.len()];
    for row in data() {
        let (line, row) = row?;
        let time = layout.time.clone().filter_map(|column| row.get(column)).collect::<Vec<_>>().join(" ");
        readings.push(
            times::read(&time).ok_or_else(|| anyhow!("line {line}: \"{:.40}\" is not a time", Name::from(time)))?,
        );
        if row.iter().skip(layout.headings.len()).any(|cell| !cell.is_empty()) {
            bail!("line {line} has more values than there are headings; numbers with a comma need quotes");
        }
        for (column, (cell, content)) in
            row.iter().zip(&mut contents).enumerate().filter(|(column, _)| is_value(*column))
        {
            if *content != Content::Counts {
                *content = Content::of(cell).max(*content);
            }
            if *content == Content::Counts {
                clues.add(cell, line, column);
            }
        }
    }
    let is_value = |column: usize| is_value(column) && contents[column] != Content::Remarks;
    let times = times::settle(&readings)?;
    let notation = clues.notation(layout.delimiter)?;

    let mut all = Vec::new();
    let mut positions = FxHashMap::default();
    let mut position_of = |all: &mut Vec<Imported>, name: &str, column: usize| {
        *positions.entry((name.to_owned(), column)).or_insert_with(|| {
            let heading = &layout.headings[column];
            let mut labels = labels(if name.is_empty() { heading } else { name });
            labels.extend(
                (!name.is_empty() && !is_named(heading, &["value"]))
                    .then(|| ("column".into(), heading.as_str().into())),
            );
            all.push(Imported { labels, points: Vec::new() });
            all.len() - 1
        })
    };
    for (row, at) in data().zip(times) {
        let (line, row) = row?;
        let name = layout.series.and_then(|column| row.get(column)).unwrap_or_default();
        for (column, cell) in row.iter().enumerate().take(layout.headings.len()).filter(|(column, _)| is_value(*column))
        {
            if cell.is_empty() && layout.headings[column].is_empty() {
                continue;
            }
            let count =
                numbers::read(cell, notation).ok_or_else(|| format!("\"{:.40}\" is not a number", Name::from(cell)));
            let point = count
                .and_then(|count| point(at, count))
                .map_err(|why| anyhow!("line {line}, column {}: {why}", column + 1))?;
            let position = position_of(&mut all, name, column);
            all[position].points.extend(point);
        }
        ensure!(all.len() <= MAX_SERIES, "line {line}: more than {MAX_SERIES} series");
    }
    ensure!(!all.is_empty(), "no column holds values");
    Ok(all)
}

/// Splits `name{key="value", ...}`; any other heading becomes the label `series`.
fn labels(heading: &str) -> BTreeMap<Name, Name> {
    let split = || {
        let (name, rest) = heading.strip_suffix("\"}")?.split_once('{')?;
        let pair = |pair: &str| pair.split_once("=\"").map(|(key, value)| (key.trim().into(), value.into()));
        let name = (!name.is_empty()).then(|| Some(("__name__".into(), name.trim().into())));
        rest.split("\",").map(pair).chain(name).collect::<Option<BTreeMap<_, _>>>()
    };
    split().unwrap_or_else(|| [("series".into(), heading.into())].into())
}
