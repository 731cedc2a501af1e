#pragma once

namespace lockstep::jobs {

constexpr const char* kReportStyle = R"(
:root {
  --page: #fff; --card: #f6f7f9; --rule: #dfe3e8; --text: #1b1f24; --muted: #59636e;
  --training: #2a6fdb; --validation: #c4560a; --wrong: #b42330;
}
@media screen and (prefers-color-scheme: dark) {
  :root {
    color-scheme: dark;
    --page: #111418; --card: #1a1f25; --rule: #313842; --text: #e6e9ee; --muted: #9aa4b1;
    --training: #6aa5ff; --validation: #ffa24d; --wrong: #ff8a8f;
  }
}
* { box-sizing: border-box; margin: 0; }
body {
  max-width: 72rem; margin: auto; padding: 2.5rem clamp(1rem, 4vw, 2.5rem) 4rem;
  font: 15px/1.5 system-ui, sans-serif; background: var(--page); color: var(--text); print-color-adjust: exact;
}
h1 { font-size: 1.7rem; line-height: 1.25; }
h2 { font-size: 1.15rem; margin-top: 2.5rem; }
h2, h2 + p { break-after: avoid; }
header p, h2 + p, small, dt, th, .key { color: var(--muted); }
h2 + p { margin: .1rem 0 .9rem; }
small { display: block; font-size: .85em; }
ul { margin-top: .5rem; padding-left: 1.2rem; }
bdi { overflow-wrap: anywhere; }
figure, tr, dl > div { break-inside: avoid; }
.wrong { color: var(--wrong); }

.scores, .charts, .gallery { display: grid; gap: .75rem; }
.scores > div, figure { background: var(--card); border-radius: .5rem; padding: .8rem 1rem; min-width: 0; }
.scores { grid-template-columns: repeat(auto-fit, minmax(9.5rem, 1fr)); margin: 1.5rem 0 .9rem; }
.scores b { font-size: clamp(1.2rem, 4vw, 1.7rem); font-weight: 600; line-height: 1.3; }

.charts { grid-template-columns: repeat(auto-fit, minmax(min(18rem, 100%), 1fr)); }
.chart figcaption { display: flex; flex-wrap: wrap; align-items: baseline; gap: 0 .7rem; }
.chart b { margin-right: auto; font-weight: 600; }
.chart svg { overflow: visible; }
.chart > svg { display: block; width: calc(100% - 3.5rem); height: 11.5rem; margin: 1.1rem 0 1.5rem 2.9rem; }
.chart text { font-size: 11.5px; fill: var(--muted); }
.chart .value { text-anchor: end; dominant-baseline: central; }
.chart .step { text-anchor: middle; }
.chart line { stroke: var(--rule); }
.chart .best { stroke: var(--muted); stroke-dasharray: 3 4; }
.chart path { fill: none; stroke: var(--line); stroke-width: 1.7; stroke-linejoin: round; }
.chart path { vector-effect: non-scaling-stroke; }
.chart circle { fill: var(--line); }
.training { --line: var(--training); }
.validation { --line: var(--validation); }
.key { font-size: .85em; }
.key::before { content: "● "; color: var(--line); }

.gallery { grid-template-columns: repeat(auto-fill, minmax(9.5rem, 1fr)); font-size: .9em; }
.gallery figure { padding: .6rem; }
.gallery img { display: block; width: 100%; aspect-ratio: 1; object-fit: contain; margin-bottom: .5rem; }
.gallery small { margin-top: .2rem; word-break: break-all; }

table { width: 100%; border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .4rem clamp(.25rem, 1vw, .7rem); border-bottom: 1px solid var(--rule); text-align: left; }
th { font-size: .85em; font-weight: 500; vertical-align: bottom; }
td, figcaption { overflow: hidden; }
td { vertical-align: top; }
th:first-child, td:first-child { padding-left: 0; }
.number { text-align: right; }
td.number { white-space: nowrap; }
.passage { width: 58%; }
.answers { table-layout: fixed; font-size: .9em; }
.answers td { white-space: pre-wrap; }
.label { min-width: 11em; }
.bar { width: 28%; vertical-align: middle; }
.bar div { height: .5rem; border-radius: .25rem; }
.bar div { background: linear-gradient(to right, var(--training) var(--share), var(--rule) 0); }

.keys { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(18rem, 100%), 1fr)); grid-auto-flow: dense; }
.keys { column-gap: 2.5rem; font: .87em/1.5 ui-monospace, monospace; }
.keys .long { grid-column: 1 / -1; }
.keys div { display: grid; grid-template-columns: 11.5em 1fr; padding: .25rem 0; border-bottom: 1px solid var(--rule); }

@media screen and (max-width: 36rem) {
  h1 { font-size: 1.3rem; }
  table { font-size: .8em; }
  .bar { display: none; }
  .passage { width: 40%; }
  .label { min-width: 0; }
}
@media print {
  :root { font-size: 12px; }
  body { padding: 0; font-size: 12px; }
}
)";

}  // namespace lockstep::jobs
