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
    const listed = JSON.parse(sessionStorage.listed ?? "[]");
    const place = listed.findIndex((each) => new URL(each).pathname === location.pathname);
    const next = place >= 0 && listed[place + (key === "n" ? 1 : -1)];
    if (next) saving.then((isSaved) => (isSaved ? location.assign(next) : (saving = Promise.resolve(true))));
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
  if (target.closest(".episodes a")) sessionStorage.listed = JSON.stringify([...main.querySelectorAll(".episodes .name")].map((each) => each.href));
});
addEventListener("pageshow", recall);
if (!location.hash) document.querySelector("#transcript mark")?.scrollIntoView({ block: "center" });
