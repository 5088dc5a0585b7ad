// Capacity, leases and the queue.

import { get, v1 } from "../api.js";
import { useRights } from "../controls.js";
import { useLoaded } from "../data.js";
import { html, useState } from "../html.js";
import { Card, code, dim, gauge, kindOf, link, loaded, size, table } from "../parts.js";
import { address } from "../place.js";

const WINDOW_MS = 60_000;
const KINDS = ["command", "check", "session", "sandbox", "gate", "build"];
const LANE = 14;
/** With more lanes than fit in this height, each is thinner. */
const MAX_HEIGHT = 280;

/** By attempt. Runs give the tenant's own exactly; others' leases, which an operator sees, are sampled. */
function remember(spans, { leases, recent, now }) {
  for (const lease of leases) {
    const { attempt, run, tenant, leased_at } = lease;
    spans.set(attempt, { id: attempt, label: `${run} (${tenant})`, kind: kindOf(lease), from: Date.parse(leased_at), to: now });
  }
  for (const run of recent) {
    for (const { id, leased_at, released_at } of run.attempts.filter((attempt) => attempt.released_at)) {
      spans.set(id, { id, label: run.id, kind: kindOf(run), from: Date.parse(leased_at), to: Date.parse(released_at) });
    }
  }
  for (const [id, span] of spans) if (span.to < now - WINDOW_MS) spans.delete(id);
}

function timeline(spans, now) {
  const share = (ms) => (100 * ms) / WINDOW_MS;
  const ends = [];
  const placed = [...spans.values()].sort((a, b) => a.from - b.from).map((span) => {
    const free = ends.findIndex((end) => end <= span.from);
    const lane = free < 0 ? ends.length : free;
    ends[lane] = span.to;
    return [span, lane];
  });
  const pitch = Math.min(LANE, MAX_HEIGHT / ends.length);
  const bars = placed.map(([span, lane]) => {
    const from = Math.max(span.from, now - WINDOW_MS);
    const place = { x: `${100 - share(now - from)}%`, width: `${Math.max(0.3, share(span.to - from) - 0.1)}%`, y: lane * pitch };
    return html`<rect key=${span.id} ...${place} height=${pitch * 0.8} rx="2" class=${span.kind}><title>${span.label}</title></rect>`;
  });
  const height = Math.max(3, ends.length) * pitch;
  const ticks = [0, 50, 100].map((percent) => {
    const [x, anchor] = [`${percent}%`, { 0: "start", 100: "end" }[percent] ?? "middle"];
    const label = percent === 100 ? "now" : `${((100 - percent) * WINDOW_MS) / 100_000} s ago`;
    return html`<line x1=${x} x2=${x} y1="0" y2=${height} /><text x=${x} y=${height + 13} text-anchor=${anchor}>${label}</text>`;
  });
  return html`
    <svg class="chart timeline" height=${height + 18} role="img" aria-label="${spans.size} leases in the last minute">${ticks}${bars}</svg>
    <div class="controls">${KINDS.map((kind) => html`<span class="key ${kind}">${kind}</span>`)}</div>`;
}

export function Overview() {
  const [{ tenant, operator }, [spans]] = [useRights(), useState(() => new Map())];
  const data = useLoaded("overview", async (signal) => {
    const paths = [v1`status`, v1`leases?limit=1000`, v1`queue`, v1`runs?limit=100`];
    const [status, ...pages] = await Promise.all(paths.map((path) => get(path, signal)));
    const [leases, queue, recent] = pages.map((page) => page.items);
    const now = Date.parse(status.time);
    remember(spans, { leases, recent, now });
    return { status, leases, queue, now };
  });
  return loaded(data, ({ status, leases, queue, now }) => {
    const held = (key, value) => leases.filter((lease) => lease[key] === value).length;
    const age = (since) => `${Math.max(0, Math.round((now - Date.parse(since)) / 1000))} s`;
    const tenants = Object.keys(status.queued).filter((name) => name === tenant || status.queued[name] || held("tenant", name));
    const runners = [...new Set(leases.map((lease) => lease.runner))];
    const work = {
      Run: (each) => (each.tenant === tenant ? link("runs", each.run) : code(each.run)),
      Tenant: operator && ((each) => each.tenant),
      Kind: kindOf,
      Shape: (each) => each.shape,
    };
    const queueColumns = { ...work, For: (each) => age(each.created_at), "Waits for": (each) => each.waiting_for.detail };
    const leaseColumns = { ...work, Pool: (lease) => lease.pool, Worker: (lease) => lease.worker, For: (lease) => age(lease.leased_at) };
    return html`
      <div class="columns">
        ${gauge("Leases", status.used.leases, status.capacity.leases)}
        ${gauge("vCPU", status.used.vcpu, status.capacity.vcpu)}
        ${gauge("Memory", status.used.memory_mb, status.capacity.memory_mb, (mb) => size(mb * 2 ** 20))}
      </div>
      <${Card} title="Timeline">${timeline(spans, now)}<//>
      <${Card} title="Queue">
        ${table(queue, queueColumns, operator ? "Nothing waits." : "Nothing of yours waits.")}
        ${queue.length > 0 && html`<p class="dim">
          The next to start comes first. Of a tenant's runs that are alike, only the first is shown.${" "}
          <a href=${address("runs", null, { state: "queued" })}>See all of yours.</a>
        </p>`}
      <//>
      <${Card} title="Running">${table(leases, leaseColumns)}<//>
      <div class="columns">
        <${Card} title="Pools">
          ${table(status.pools, { Pool: (p) => p.name, Leases: (p) => p.leases, Cap: (p) => p.max_leases ?? dim("none") })}
        <//>
        <${Card} title="Images in use">${table(runners, { Image: code, Leases: (runner) => held("runner", runner) })}<//>
        <${Card} title="Tenants">
          ${table(tenants, { Tenant: (name) => name, Leases: (name) => held("tenant", name), Queued: (name) => status.queued[name] })}
        <//>
      </div>`;
  });
}
