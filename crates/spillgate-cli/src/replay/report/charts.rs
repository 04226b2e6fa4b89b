//! Charts as markup. Shapes are SVG that stretches with the page, and every label is HTML.

use std::fmt::Write;

use super::table::Html;
use crate::replay::gauges::{Axis, Series};
use crate::replay::study::round_span;
use crate::words::{SECOND, instant, number, plural};

const DAY: u64 = 86_400 * SECOND;
/// The height of a strip, in its own units.
const HEIGHT: f64 = 100.0;
const LEGEND: &str = "<p class=legend><i class=passed></i>allowed <i class=rejected></i>rejected \
                      <i class=offered></i>offered, allowed later</p>";

/// One line of a chart of traffic over time.
pub struct Strip<'a> {
    pub name: &'a str,
    pub series: &'a Series,
    /// Shown to the right: a figure, and what it means.
    pub figure: String,
    pub caption: String,
    pub is_alarming: bool,
}

/// Strips on one scale, above one axis. There is a gridline at each multiple of `grid`.
pub fn strips(strips: &[Strip<'_>], axis: Axis, grid: Option<u64>) -> String {
    let grid = grid.unwrap_or_else(|| round_span((axis.end() - axis.start) / 8));
    let gridlines = (axis.start.next_multiple_of(grid)..axis.end()).step_by(grid as usize);
    let steps_to = |time: u64| (time - axis.start) as f64 / axis.step as f64;
    let top = (strips.iter()).fold(1, |top, strip| strip.series.highest().max(top));

    let mut html = format!("{LEGEND}<div class=strips>");
    let line = |time| format!("M{:.2} 0V{HEIGHT}", steps_to(time));
    let lines = String::from_iter(gridlines.clone().map(line));
    // Only the first strip shows it.
    let mut scale = format!("<i>{}</i>", number(top));
    for strip in strips {
        _ = write!(
            html,
            "\n<b>{name}</b><div class=plot>{scale}<svg viewBox='0 0 {steps} {HEIGHT}' preserveAspectRatio=none \
             role=img aria-label='{name}: {figure} {caption}'><path class=grid d='{lines}'/>{bars}</svg></div>\
             <p{alarm}><strong>{figure}</strong> {caption}</p>",
            name = Html(strip.name),
            scale = std::mem::take(&mut scale),
            figure = strip.figure,
            caption = strip.caption,
            steps = axis.steps,
            bars = bars(strip.series, top),
            alarm = if strip.is_alarming {
                " class=alarm"
            } else {
                ""
            },
        );
    }
    html += "<div class=axis>";
    for time in gridlines {
        let left = 100.0 * steps_to(time) / axis.steps as f64;
        let label = clock(time, grid, axis);
        _ = write!(html, "<span style='left:{left:.2}%'>{label}</span>");
    }
    html + "</div></div>\n"
}

/// What was offered lies behind. What passed stands in front, with what was rejected on top of it.
fn bars(series: &Series, top: u64) -> String {
    let height = |amount: u64| match amount {
        0 => 0.0,
        _ => (HEIGHT * amount as f64 / top as f64).max(2.0),
    };
    let bar = |step: usize, floor: u64, amount: u64| match amount {
        0 => String::new(),
        _ => format!(
            "M{step}.1 {:.1}h.8v-{:.1}h-.8z",
            HEIGHT - height(floor),
            height(amount)
        ),
    };
    let [mut behind, mut front, mut on_top, mut tips] = [const { String::new() }; 4];
    let axis = series.axis;
    for step in 0..axis.steps {
        let amounts = [&series.offered, &series.passed, &series.rejected].map(|it| it[step]);
        let [offered, passed, rejected] = amounts;
        behind += &bar(step, 0, offered);
        front += &bar(step, 0, passed);
        on_top += &bar(step, passed, rejected);
        if amounts != [0; 3] {
            let time = clock(axis.start + step as u64 * axis.step, axis.step, axis);
            let [offered, passed, rejected] = amounts.map(number);
            _ = write!(
                tips,
                "<rect x={step} width=1 height={HEIGHT}><title>{time}: {offered} offered, {passed} allowed, \
                 {rejected} rejected</title></rect>"
            );
        }
    }
    format!(
        "<path class=offered d='{behind}'/><path class=passed d='{front}'/><path class=rejected d='{on_top}'/>{tips}"
    )
}

/// A time of day, or a date, with no more parts than it takes to tell multiples of `step` apart.
fn clock(time: u64, step: u64, axis: Axis) -> String {
    let format = match step {
        _ if step.is_multiple_of(DAY) => "%Y-%m-%d",
        _ if axis.end() - axis.start > DAY => "%b %d %H:%M",
        _ if step.is_multiple_of(60 * SECOND) => "%H:%M",
        _ if step.is_multiple_of(SECOND) => "%H:%M:%S",
        _ => "%H:%M:%S%.3f",
    };
    instant(time).strftime(format).to_string()
}

/// How many clients peaked at each rate. Bins widen by a constant factor, and one ends at `limit`.
pub fn spread(peaks: &[u64], limit: u64, limit_in_words: &str) -> String {
    const BINS: f64 = 16.0;
    let pivot = limit.max(1) as f64;
    let rates = peaks.iter().map(|&peak| peak as f64);
    let lowest = rates.clone().fold(pivot / 4.0, f64::min).max(1.0);
    let highest = rates.fold(pivot * 2.0, f64::max);
    let factor = (highest / lowest).powf(1.0 / BINS);
    let powers = (lowest / pivot).log(factor).floor() as i32
        ..=(highest / pivot).log(factor).floor() as i32 + 1;
    let mut tops: Vec<u64> = powers
        .map(|power| (pivot * factor.powi(power)).round().max(1.0) as u64)
        .collect();
    tops.extend([limit, highest as u64]);
    tops.sort_unstable();
    tops.dedup();
    tops.retain(|&top| top <= highest as u64);
    let mut counts = vec![0u64; tops.len()];
    for peak in peaks {
        counts[tops.partition_point(|top| top < peak).min(tops.len() - 1)] += 1;
    }

    let tallest = (counts.iter().copied().fold(1, u64::max) as f64).sqrt();
    let mut html = String::from("<div class=scroll><div class=spread>");
    for (&top, &count) in tops.iter().zip(&counts) {
        _ = write!(
            html,
            "<div{class} title='{clients} peaked at up to {top}'><small>{count}</small>\
             <i style='height:{height:.1}%'></i><span>{top}</span></div>",
            class = if top > limit { " class=over" } else { "" },
            clients = plural(count, "client"),
            top = number(top),
            count = match count {
                0 => String::new(),
                _ => number(count),
            },
            height = 84.0 * (count as f64).sqrt() / tallest,
        );
        if top == limit {
            _ = write!(html, "<em><b>limit {}</b></em>", Html(limit_in_words));
        }
    }
    html + "</div></div>\n"
}
