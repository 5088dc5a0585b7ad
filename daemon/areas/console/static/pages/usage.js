// What a tenant has used, day by day.

import { v1, withQuery } from "../api.js";
import { html } from "../html.js";
import { Card, Loaded, dim, table } from "../parts.js";

const DAYS = 30;
const HEIGHT = 80;
const MEASURES = {
  Runs: (day) => day.runs,
  "CPU seconds": (day) => +day.cpu_seconds.toFixed(1),
  "GB-hours of memory": (day) => +(day.memory_mb_seconds / 1024 / 3600).toFixed(3),
};

function chart(days, title, measure) {
  const values = days.map(measure);
  const [most, total] = [Math.max(...values), +values.reduce((sum, value) => sum + value).toFixed(3)];
  const bar = (value, index) => {
    const height = value && Math.max(1, (HEIGHT * value) / most);
    const place = { x: `${(100 * index) / DAYS}%`, width: `${80 / DAYS}%`, y: HEIGHT - height, height };
    return html`<rect class="check" ...${place}><title>${days[index].day}: ${value}</title></rect>`;
  };
  return html`
    <${Card} title=${title}>
      <span class="figure">${total}</span>${dim(` in ${DAYS} days`)}
      <svg class="chart" height=${HEIGHT + 18} role="img" aria-label="${title} by day, at most ${most}">
        <line x1="0" x2="100%" y1=${HEIGHT} y2=${HEIGHT} />${values.map(bar)}
        <text y=${HEIGHT + 14}>${days[0].day}</text><text x="100%" y=${HEIGHT + 14} text-anchor="end">today</text>
      </svg>
    <//>`;
}

/** By default, of the token's own tenant. */
export function Usage({ tenant }) {
  const draw = ({ items }) => html`
    <div class="columns">${Object.entries(MEASURES).map(([title, measure]) => chart(items, title, measure))}</div>
    <${Card} title="Usage by day">
      ${table(items.filter((day) => day.runs).reverse(), { Day: (day) => day.day, ...MEASURES }, "No run has ended in this time.")}
      <p class="dim">A run counts on the day that it ends, in UTC. A sealed stage counts as a run, but its time and memory never do.</p>
    <//>`;
  return html`<${Loaded} path=${withQuery(v1`usage`, { tenant, days: DAYS })}>${draw}<//>`;
}
