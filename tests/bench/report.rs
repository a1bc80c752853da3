//! The tables that the benchmark prints.

use std::sync::Mutex;

use crate::load::Round;

const ROUNDS: usize = 9;

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    percentile(values, 50)
}

fn percentile(values: impl Iterator<Item = f64>, percent: usize) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    values[values.len() * percent / 100]
}

/// In microseconds.
pub fn latency(rounds: &[Round], percent: usize) -> f64 {
    percentile(rounds.iter().flat_map(|round| &round.latencies).map(|time| time.as_secs_f64() * 1e6), percent)
}

fn cpu(rounds: &[Round]) -> f64 {
    median(rounds.iter().map(|round| round.cpu))
}

pub fn is_wanted(name: &str) -> bool {
    std::env::args()
        .skip(1)
        .find(|argument| !argument.starts_with('-'))
        .is_none_or(|part| name.contains(&part))
}

/// Starts a new table if the last row had other columns.
pub fn row(columns: &'static str, cells: &str) {
    static LAST: Mutex<&str> = Mutex::new("");
    if std::mem::replace(&mut *LAST.lock().unwrap(), columns) != columns {
        println!("\n| {columns} |\n{}|", "|---".repeat(columns.split('|').count()));
    }
    println!("| {cells} |");
}

fn speed(rounds: &[Round]) -> String {
    let per_second = median(rounds.iter().map(|round| round.per_second));
    format!("{per_second:.0} | {:.0} / {:.0}", latency(rounds, 50), latency(rounds, 99))
}

/// In turns, so that both meet the same machine.
pub fn compare(
    name: &str,
    mut gate: impl FnMut() -> Round,
    rival_name: &str,
    mut rival: impl FnMut() -> Round,
) {
    if is_wanted(name) {
        let (ours, theirs): (Vec<_>, Vec<_>) = (0..ROUNDS).map(|_| (gate(), rival())).unzip();
        let ratio = median(ours.iter().zip(&theirs).map(|(ours, theirs)| ours.cpu / theirs.cpu));
        row(
            "Work | Gate, µs CPU | Rival, µs CPU | Ratio | Calls/s | p50 / p99, µs | Rival's p50, µs",
            &format!(
                "{name} | {:.0} | {rival_name} {:.0} | {ratio:.2} | {} | {:.0}",
                cpu(&ours),
                cpu(&theirs),
                speed(&ours),
                latency(&theirs, 50)
            ),
        );
    }
}

/// For work that no rival does.
pub fn alone(name: &str, mut gate: impl FnMut() -> Round) {
    if is_wanted(name) {
        let rounds: Vec<_> = (0..ROUNDS).map(|_| gate()).collect();
        row(
            "Work | Gate, µs CPU | Calls/s | p50 / p99, µs",
            &format!("{name} | {:.0} | {}", cpu(&rounds), speed(&rounds)),
        );
    }
}
