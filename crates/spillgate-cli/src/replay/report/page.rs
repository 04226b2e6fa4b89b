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

pub fn page(study: &Study<'_>, summary: &Summary, subjects: &[Subject]) -> String {
    let (rows, log) = (study.rows(), &summary.log);
    let tried = match study.plan.is_by_algorithm {
        true => without_algorithm(&rows[0].limits[0].to_string()),
        false => "this policy".to_owned(),
    };
    let title = format!("What {tried} would have done");
    // Whoever is sent the page has no use for the sender's directories.
    let names = (log.files.iter()).filter_map(|path| path.rsplit(['/', '\\']).next());
    let files = excerpt(Vec::from_iter(names).join(", ").as_bytes(), 120);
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

    let mut close_ups = subjects.iter().map(|it| close_up(study, &rows, it));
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
    let whole = study.trials[0].whole.iter().map(|it| ("all requests", it));
    let tallies = whole.chain(rows.iter().map(|row| (row.name.as_str(), row.tally)));
    let strips = Vec::from_iter(tallies.filter_map(overview_strip));
    let Some(axis) = strips.first().map(|strip| strip.series.axis) else {
        return String::new();
    };
    let lead = format!(
        "Requests from all clients, offered against allowed. Each bar is {}.",
        span(axis.step)
    );
    section("All traffic", &lead, &charts::strips(&strips, axis, None))
}

fn overview_strip<'a>((name, tally): (&'a str, &'a Tally)) -> Option<Strip<'a>> {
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
    let rows = rows.iter().filter(|row| row.rule == subject.rule);
    for row in rows.clone() {
        let close_ups = row.tally.close_ups.iter();
        for own in close_ups.filter(|own| own.subject.client == subject.client) {
            let times = own.most as f64 / rate.count() as f64;
            strips.push(Strip {
                name: &row.name,
                series: &own.series,
                figure: per(own.most),
                caption: match own.most > rate.count() && rate.count() > 0 {
                    true => format!("peak, {times:.2}× the limit"),
                    false => "peak".to_owned(),
                },
                is_alarming: own.most > rate.count(),
            });
        }
    }
    let peak = study.survey.rules[subject.rule].peaks[subject.limit][subject.client as usize];
    let key = (study.traffic).shown_key(study.plan.matching(), subject.rule, subject.client);
    let key = excerpt(key.as_bytes(), 60);
    let algorithms = Vec::from_iter(rows.map(|row| row.limits[subject.limit].algorithm()));
    let mut lead = format!(
        "It sent up to {} against a limit of {}. Each bar is {}.",
        per(peak.amount),
        per(rate.count()),
        span(subject.axis.step)
    );
    if algorithms.contains(&Algorithm::FixedWindow) {
        lead += " A fixed window starts afresh at each line.";
    }
    if algorithms.contains(&Algorithm::LeakyBucket) {
        lead += " A leaky bucket lets its queue out evenly.";
    }
    let chart = charts::strips(&strips, subject.axis, Some(micros(rate.period())));
    let title = format!("A busy client up close: <code>{}</code>", Html(&key));
    section(&title, &lead, &chart)
}

fn spreads(study: &Study<'_>) -> String {
    let mut html = String::new();
    let rules = study.plan.matching().rules();
    for (rule, demand) in rules.iter().zip(&study.survey.rules) {
        for (period, rate) in rule.limits().iter().map(Limit::rate).enumerate() {
            let peaks = Vec::from_iter(demand.amounts(period).filter(|&amount| amount > 0));
            if peaks.is_empty() {
                continue;
            }
            let all = peaks.len() as u64;
            let within = peaks.iter().filter(|&&peak| peak <= rate.count()).count() as u64;
            let (share, clients) = (percent(within, all), plural(all, "client"));
            let limit = per(rate.count(), rate.period());
            let name = match study.plan.is_by_algorithm {
                true => String::new(),
                false => format!("{}: ", Html(rule.name())),
            };
            html += &format!("<h3>{name}{share} of {clients} stayed within {limit}</h3>");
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
