// Draws the charts, and filters the charts and the samples. It only shows and hides what the page already holds.

const FIRST_CHARTS = 12;
const GROUPS_AT_A_TIME = 10;
const PLOT_CONFIG = {displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d", "toImage"]]};

const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const count = (number) => number.toLocaleString("en");

// A page may hold a thousand charts, so each is drawn only once it is shown, and in a task of its own.
function drawShownCharts() {
  for (const chart of all("figure:not([hidden]) > .chart")) {
    setTimeout(draw, 0, chart);
  }
}

function draw(chart) {
  if (chart.closest("[hidden], details:not([open])") || chart.drawnWidth === chart.clientWidth) return;
  chart.drawnWidth = chart.clientWidth;
  Plotly.newPlot(chart, {...JSON.parse(chart.nextElementSibling.textContent), config: PLOT_CONFIG});
}

function setUpSplit(split) {
  const measure = split.querySelector("select");
  const name = split.querySelector("input");
  const more = split.querySelector("button");
  const figures = all("figure", split);
  let most = FIRST_CHARTS;

  function isWanted({dataset}) {
    const hasMeasure = measure.value ? dataset.measure === measure.value : "main" in dataset;
    return hasMeasure && dataset.name.toLowerCase().includes(name.value.toLowerCase());
  }

  function update() {
    const wanted = figures.filter(isWanted);
    const shown = new Set(wanted.slice(0, most));
    for (const figure of figures) figure.hidden = !shown.has(figure);
    more.hidden = wanted.length <= most;
    more.textContent = `Show all ${wanted.length}`;
  }

  split.addEventListener("input", update);
  more.addEventListener("click", () => {
    most = Infinity;
    update();
  });
  for (const event of ["input", "click", "toggle"]) split.addEventListener(event, drawShownCharts);
  update();
}

function setUpSamples(section) {
  const field = (name) => section.querySelector(`#filters [name=${name}]`);
  const more = section.querySelector("button");
  const groups = all(".group", section).map((element) => ({
    element,
    sources: JSON.parse(element.dataset.sources),
    texts: all("header .text, .problem .text", element),
    responses: all(".response", element).map((response) => ({element: response, texts: all(".text", response)})),
  }));
  const total = groups.reduce((sum, group) => sum + group.responses.length, 0);
  let most = GROUPS_AT_A_TIME;

  function update() {
    const words = field("text").value;
    const pattern = new RegExp(words.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&"), "gi");
    const holdsWords = ({texts}) => !words || texts.some((text) => text.textContent.search(pattern) >= 0);
    const passes = (...names) => {
      const chosen = names.map((name) => [name, field(name).value]).filter(([, value]) => value);
      return ({element}) => chosen.every(([name, value]) => element.dataset[name] === value);
    };
    const groupPasses = passes("run", "phase", "step", "tied");
    const responsePasses = passes("verdict", "truncated", "failed");
    const source = field("source").value;

    const shownTexts = [];
    let matchingGroups = 0;
    let matchingResponses = 0;
    for (const group of groups) {
      let responses = [];
      if (groupPasses(group) && (!source || group.sources.includes(source))) {
        responses = group.responses.filter(responsePasses);
        // Words in the prompt or the reference match all of the group's responses.
        if (!holdsWords(group)) responses = responses.filter(holdsWords);
      }
      matchingResponses += responses.length;
      if (responses.length) matchingGroups += 1;
      group.element.hidden = !responses.length || matchingGroups > most;
      if (group.element.hidden) continue;
      for (const response of group.responses) response.element.hidden = !responses.includes(response);
      shownTexts.push(...group.texts, ...responses.flatMap((response) => response.texts));
    }
    section.querySelector("output").value = `${count(matchingResponses)} of ${count(total)} responses match.`;
    more.hidden = matchingGroups <= most;
    more.textContent = `Show more groups (${count(matchingGroups - most)} left)`;
    highlight(words ? shownTexts : [], pattern);
  }

  section.addEventListener("input", () => {
    most = GROUPS_AT_A_TIME;
    update();
  });
  more.addEventListener("click", () => {
    most *= 2;
    update();
  });
  update();
}

function highlight(texts, pattern) {
  const ranges = texts.flatMap((text) =>
    [...text.textContent.matchAll(pattern)].map((match) => new StaticRange({
      startContainer: text.firstChild,
      startOffset: match.index,
      endContainer: text.firstChild,
      endOffset: match.index + match[0].length,
    })),
  );
  CSS.highlights?.set("found", ranges.reduce((found, range) => found.add(range), new Highlight()));
}

all(".split").forEach(setUpSplit);
all("#samples:has(#filters)").forEach(setUpSamples);
addEventListener("resize", drawShownCharts);
drawShownCharts();
