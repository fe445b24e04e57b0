// The server draws every page. This keeps one fresh, remembers the theme, and adds a few keys.
"use strict";

const PACE_MS = 700;
const IDLE_MS = 10000;
const root = document.documentElement;
if (localStorage.theme) root.dataset.theme = localStorage.theme;

function switchTheme() {
  const isDark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  localStorage.theme = root.dataset.theme = isDark ? "light" : "dark";
}

// Changes only what differs, so that focus, scrolling, ticks and opened sections stay as the reader left them.
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  // A form is the reader's to change, and a list holds still while they are in it.
  if (old.id === "filters" || (old.nodeName === "TBODY" && old.contains(document.activeElement))) return;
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

function dropped(node) {
  const after = node.nextSibling;
  node.remove();
  return after;
}

function keepFresh(main, indicator) {
  let source = null;
  let isStale = false;
  let isFetching = false;

  function show(isOn, text) {
    indicator.classList.toggle("on", isOn);
    indicator.textContent = text;
  }

  async function refresh() {
    isStale = true;
    if (isFetching) return;
    isFetching = true;
    while (isStale && source) {
      isStale = false;
      const began = performance.now();
      const reply = await fetch(location.href).catch(() => null);
      const text = reply?.ok ? await reply.text().catch(() => null) : null;
      if (text) morph(main, new DOMParser().parseFromString(text, "text/html").querySelector("main"));
      if (!main.dataset.live) connect();
      // A slow page is asked for less often.
      await new Promise((go) => setTimeout(go, Math.max(PACE_MS, 3 * (performance.now() - began))));
    }
    isFetching = false;
  }

  // A browser allows few connections to one server, so a tab that is not in view gives its own up.
  function connect() {
    source?.close();
    source = null;
    show(false, "");
    if (document.hidden || !main.dataset.live) return;
    source = new EventSource(`/api/events/stream?${main.dataset.live}`);
    source.onmessage = refresh;
    source.onopen = () => {
      show(true, "live");
      refresh();
    };
    source.onerror = () => {
      show(false, "reconnecting");
      if (source.readyState === EventSource.CLOSED) setTimeout(connect, IDLE_MS);
    };
  }

  document.addEventListener("visibilitychange", connect);
  addEventListener("pagehide", () => source?.close());
  addEventListener("pageshow", (event) => event.persisted && connect());
  // Lag and silent workers change without any event.
  setInterval(refresh, IDLE_MS);
  connect();
}

function onKey(event) {
  const { target, key } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.form) return target.form.requestSubmit();
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input:not([type=checkbox]), textarea, select")) return;
  if (key === "/") {
    event.preventDefault();
    document.querySelector("[data-search]")?.focus();
  } else if (key === "j" || key === "k") {
    const stops = [...document.querySelectorAll("[data-stop]")];
    const place = stops.indexOf(target.closest("[data-stop]"));
    stops[place < 0 ? 0 : place + (key === "j" ? 1 : -1)]?.focus();
  }
}

document.addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").addEventListener("click", switchTheme);
  document.addEventListener("keydown", onKey);
  keepFresh(document.querySelector("main"), document.getElementById("live"));
});
