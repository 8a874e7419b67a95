//! Times as Grafana and spreadsheets spell them. Only the intervals matter, so a time without a zone is read as UTC.

use anyhow::bail;
use jiff::{Timestamp, civil::DateTime, fmt::strtime, tz::Offset};

const DAY: f64 = 86_400.0;

/// Seconds, if the day comes before the month and if it comes after. For most spellings both are the same.
#[derive(Clone, Copy, Debug)]
pub struct Readings([Option<f64>; 2]);

fn seconds(time: Timestamp) -> f64 {
    time.as_duration().as_secs_f64()
}

fn civil(time: DateTime) -> Option<f64> {
    Offset::UTC.to_timestamp(time).ok().map(seconds)
}

pub fn read(cell: &str) -> Option<Readings> {
    let cell = cell.trim().trim_end_matches(" UTC");
    let number = || match cell.replace(',', ".").parse().ok()? {
        // A spreadsheet's days since 1900.
        days @ 30_000.0..80_000.0 => Some(((days - 25_569.0) * DAY).round()),
        unix @ 1e8..1e19 => [1.0, 1e3, 1e6, 1e9].into_iter().map(|unit| unix / unit).find(|seconds| *seconds < 1e10),
        _ => None::<f64>,
    };
    let certain = number().or_else(|| cell.parse().ok().map(seconds)).or_else(|| civil(cell.parse().ok()?));
    if certain.is_some() {
        return Some(Readings([certain; 2]));
    }
    let cell = cell.replace([',', '\u{202f}', '\u{a0}'], " ");
    let mut words: Vec<_> = cell.split_whitespace().collect();
    let time_of_day =
        words.split_off(words.iter().position(|word| word.contains(':')).unwrap_or(words.len())).join(" ");
    let time = match time_of_day.as_str() {
        "" => jiff::civil::Time::midnight(),
        text => ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S %p", "%I:%M %p"]
            .iter()
            .find_map(|format| strtime::parse(format, text).ok()?.to_time().ok())?,
    };
    let date = words.join(" ").replace(['/', '.', '-'], " ");
    let parse = |formats: &[&str]| {
        let dates = formats.iter().filter_map(|format| strtime::parse(format, &date).ok()?.to_date().ok());
        civil(dates.into_iter().find(|date| date.year() >= 1970)?.to_datetime(time))
    };
    let by_name_or_year =
        parse(&["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%a %b %d %Y", "%a %d %b %Y"]);
    let readings = by_name_or_year
        .map_or_else(|| [parse(&["%d %m %Y", "%d %m %y"]), parse(&["%m %d %Y", "%m %d %y"])], |time| [Some(time); 2]);
    readings.iter().any(Option::is_some).then_some(Readings(readings))
}

/// Picks the order of day and month under which the rows run on without a jump.
pub fn settle(readings: &[Readings]) -> anyhow::Result<Vec<f64>> {
    let [day_first, month_first] =
        [0, 1].map(|order| readings.iter().map(|it| it.0[order]).collect::<Option<Vec<f64>>>());
    let (day_first, month_first) = match (day_first, month_first) {
        (Some(day_first), Some(month_first)) => (day_first, month_first),
        (Some(only), None) | (None, Some(only)) => return Ok(only),
        (None, None) => bail!("some dates have the day first, and some the month; write them as 2026-03-04"),
    };
    let gaps = |times: &[f64]| times.windows(2).map(|pair| (pair[1] - pair[0]).abs()).collect::<Vec<_>>();
    let (by_day, by_month) = (gaps(&day_first), gaps(&month_first));
    let longest = |gaps: &[f64]| gaps.iter().copied().fold(0.0, f64::max);
    if by_day == by_month {
        return Ok(day_first);
    }
    let (times, gaps) =
        if longest(&by_day) < longest(&by_month) { (day_first, by_day) } else { (month_first, by_month) };
    if gaps.iter().all(|gap| *gap >= DAY) {
        bail!("in dates such as 01/02/2026, the day or the month may come first; write them as 2026-02-01");
    }
    Ok(times)
}
