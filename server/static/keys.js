// The keyboard, and annotating an episode.

const main = document.querySelector("main");

function onKey(event) {
  const { target, key } = event;
  if (key === "Enter" && (event.ctrlKey || event.metaKey) && target.form) return target.form.requestSubmit();
  if (key === "Escape") return target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || target.matches("input:not([type=checkbox]), textarea, select")) return;
  const named = document.querySelector(key === "/" ? "[data-search]" : `[data-key="${CSS.escape(key)}"]`);
  if (named) {
    event.preventDefault();
    if (!named.matches("button")) named.focus();
    else if (!event.repeat) named.click();
  } else if (key === "j" || key === "k") {
    const stops = [...document.querySelectorAll("[data-stop]")].filter((each) => each.checkVisibility());
    const place = stops.indexOf(target.closest("[data-stop]") ?? target.closest("tr")?.querySelector("[data-stop]"));
    stops[place < 0 ? 0 : place + (key === "j" ? 1 : -1)]?.focus();
  } else if (key === "n" || key === "p") {
    saving.then((isSaved) => (isSaved ? move(key === "n" ? 1 : -1) : (saving = Promise.resolve(true))));
  }
}

const episodesIn = (list) => [...list.querySelectorAll(".episodes .name")].map((each) => each.getAttribute("href"));
const notice = Object.assign(document.createElement("p"), { className: "card notice", role: "alert" });

async function move(by) {
  const listed = JSON.parse(sessionStorage.listed ?? "[]");
  const place = listed.findIndex((each) => new URL(each, location).pathname === location.pathname);
  if (!document.getElementById("transcript")) return;
  let why = `This is the ${by > 0 ? "last episode of the list" : "first episode of the page"} that you came from.`;
  if (place < 0) why = "Open an episode from a list, and n and p move along that list.";
  else if (place + by === listed.length) await extend(listed).catch(() => (why = "The rest of the list could not be fetched."));
  if (place >= 0 && listed[place + by]) return location.assign(listed[place + by]);
  notice.textContent = why;
  main.before(notice);
  notice.scrollIntoView({ block: "center" });
}

// The same page first: labels may have taken episodes out of a filtered list, so that later ones moved up.
async function extend(listed) {
  for (let address = sessionStorage.listAddress; address; ) {
    const reply = await fetch(address);
    if (!reply.ok) throw new Error(reply.statusText);
    const list = new DOMParser().parseFromString(await reply.text(), "text/html");
    const found = episodesIn(list);
    const unseen = found.slice(found.findLastIndex((each) => listed.includes(each)) + 1);
    if (unseen.length) {
      listed.push(...unseen);
      return Object.assign(sessionStorage, { listed: JSON.stringify(listed), listAddress: address });
    }
    const next = list.querySelector("#pager [rel=next]");
    address = next && new URL(next.getAttribute("href"), address).href;
  }
}

// One after another, so that the last key wins. Moving on waits for them, and stops once at a refusal.
let saving = Promise.resolve(true);
let fading;

function annotate(form, annotation) {
  const output = form.querySelector("output");
  const body = JSON.stringify({ episodes: [form.dataset.episode], ...annotation });
  output.value = "Saving…";
  saving = saving.then(async () => {
    const reply = await fetch("/api/annotations", { method: "POST", body, keepalive: true }).catch(() => null);
    const refusal = reply?.ok ? null : ((await reply?.json().catch(() => null))?.error ?? "the server did not answer");
    output.value = refusal ? `Not saved: ${refusal}` : annotation.value === null ? "Taken back" : `Saved ${annotation.name}: ${annotation.value}`;
    output.className = refusal ? "refused" : "";
    clearTimeout(fading);
    if (!refusal) fading = setTimeout(() => (output.value = ""), 3000);
    main.dispatchEvent(new Event("changed"));
    return !refusal;
  });
  return saving;
}

async function save(form, label) {
  const { name, value, comment, author } = Object.fromEntries(new FormData(form));
  Object.assign(localStorage, { annotationName: name, annotationAuthor: author });
  document.activeElement.blur();
  if (await annotate(form, { name, value: label ?? value, comment: comment || null, author })) form.reset();
  recall();
}

function recall() {
  const fields = document.getElementById("annotate")?.elements;
  if (fields && localStorage.annotationName) fields.name.value = localStorage.annotationName;
  if (fields && localStorage.annotationAuthor) fields.author.value = localStorage.annotationAuthor;
}

document.addEventListener("keydown", onKey);
main.addEventListener("submit", (event) => {
  if (event.target.id !== "annotate") return;
  event.preventDefault();
  save(event.target);
});
main.addEventListener("click", ({ target }) => {
  const { label, takeBack, author } = target.closest("button")?.dataset ?? {};
  const form = document.getElementById("annotate");
  if (label) save(form, label);
  if (takeBack) annotate(form, { name: takeBack, value: null, author });
  if (target.closest(".episodes a")) Object.assign(sessionStorage, { listed: JSON.stringify(episodesIn(main)), listAddress: location.href });
});
addEventListener("pageshow", recall);
if (!location.hash) document.querySelector("#transcript mark")?.scrollIntoView({ block: "center" });
