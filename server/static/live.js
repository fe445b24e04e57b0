// The server draws every page. This keeps one fresh, and remembers the theme.
"use strict";

const PACE_MS = 700;
const IDLE_MS = 10000;
let isHolding = false;
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

// Changes only what differs, so that focus, scrolling, ticks and opened sections stay as the reader left them.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (old.nodeName === "FORM" && old.autocomplete === "off") return addChoices(old, fresh);
  if (old.nodeName === "TBODY" && old.contains(document.activeElement) && idsOf(old) !== idsOf(fresh)) return hold(old, fresh);
  if (old.nodeName !== fresh.nodeName || old.nodeType !== Node.ELEMENT_NODE) return old.replaceWith(fresh);
  for (const { name } of [...old.attributes]) if (name !== "open" && !fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (name !== "open" && old.getAttribute(name) !== value) old.setAttribute(name, value);
  const keyed = new Map([...old.children].filter((child) => child.id).map((child) => [child.id, child]));
  const staying = new Set([...fresh.children].map((child) => child.id));
  for (const [id, child] of keyed) if (!staying.has(id)) child.remove();
  let next = old.firstChild;
  for (const child of [...fresh.childNodes]) {
    const match = child.id ? keyed.get(child.id) : next && !next.id ? next : null;
    // Moving the match past what has gone would take the focus from it.
    while (match && next && next !== match && !next.id) next = dropped(next);
    if (match && match === next) next = next.nextSibling;
    else old.insertBefore(match || child, next);
    if (match) morph(match, child);
  }
  while (next) next = dropped(next);
}

// Such a form is the reader's to change, so it only gains menus and choices.
function addChoices(old, fresh) {
  let following = null;
  for (const menu of [...fresh.querySelectorAll("select")].reverse()) {
    const shown = old.elements[menu.name];
    if (!shown) following?.closest("label").before(menu.closest("label"));
    following = shown ?? menu;
    const known = new Set([...following.options].map((option) => option.value));
    [...menu.options].forEach((option, place) => known.has(option.value) || shown.add(option, place));
  }
}

const idsOf = (list) => [...list.children].map((row) => row.id).join();

// While the reader is in a list its rows change, but none comes, goes or moves.
function hold(old, fresh) {
  isHolding = true;
  const rows = new Map([...fresh.children].map((row) => [row.id, row]));
  for (const row of old.children) if (row.id && rows.has(row.id)) morph(row, rows.get(row.id));
}

function dropped(node) {
  const after = node.nextSibling;
  node.remove();
  return after;
}

// The header says "live" only while the last attempt to draw the page anew went through, and all of it is shown.
function keepFresh(main, indicator) {
  let source = null;
  let isStale = false;
  let isFetching = false;
  let failure = null;
  const isBehind = () => "behind" in main.dataset;

  function show() {
    const since = `as of ${main.dataset.drawn}`;
    const [state, text] =
      !main.dataset.drawn ? ["", ""]
      : failure === 401 ? ["off", `signed out, ${since}`]
      : !main.dataset.live ? (isBehind() ? ["off", `behind the log, ${since}`] : ["", since])
      : failure ? ["off", `not updating, ${since}`]
      : source?.readyState !== EventSource.OPEN ? ["", `connecting, ${since}`]
      : isBehind() ? ["off", "behind the log"]
      : isHolding ? ["held", "paused while you are in the list; Esc shows what is new"]
      : ["on", "live"];
    if (indicator.textContent === text) return;
    indicator.className = state;
    indicator.textContent = text;
    if (failure !== 401) return;
    const href = `/login?${new URLSearchParams({ then: location.pathname + location.search })}`;
    indicator.replaceChildren(Object.assign(document.createElement("a"), { href, textContent: text }));
  }

  async function draw() {
    const slow = setTimeout(() => ((failure ||= "slow"), show()), IDLE_MS);
    const reply = await fetch(location.href).catch(() => null);
    const text = reply?.ok ? await reply.text().catch(() => null) : null;
    const fresh = text && new DOMParser().parseFromString(text, "text/html").querySelector("main");
    clearTimeout(slow);
    failure = fresh ? null : reply?.status || "unreachable";
    if (fresh) {
      const wanted = main.dataset.live;
      isHolding = false;
      morph(main, fresh);
      if (main.dataset.live !== wanted) connect();
    }
    show();
  }

  async function refresh() {
    isStale = true;
    if (isFetching) return;
    isFetching = true;
    while (isStale && source) {
      isStale = false;
      const began = performance.now();
      await draw();
      // No event tells that the server has finished what it was still working out.
      isStale ||= isBehind() || main.querySelector("[data-pending]") !== null;
      // A slow page is asked for less often.
      await new Promise((go) => setTimeout(go, Math.max(PACE_MS, 3 * (performance.now() - began))));
    }
    isFetching = false;
  }

  // A browser allows few connections to one server, so a tab that is not in view gives its own up.
  function connect() {
    source?.close();
    source = document.hidden || !main.dataset.live ? null : new EventSource(`/api/events/stream?${main.dataset.live}`);
    show();
    if (!source) return;
    source.onmessage = refresh;
    source.onopen = source.onerror = () => {
      show();
      refresh();
    };
  }

  document.addEventListener("visibilitychange", connect);
  main.addEventListener("focusout", () => isHolding && refresh());
  main.addEventListener("changed", draw);
  addEventListener("pagehide", () => source?.close());
  addEventListener("pageshow", (event) => event.persisted && connect());
  // Lag and silent workers change without any event.
  setInterval(() => (source?.readyState === EventSource.CLOSED ? connect() : refresh()), IDLE_MS);
  connect();
}

// After Back, a browser may show what was typed last, and not what the page answers.
addEventListener("pageshow", (event) => {
  if (event.persisted) for (const form of document.forms) if (form.autocomplete === "off") form.reset();
});

document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  keepFresh(document.querySelector("main"), document.getElementById("live"));
});
