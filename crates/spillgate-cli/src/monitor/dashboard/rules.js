// Each rule's rates, worked out from the totals of one look and the next.

/** @import { Rule, Status } from "./api.js" */
import { about, fill, find, make, number, part, rate, say, shape } from "./view.js";

/**
 * @typedef {Record<"admitted" | "rejected" | "shadow", number>} Amounts
 * @typedef {{ time: number } & Amounts} Point
 * @typedef {{ rule: Rule, points: Point[] }} Trace
 */

const CHART_SECONDS = 60;
/** The figures are averages over this many looks, so that they can be read. */
const STEADYING_LOOKS = 3;
const MOST_SHOWN = 20;

const filter = find("filter", HTMLInputElement);
filter.addEventListener("input", draw);

/** @type {Map<string, Trace>} */
let traces = new Map();
let now = 0;

/** @param {Status} status */
export function showRules({ rules, uptime }) {
  const hasRestarted = uptime < now;
  const before = hasRestarted ? new Map() : traces;
  traces = new Map(rules.map((rule) => [rule.name, extended(before.get(rule.name), rule, uptime)]));
  now = uptime;

  const all = [...traces.values()];
  for (const kind of /** @type {const} */ (["admitted", "rejected"])) {
    say(part(kind), rate(sum(all.map((trace) => recent(trace, kind)))));
    const total = sum(all.map(({ rule }) => totals(rule)[kind]));
    say(part(`${kind}-total`), `${number(total)} in all`);
  }
  draw();
}

/** @param {Rule} rule @returns {Amounts} */
const totals = ({ counts }) => ({
  admitted: counts.allowed + counts.exempt,
  rejected: counts.rejected,
  shadow: counts.shadow_rejected,
});

/** @param {number[]} amounts */
const sum = (amounts) => amounts.reduce((total, amount) => total + amount, 0);

/** @param {Trace | undefined} trace @param {Rule} rule @param {number} time @returns {Trace} */
function extended(trace, rule, time) {
  if (!trace) {
    return { rule, points: [] };
  }
  const [after, before] = [totals(rule), totals(trace.rule)];
  /** A rule that was removed and put back counts from 0. @param {keyof Amounts} kind */
  const each = (kind) => Math.max(after[kind] - before[kind], 0) / (time - now);
  const point = { time, admitted: each("admitted"), rejected: each("rejected"), shadow: each("shadow") };
  return { rule, points: [...trace.points.filter((old) => old.time >= time - CHART_SECONDS), point] };
}

/** @param {Trace} trace @param {keyof Amounts} kind */
function recent({ points }, kind) {
  const last = points.slice(-STEADYING_LOOKS);
  return sum(last.map((point) => point[kind])) / Math.max(last.length, 1);
}

function draw() {
  const wanted = filter.value.trim().toLowerCase();
  const found = [...traces.values()].filter(({ rule }) => rule.name.toLowerCase().includes(wanted));
  const hasMore = found.length > MOST_SHOWN;
  const shown = hasMore ? busiest(found) : found;
  filter.hidden = traces.size <= MOST_SHOWN && !wanted;
  fill(part("rules"), shown.map(row));
  say(part("more-rules"), hasMore ? `The ${MOST_SHOWN} busiest of ${number(found.length)} rules.` : "");
}

/** @param {Trace[]} all */
function busiest(all) {
  const weighed = all.map((trace) => ({
    trace,
    lately: sum(trace.points.map((point) => point.admitted + point.rejected + point.shadow)),
    ever: sum(Object.values(totals(trace.rule))),
  }));
  weighed.sort((a, b) => b.lately - a.lately || b.ever - a.ever);
  return weighed.slice(0, MOST_SHOWN).map(({ trace }) => trace);
}

/** @param {Trace} trace */
function row(trace) {
  const { name, policy, counts } = trace.rule;
  const title = make("div", "", make("b", "", name));
  const isShadow = policy?.shadow || (counts.shadow_rejected > 0 && counts.rejected === 0);
  if (isShadow) {
    title.append(make("span", "pill shadow", "shadow"));
  }
  if (policy) {
    const key = policy.key.length > 0 ? `per ${policy.key.join(" and ")}` : "shared by all";
    title.append(make("p", "faint", `${policy.limits.join(" and ")} · ${key}`));
  }
  /** @type {(keyof Amounts)[]} */
  const kinds = ["admitted", isShadow ? "shadow" : "rejected"];
  const figures = kinds.map((kind) => {
    const total = make("p", "faint", `${about(totals(trace.rule)[kind])} in all`);
    const figure = make("div", `rate ${kind}`, rate(recent(trace, kind)), total);
    figure.title = kind === "shadow" ? "would reject" : kind;
    return figure;
  });
  return make("li", "rule", title, chart(trace.points, kinds), ...figures);
}

/** @param {Point[]} points @param {(keyof Amounts)[]} kinds */
function chart(points, kinds) {
  const peak = Math.max(1, ...points.flatMap((point) => kinds.map((kind) => point[kind])));
  const svg = shape("svg", {
    class: "chart",
    viewBox: `${-CHART_SECONDS} -1.05 ${CHART_SECONDS} 1.05`,
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": `The last minute, up to ${rate(peak)}`,
  });
  for (const kind of kinds.filter((kind) => points.some((point) => point[kind] > 0))) {
    const line = points.map((point) => `${point.time - now},${-point[kind] / peak}`).join(" ");
    const area = `${(points[0]?.time ?? now) - now},0 ${line} 0,0`;
    svg.append(
      shape("polygon", { class: kind, points: area }),
      shape("polyline", { class: kind, points: line }),
    );
  }
  return svg;
}
