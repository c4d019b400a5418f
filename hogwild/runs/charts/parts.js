// What the dashboard and the report both build their pages from.
// Names, logs and configs come from jobs. They only ever become text nodes: nothing here parses HTML.
"use strict";

const Parts = (() => {
  /** An element. `h("td.number", {title: "t"}, child, [children])`; null and false leave no trace. */
  function h(selector, ...rest) {
    const [tag, ...classes] = selector.split(".");
    const element = document.createElement(tag || "div");
    if (classes.length) element.className = classes.join(" ");
    const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
    for (const [name, value] of Object.entries(attributes)) {
      if (name.startsWith("on") || name === "checked") element[name] = value;
      else if (name === "style") Object.assign(element.style, value);
      else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
    }
    element.append(...nodes(rest));
    return element;
  }

  const nodes = (children) =>
    children
      .flat(Infinity)
      .filter((child) => child != null && child !== false && child !== "")
      .map((child) => (child instanceof Node ? child : document.createTextNode(String(child))));

  /** Makes `parent` hold `children`, changing only what differs, so that focus and scrolling stay. */
  function fill(parent, ...children) {
    const wanted = nodes(children);
    while (parent.childNodes.length > wanted.length) parent.lastChild.remove();
    wanted.forEach((next, index) => {
      const node = parent.childNodes[index];
      if (!node) return parent.append(next);
      // A row of another job is a new row: a press that began on the old one must not act on it.
      if (node.nodeName !== next.nodeName || node.dataset?.key !== next.dataset?.key) return node.replaceWith(next);
      if (node instanceof Text) return node.data === next.data || (node.data = next.data);
      for (const name of node.getAttributeNames()) if (!next.hasAttribute(name)) node.removeAttribute(name);
      for (const { name, value } of next.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
      node.onclick = next.onclick;
      if (next.type === "checkbox") node.checked = next.checked;
      fill(node, [...next.childNodes]);
    });
  }

  const NOTHING = "–";

  function number(value, digits = 4) {
    if (typeof value !== "number") return NOTHING;
    const size = Math.abs(value);
    if (size >= 1e12 || (size > 0 && size < 1e-4)) return value.toExponential(digits - 2);
    return value.toLocaleString("en", size >= 1000 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
  }

  function bytes(size) {
    const power = Math.min(Math.floor(Math.log2(Math.max(size, 1)) / 10), 4);
    return `${number(size / 1024 ** power, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
  }

  function duration(seconds) {
    const total = Math.max(Math.round(seconds), 0);
    const [days, hours, minutes] = [total / 86400, (total / 3600) % 24, (total / 60) % 60].map(Math.floor);
    if (days) return `${days}d ${hours}h`;
    return hours ? `${hours}h ${minutes}m` : minutes ? `${minutes}m ${total % 60}s` : `${total}s`;
  }

  const moment = (time) =>
    time ? new Date(time * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "medium" }) : NOTHING;
  const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;
  const state = (name) => h("span.state", { "data-state": name }, name);
  const meter = (share) => h(".meter", h("div", { style: { width: `${Math.min(100 * share, 100).toFixed(1)}%` } }));
  const empty = (title, ...text) => h(".empty", h("h2", title), text.map((line) => h("p", line)));
  const notice = (text) => h(".notice", text);
  const card = (title, aside, ...content) =>
    h("section.card", h("header.row", h("h2", title), aside && h("span.muted.small", aside)), content);

  /** Columns are `[heading, row => content, classes]`. */
  function table(columns, rows, key = () => null) {
    const head = h("tr", columns.map(([heading, , classes = ""]) => h(`th${classes}`, heading)));
    const body = rows.map((row, index) =>
      h("tr", { "data-key": key(row) }, columns.map(([, content, classes = ""]) => h(`td${classes}`, content(row, index)))),
    );
    return h(".wide", h("table", h("thead", head), h("tbody", body)));
  }

  const pairs = (entries) =>
    h("table.compact", h("tbody", entries.map(([name, value]) => h("tr", h("td.muted", name), h("td.wrap.mono", value)))));

  function tiles(run, metric) {
    const tile = (label, figure, detail, extra) =>
      h(".tile", h(".muted.small", label), h("strong", figure), extra, h(".muted.small", detail));
    const total = run.live?.total_steps;
    const { best, cache, staleness } = run;
    const left = total > run.steps && run.steps > 0 && `, ${duration((run.train_seconds * (total - run.steps)) / run.steps)} left`;
    const asked = cache && cache.hits + cache.misses;
    return h(
      "section.card.tiles",
      tile("Steps", number(run.steps), total ? `of ${number(total)}${left || ""}` : plural(run.samples, "sample"), total && meter(run.steps / total)),
      best && tile(`Best ${metric}`, number(best.eval[metric]), `at step ${number(best.step)}`),
      tile("Samples a second", number(run.samples_per_s), `over ${duration(run.train_seconds)} of training`),
      tile("Staleness", number(staleness.mean, 3), `p99 ${number(staleness.p99)}, max ${number(staleness.max)}`),
      tile("Restarts", number(run.restarts), plural(run.skipped_steps, "skipped step")),
      cache &&
        tile(
          "Cache hits",
          asked ? `${number((100 * cache.hits) / asked, 3)}%` : NOTHING,
          `${bytes(cache.resident_bytes)}, waited ${duration(cache.wait_s)}`,
        ),
    );
  }

  const failure = (run) => run?.error && h(".notice.bad", h("h2", "The run failed"), h("pre", run.error));

  function events(list) {
    const columns = [
      ["Event", (event) => state(event.event)],
      ["Step", (event) => h("span", { title: moment(event.time) }, number(event.step)), ".number"],
      ["Message", (event) => event.message, ".wrap.lines.small"],
    ];
    return card("Events", "newest first", list.length ? h(".scroll", table(columns, [...list].reverse())) : empty("None so far"));
  }

  const config = (values) => card("Config", null, h(".scroll", pairs(Object.entries(values))));

  // The theme follows the system until the button is pressed. Charts listen for "themechange".
  const system = matchMedia("(prefers-color-scheme: dark)");

  function remembered(key, value) {
    try {
      if (value === null) localStorage.removeItem(key);
      else if (value !== undefined) localStorage.setItem(key, value);
      return localStorage.getItem(key);
    } catch {
      return value ?? null; // Storage can be switched off.
    }
  }

  function setTheme(chosen) {
    document.documentElement.dataset.theme = chosen ?? (system.matches ? "dark" : "light");
    dispatchEvent(new Event("themechange"));
  }

  function themeButton() {
    const flip = () => {
      const dark = document.documentElement.dataset.theme !== "dark";
      setTheme(remembered("hogwild-theme", dark === system.matches ? null : dark ? "dark" : "light"));
    };
    return h("button.quiet", { id: "theme", onclick: flip, title: "Switch between light and dark" }, "◐ Theme");
  }

  system.addEventListener("change", () => setTheme(remembered("hogwild-theme")));
  setTheme(remembered("hogwild-theme"));

  return {
    ...{ h, fill, remembered, NOTHING, number, bytes, duration, moment, plural },
    ...{ state, meter, empty, notice, card, table, pairs, tiles, failure, events, config, themeButton },
  };
})();
