// Capacity, leases and the queue.

import { get, v1 } from "./api.js";
import { card, code, dim, el, gauge, link, size, table } from "./dom.js";
import { live } from "./live.js";

const WINDOW_MS = 60_000;
const KINDS = ["command", "check", "session", "gate", "build"];
const LANE = 14;

/** By attempt. Runs give the tenant's own exactly; others' leases, which an operator sees, are sampled. */
function remember(spans, { leases, recent, now }) {
  for (const { attempt, run, kind, tenant, leased_at } of leases) {
    spans.set(attempt, { label: `${run} (${tenant})`, kind, from: Date.parse(leased_at), to: now });
  }
  for (const run of recent) {
    for (const { id, leased_at, released_at } of run.attempts.filter((attempt) => attempt.released_at)) {
      spans.set(id, { label: run.id, kind: run.kind, from: Date.parse(leased_at), to: Date.parse(released_at) });
    }
  }
  for (const [id, span] of spans) if (span.to < now - WINDOW_MS) spans.delete(id);
}

function timeline(spans, now) {
  const share = (ms) => (100 * ms) / WINDOW_MS;
  const ends = [];
  const bars = [...spans.values()].sort((a, b) => a.from - b.from).map((span) => {
    const free = ends.findIndex((end) => end <= span.from);
    const lane = free < 0 ? ends.length : free;
    const from = Math.max(span.from, now - WINDOW_MS);
    ends[lane] = span.to;
    const place = { x: `${100 - share(now - from)}%`, width: `${Math.max(0.3, share(span.to - from) - 0.1)}%`, y: lane * LANE };
    return el("rect", { ...place, height: LANE - 3, rx: 2, class: span.kind }, el("title", {}, span.label));
  });
  const height = Math.max(3, ends.length) * LANE;
  const ticks = [0, 25, 50, 75, 100].map((percent) => {
    const [x, anchor] = [`${percent}%`, { 0: "start", 100: "end" }[percent] ?? "middle"];
    const label = percent === 100 ? "now" : `${((100 - percent) * WINDOW_MS) / 100_000} s ago`;
    return [el("line", { x1: x, x2: x, y1: 0, y2: height }), el("text", { x, y: height + 13, "text-anchor": anchor }, label)];
  });
  const summary = `${spans.size} leases in the last minute`;
  return [
    el("svg", { class: "timeline", height: height + 18, role: "img", "aria-label": summary }, ticks, bars),
    el("div", { class: "controls" }, KINDS.map((kind) => el("span", { class: `key ${kind}` }, kind))),
  ];
}

export function overview(signal, { tenant }) {
  const spans = new Map();
  const load = async () => {
    const paths = [v1`status`, v1`leases?limit=1000`, v1`runs?state=queued&limit=20`, v1`runs?limit=100`];
    const [status, ...pages] = await Promise.all(paths.map((path) => get(path, signal)));
    const [leases, queued, recent] = pages.map((page) => page.items);
    return { status, leases, queued, recent, now: Date.parse(status.time) };
  };
  return live(signal, load, (seen) => {
    const { status, leases, queued, now } = seen;
    const held = (key, value) => leases.filter((lease) => lease[key] === value).length;
    const age = (since) => `${Math.max(0, Math.round((now - Date.parse(since)) / 1000))} s`;
    const tenants = Object.keys(status.queued).filter((name) => name === tenant.name || status.queued[name] || held("tenant", name));
    remember(spans, seen);
    return [
      el("div", { class: "columns" },
        gauge("Leases", status.used.leases, status.capacity.leases),
        gauge("vCPU", status.used.vcpu, status.capacity.vcpu),
        gauge("Memory", status.used.memory_mb, status.capacity.memory_mb, (mb) => size(mb * 2 ** 20))),
      card("Timeline", timeline(spans, now)),
      el("div", { class: "columns" },
        card("Pools", table(status.pools, { Pool: (p) => p.name, Leases: (p) => p.leases, Cap: (p) => p.max_leases ?? dim("none") })),
        card("Runners", table([...new Set(leases.map((lease) => lease.runner))], { Runner: code, Leases: (r) => held("runner", r) })),
        card("Tenants", table(tenants, { Tenant: String, Leases: (t) => held("tenant", t), Queued: (t) => status.queued[t] }))),
      card("Running", table(leases, {
        Run: (lease) => (lease.tenant === tenant.name ? link("runs", lease.run) : code(lease.run)),
        Tenant: (lease) => lease.tenant,
        Kind: (lease) => lease.kind,
        Shape: (lease) => lease.shape,
        Pool: (lease) => lease.pool,
        For: (lease) => age(lease.leased_at),
      })),
      card("Queue", table(queued, {
        Run: (run) => link("runs", run.id),
        Kind: (run) => run.kind,
        Shape: (run) => run.shape,
        For: (run) => age(run.created_at),
        "Waits for": (run) => run.waiting_for?.detail,
      }, "Nothing of yours waits."), status.queued[tenant.name] > queued.length && dim(`The newest of ${status.queued[tenant.name]}.`)),
    ];
  });
}
