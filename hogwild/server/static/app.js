// The frame around the pages: routes, signing in, and keeping the page up to date.
// A page is a function that builds its parts, and returns the function that fills them anew.

import { get, Refusal, session, setToken } from "./api.js";
import { comparePage, sweepPage, sweepsPage } from "./compare.js";
import { jobPage } from "./job.js";
import { jobsPage } from "./jobs.js";

const { h, fill, empty } = Parts;
const REFRESH_MS = 2000;
const ROUTES = [
  [/^(?:#\/?)?$/, jobsPage],
  [/^#\/jobs\/(\d+)$/, jobPage],
  [/^#\/compare\/(\d+(?:,\d+)*)$/, comparePage],
  [/^#\/sweeps$/, sweepsPage],
  [/^#\/sweeps\/([\w.-]+)$/, sweepPage],
];

const bar = h(".row");
const trouble = h(".offline.notice.bad", { role: "alert", hidden: true });
let main = h("main");
let close = () => {};
document.body.append(trouble, h("header.top", bar), main);

function showBar(machine) {
  const inSweeps = location.hash.startsWith("#/sweeps");
  const link = (href, label, current) => h("a", { href, "aria-current": current && "page" }, label);
  fill(
    bar,
    h("a.brand", { href: "#/" }, "hogwild"),
    session.token && h("nav", link("#/", "Jobs", !inSweeps), link("#/sweeps", "Sweeps", inSweeps)),
    h("span.push.muted.small", machine?.host),
    machine?.read_only && h("span.tag", "read-only"),
    Parts.themeButton(),
    session.token && h("button.quiet", { id: "sign-out", onclick: () => signIn() }, "Sign out"),
  );
}

function showTrouble(text) {
  trouble.hidden = !text;
  fill(trouble, text);
}

/** Each page gets a new element, so that an answer which comes late for the last one lands nowhere. */
function clear() {
  close();
  close = session.refresh = () => {};
  main.replaceWith((main = h("main")));
  return main;
}

function signIn(complaint) {
  setToken(null);
  const field = h("input", { type: "password", required: true, autocomplete: "off", placeholder: "Token", "aria-label": "Token" });
  const onsubmit = (event) => {
    event.preventDefault();
    setToken(field.value.trim());
    route();
  };
  const help = h("p.muted", "The token is in the server's state folder, by default:");
  const form = h("form", { onsubmit }, h("h1", "Sign in"), help, h("code", "cat ~/.local/state/hogwild/token"), field);
  form.append(...(complaint ? [h("p.error", { role: "alert" }, complaint)] : []), h("button.primary", "Sign in"));
  clear().append(h("section.card.sign-in", form));
  document.title = "Sign in · hogwild";
  showBar(null);
  showTrouble(null);
  field.focus();
}

function deadEnd(title, text) {
  clear().append(h("section.card", empty(title, text, h("a.link", { href: "#/" }, "Back to the jobs"))));
  showBar(null);
}

/** Updates a page now and then every few seconds, never twice at once, and not while nobody sees it. */
function keepFresh(update, grid) {
  let [timer, busy, again, open] = [null, false, false, true];
  async function refresh() {
    clearTimeout(timer);
    again = busy;
    if (busy) return;
    busy = true;
    try {
      const machine = await get("machine");
      if (!open) return;
      session.readOnly = machine.read_only;
      showBar(machine);
      await update(machine);
      if (open) showTrouble(machine.problem);
    } catch (error) {
      if (!open) return;
      if (error.status === 401) return signIn("The server does not know that token.");
      if (error.status === 404) return deadEnd("Not found", error.message.split(" `")[0]);
      if (error.status === 422) return deadEnd("That cannot be shown", error.message);
      if (!(error instanceof Refusal)) console.warn(error);
      showTrouble(error instanceof Refusal ? error.message : "The server does not answer. Jobs go on without it; trying again…");
    }
    busy = false;
    if (open) timer = setTimeout(() => document.hidden || refresh(), again ? 0 : REFRESH_MS);
  }
  session.refresh = refresh;
  close = () => {
    open = false;
    clearTimeout(timer);
    grid.close();
  };
  refresh();
}

function route() {
  const offered = location.hash.match(/^#token=(.+)$/);
  if (offered) {
    setToken(offered[1]);
    history.replaceState(null, "", "#/"); // Out of the address bar, and so out of bookmarks.
  }
  if (!session.token) return signIn();
  const [pattern, page] = ROUTES.find(([each]) => each.test(location.hash)) ?? [];
  if (!page) return deadEnd("Not found", "There is no such page.");
  const [root, grid] = [clear(), new Charts.Grid()];
  showBar(null);
  scrollTo(0, 0);
  keepFresh(page(root, grid, location.hash.match(pattern)[1]), grid);
}

addEventListener("hashchange", route);
document.addEventListener("visibilitychange", () => document.hidden || session.refresh());
route();
