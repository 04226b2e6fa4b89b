//! `--html`: one page, with no scripts and nothing to fetch.

use std::fmt::Write;

use spillgate::{Algorithm, Limit};

use super::charts::{self, Strip};
use super::summary::{Summary, without_algorithm};
use super::table::Html;
use crate::replay::engine::micros;
use crate::replay::study::{Row, Study};
use crate::replay::tally::{Subject, Tally};
use crate::words::{excerpt, per, percent, plural, span};

const STYLE: &str = include_str!("page.css");
const LEGEND: &str = "<p class=legend><i class=passed></i>admitted <i class=rejected></i>rejected \
                      <i class=offered></i>offered, admitted later</p>";

pub fn page(study: &Study<'_>, summary: &Summary, subjects: &[Subject]) -> String {
    let (rows, log) = (study.rows(), &summary.log);
    let title = match study.plan.is_by_algorithm {
        true => format!(
            "What {} would have done",
            without_algorithm(&rows[0].limits[0].to_string())
        ),
        false => "What this policy would have done".to_owned(),
    };
    // Whoever is sent the page has no use for the sender's directories.
    let files = log
        .files
        .iter()
        .map(|path| path.rsplit(['/', '\\']).next().unwrap_or(path));
    let files = excerpt(files.collect::<Vec<_>>().join(", ").as_bytes(), 120);
    let mut html = format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; style-src 'unsafe-inline'\">\n\
         <meta name=viewport content='width=device-width,initial-scale=1'>\n\
         <title>{title} · Spillgate</title>\n<style>\n{STYLE}</style>\n\
         <header><p class=brand>Spillgate replay · {}</p><h1>{title}</h1>\
         <p><b>{}</b> from <b>{}</b>, {}</p></header>\n<main>\n",
        Html(&files),
        plural(log.requests, "request"),
        plural(log.clients, "client"),
        log.when,
    );

    html += &format!("<section>{}", summary.results_table().for_page());
    if !study.plan.is_by_algorithm || rows.len() == 1 {
        for rule in study.plan.matching().rules() {
            _ = write!(html, "<p class=aside>{}</p>", Html(&rule.to_string()));
        }
    }
    let unread = (log.unreadable.count > 0)
        .then(|| format!("{} could not be read", plural(log.unreadable.count, "line")));
    for note in unread.iter().chain(&log.notes) {
        _ = write!(html, "<p class=note>Note: {}.</p>", Html(note));
    }
    html += "</section>\n";

    let mut close_ups = subjects
        .iter()
        .map(|subject| close_up(study, &rows, subject));
    html.extend(close_ups.next());
    html += &overview(study, &rows);
    html += &spreads(study);
    if let Some(table) = summary.hardest_hit_table() {
        let lead = "What each sent, the most that it sent in one period, and how many of its requests were rejected.";
        html += &section("Clients hit hardest", lead, &table.for_page());
    }
    html.extend(close_ups);
    html + "</main>\n<footer>Decided by Spillgate's own policy and store code, on the log's clock. Times are UTC. \
            Real clients may retry or back off when rejected; a log cannot show that.</footer>\n"
}

/// All three are markup.
fn section(title: &str, lead: &str, body: &str) -> String {
    format!("<section><h2>{title}</h2><p class=lead>{lead}</p>{body}</section>\n")
}

fn overview(study: &Study<'_>, rows: &[Row<'_>]) -> String {
    let whole = study.trials[0]
        .whole
        .iter()
        .map(|whole| ("all requests", whole));
    let tallies = whole.chain(rows.iter().map(|row| (row.name.as_str(), row.tally)));
    let strips: Vec<_> = tallies
        .filter_map(|(name, tally)| overview_strip(name, tally))
        .collect();
    let Some(axis) = strips.first().map(|strip| strip.series.axis) else {
        return String::new();
    };
    let lead = format!(
        "Requests from all clients, offered against admitted. Each bar is {}.",
        span(axis.step)
    );
    section(
        "All traffic",
        &lead,
        &(LEGEND.to_owned() + &charts::strips(&strips, axis, None)),
    )
}

fn overview_strip<'a>(name: &'a str, tally: &'a Tally) -> Option<Strip<'a>> {
    Some(Strip {
        name,
        series: tally.overview.as_ref()?,
        figure: percent(tally.rejected, tally.offered),
        caption: "rejected".to_owned(),
        is_alarming: false,
    })
}

fn close_up(study: &Study<'_>, rows: &[Row<'_>], subject: &Subject) -> String {
    let rule = &study.plan.matching().rules()[subject.rule];
    let rate = rule.limits()[subject.limit].rate();
    let (per, mut strips) = (|amount| per(amount, rate.period()), Vec::new());
    for row in rows.iter().filter(|row| row.rule == subject.rule) {
        for own in row
            .tally
            .close_ups
            .iter()
            .filter(|own| own.subject.client == subject.client)
        {
            strips.push(Strip {
                name: &row.name,
                series: &own.series,
                figure: per(own.most),
                caption: match own.most > rate.count() && rate.count() > 0 {
                    true => format!(
                        "peak, {:.2}× the limit",
                        own.most as f64 / rate.count() as f64
                    ),
                    false => "peak".to_owned(),
                },
                is_alarming: own.most > rate.count(),
            });
        }
    }
    let peak = study.survey.rules[subject.rule].peaks[subject.limit][subject.client as usize];
    let key = (study.traffic).shown_key(study.plan.matching(), subject.rule, subject.client);
    let key = excerpt(key.as_bytes(), 60);
    let uses = |algorithm| {
        rows.iter().any(|row| {
            row.rule == subject.rule && row.limits[subject.limit].algorithm() == algorithm
        })
    };
    let mut lead = format!(
        "It sent up to {} against a limit of {}. Each bar is {}.",
        per(peak.amount),
        per(rate.count()),
        span(subject.axis.step)
    );
    if uses(Algorithm::FixedWindow) {
        lead += " A fixed window starts afresh at each line.";
    }
    if uses(Algorithm::LeakyBucket) {
        lead += " A leaky bucket lets its queue out evenly.";
    }
    let chart = charts::strips(&strips, subject.axis, Some(micros(rate.period())));
    section(
        &format!("A busy client up close: <code>{}</code>", Html(&key)),
        &lead,
        &(LEGEND.to_owned() + &chart),
    )
}

fn spreads(study: &Study<'_>) -> String {
    let mut html = String::new();
    for (rule, demand) in study
        .plan
        .matching()
        .rules()
        .iter()
        .zip(&study.survey.rules)
    {
        for (rate, peaks) in rule.limits().iter().map(Limit::rate).zip(&demand.peaks) {
            let peaks: Vec<_> = peaks
                .iter()
                .map(|peak| peak.amount)
                .filter(|&amount| amount > 0)
                .collect();
            if peaks.is_empty() {
                continue;
            }
            let (all, within) = (
                peaks.len() as u64,
                peaks.iter().filter(|&&peak| peak <= rate.count()).count() as u64,
            );
            let limit = per(rate.count(), rate.period());
            let name = if study.plan.is_by_algorithm {
                String::new()
            } else {
                format!("{}: ", Html(rule.name()))
            };
            _ = write!(
                html,
                "<h3>{name}{} of {} stayed within {limit}</h3>",
                percent(within, all),
                plural(all, "client")
            );
            html += &charts::spread(&peaks, rate.count(), &limit);
        }
    }
    let lead = "Clients, by the most that each sent in any one period. A bar holds those up to the rate beneath it; \
                heights are square roots, so small bars show.";
    if html.is_empty() {
        html
    } else {
        section("How fast clients go", lead, &html)
    }
}
