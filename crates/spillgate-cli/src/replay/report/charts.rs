//! Charts as markup. Shapes are SVG that stretches with the page, and every label is HTML.

use std::fmt::Write;

use super::table::Html;
use crate::replay::gauges::{Axis, Series};
use crate::replay::study::round_span;
use crate::words::{SECOND, instant, number, plural};

const DAY: u64 = 86_400 * SECOND;
/// The height of a strip, in its own units.
const HEIGHT: f64 = 100.0;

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
    let top = strips
        .iter()
        .map(|strip| strip.series.highest())
        .max()
        .unwrap_or(0)
        .max(1);

    let mut html = String::from("<div class=strips>");
    for (
        index,
        Strip {
            name,
            series,
            figure,
            caption,
            is_alarming,
        },
    ) in strips.iter().enumerate()
    {
        let scale = if index == 0 {
            format!("<i>{}</i>", number(top))
        } else {
            String::new()
        };
        let lines: String = gridlines
            .clone()
            .map(|time| format!("M{:.2} 0V{HEIGHT}", steps_to(time)))
            .collect();
        _ = write!(
            html,
            "\n<b>{name}</b><div class=plot>{scale}<svg viewBox='0 0 {steps} {HEIGHT}' preserveAspectRatio=none \
             role=img aria-label='{name}: {figure} {caption}'><path class=grid d='{lines}'/>{bars}</svg></div>\
             <p{alarm}><strong>{figure}</strong> {caption}</p>",
            name = Html(name),
            steps = axis.steps,
            bars = bars(series, top),
            alarm = if *is_alarming { " class=alarm" } else { "" },
        );
    }
    html += "<div class=axis>";
    for time in gridlines {
        let left = 100.0 * steps_to(time) / axis.steps as f64;
        _ = write!(
            html,
            "<span style='left:{left:.2}%'>{}</span>",
            clock(time, grid, axis)
        );
    }
    html + "</div></div>\n"
}

/// What was offered lies behind. What passed stands in front, with what was rejected on top of it.
fn bars(series: &Series, top: u64) -> String {
    let height = |amount: u64| match amount {
        0 => 0.0,
        _ => (HEIGHT * amount as f64 / top as f64).max(2.0),
    };
    let [mut offered, mut passed, mut rejected, mut tips] = [const { String::new() }; 4];
    for step in 0..series.axis.steps {
        let amounts = [
            series.offered[step],
            series.passed[step],
            series.rejected[step],
        ];
        let floors = [0.0, 0.0, height(amounts[1])];
        for ((path, amount), floor) in [&mut offered, &mut passed, &mut rejected]
            .into_iter()
            .zip(amounts)
            .zip(floors)
        {
            if amount > 0 {
                _ = write!(
                    path,
                    "M{step}.1 {:.1}h.8v-{:.1}h-.8z",
                    HEIGHT - floor,
                    height(amount)
                );
            }
        }
        if amounts != [0; 3] {
            let time = clock(
                series.axis.start + step as u64 * series.axis.step,
                series.axis.step,
                series.axis,
            );
            let [offered, passed, rejected] = amounts.map(number);
            _ = write!(
                tips,
                "<rect x={step} width=1 height={HEIGHT}><title>{time}: {offered} offered, {passed} admitted, \
                 {rejected} rejected</title></rect>"
            );
        }
    }
    format!(
        "<path class=offered d='{offered}'/><path class=passed d='{passed}'/><path class=rejected d='{rejected}'/>{tips}"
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
    let lowest = peaks
        .iter()
        .min()
        .map_or(pivot, |&peak| pivot.min(peak as f64));
    let highest = peaks
        .iter()
        .max()
        .map_or(pivot, |&peak| pivot.max(peak as f64));
    let (lowest, highest) = (lowest.min(pivot / 4.0).max(1.0), highest.max(pivot * 2.0));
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

    let tallest = counts
        .iter()
        .max()
        .map_or(1.0, |&count| (count.max(1) as f64).sqrt());
    let mut html = String::from("<div class=scroll><div class=spread>");
    for (&top, &count) in tops.iter().zip(&counts) {
        _ = write!(
            html,
            "<div{class} title='{clients} peaked at up to {top}'><small>{count}</small>\
             <i style='height:{height:.1}%'></i><span>{top}</span></div>",
            class = if top > limit { " class=over" } else { "" },
            clients = plural(count, "client"),
            top = number(top),
            count = if count > 0 {
                number(count)
            } else {
                String::new()
            },
            height = 84.0 * (count as f64).sqrt() / tallest,
        );
        if top == limit {
            _ = write!(html, "<em><b>limit {}</b></em>", Html(limit_in_words));
        }
    }
    html + "</div></div>\n"
}
