// Shows a chart's values under the pointer, or at the step that the arrow keys have reached.
"use strict";
{
  const element = (name, className, textContent = "") => Object.assign(document.createElement(name), { className, textContent });
  // Outside `main`, so that drawing the page anew leaves them alone.
  const cursor = element("div", "chart-cursor");
  const tip = element("div", "chart-tip");
  let shown = null;

  const stepsOf = (chart) => [...new Set(Object.values(chart.values).flat().map(([step]) => step))].sort((a, b) => a - b);

  function show(svg, chart, step) {
    shown = step;
    const rows = Object.entries(chart.values).flatMap(([name, values]) => {
      const [, value, smooth] = values.find(([at]) => at === step) ?? [];
      if (value === undefined) return [];
      const row = element("div", "");
      row.append(element("b", `c${chart.names.indexOf(name)}`, value));
      if (smooth !== value) row.append(element("span", "faint", `smoothed ${smooth}`));
      if (chart.names.length > 1) row.append(element("span", "", name));
      return [row];
    });
    tip.replaceChildren(element("div", "faint", `${chart.label} ${step}`), ...rows);
    document.body.append(cursor, tip);
    const box = svg.getBoundingClientRect();
    const x = box.left + (box.width * (step - chart.from)) / (chart.to - chart.from || 1);
    const fitsRight = x + 10 + tip.offsetWidth < document.documentElement.clientWidth;
    Object.assign(cursor.style, { left: `${x + scrollX}px`, top: `${box.top + scrollY}px`, height: `${box.height}px` });
    Object.assign(tip.style, { left: `${Math.max(0, fitsRight ? x + 10 : x - 10 - tip.offsetWidth) + scrollX}px`, top: cursor.style.top });
  }

  function hide() {
    shown = null;
    cursor.remove();
    tip.remove();
  }

  function point({ target, clientX }) {
    const svg = target.closest?.("[data-chart]");
    if (!svg) return hide();
    const chart = JSON.parse(svg.dataset.chart);
    const box = svg.getBoundingClientRect();
    const wanted = chart.from + ((chart.to - chart.from) * (clientX - box.left)) / box.width;
    show(svg, chart, stepsOf(chart).reduce((best, step) => (Math.abs(step - wanted) < Math.abs(best - wanted) ? step : best)));
  }

  function press(event) {
    const way = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!way || event.altKey || !event.target.dataset?.chart) return;
    event.preventDefault();
    const chart = JSON.parse(event.target.dataset.chart);
    const steps = stepsOf(chart);
    show(event.target, chart, steps.includes(shown) ? (steps[steps.indexOf(shown) + way] ?? shown) : steps.at(-1));
  }

  tip.ariaLive = "polite";
  document.addEventListener("pointermove", point);
  document.addEventListener("pointerdown", point);
  document.addEventListener("keydown", press);
  document.addEventListener("focusout", hide);
}
