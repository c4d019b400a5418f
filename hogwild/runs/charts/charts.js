// Draws the charts that figures.py describes, with Plotly.
"use strict";

const Charts = (() => {
  const { h, fill } = Parts;
  const DASHES = [
    ["solid", "solid"],
    ["dash", "dashed"],
    ["dot", "dotted"],
  ];
  const OPTIONS = { displayModeBar: false, showTips: false, doubleClick: "reset+autosize" };

  const css = (name) => getComputedStyle(document.documentElement).getPropertyValue(name).trim();
  // Plotly reads a few HTML tags in any text that it is given, links among them.
  const asText = (text) => text.replace(/[&<>]/g, (letter) => `&#${letter.charCodeAt(0)};`);

  function pen(index) {
    const colours = css("--series").split(" ");
    const [dash, border] = DASHES[Math.floor(index / colours.length) % DASHES.length];
    return { color: colours[index % colours.length], dash, border };
  }

  function traces(line, chart, logarithmic) {
    const { color, dash } = pen(line.colour);
    const dots = line.x.length === 1 || (line.dots && line.x.length <= 60);
    const main = {
      x: line.x,
      y: line.y,
      name: asText(line.name),
      mode: dots ? "lines+markers" : "lines",
      line: { color, dash, width: chart.stacked ? 1 : 1.8 },
      marker: { size: 5 },
      ...(chart.stacked && { stackgroup: "all", fillcolor: `${color}88` }),
    };
    if (!line.low) return [main];
    const edge = { x: line.x, mode: "lines", line: { width: 0 }, hoverinfo: "skip" };
    const low = logarithmic ? line.low.map((value, index) => (value > 0 ? value : line.y[index])) : line.low;
    return [{ ...edge, y: low }, { ...edge, y: line.high, fill: "tonexty", fillcolor: `${color}2a` }, main];
  }

  function layout(chart, logarithmic, width) {
    const axis = { gridcolor: css("--grid"), zeroline: false, automargin: true, nticks: 6, exponentformat: "SI" };
    const font = { family: getComputedStyle(document.body).fontFamily, size: 11, color: css("--muted") };
    const mark = { type: "line", yref: "paper", y0: 0, y1: 1, line: { color: css("--red"), width: 1, dash: "dot" } };
    return {
      width,
      height: 210,
      font,
      margin: { l: 46, r: 16, t: 8, b: 28 },
      paper_bgcolor: css("--card"),
      plot_bgcolor: css("--card"),
      showlegend: false,
      hovermode: chart.lines.length > 10 ? "closest" : "x unified",
      hoverlabel: { bgcolor: css("--card"), bordercolor: css("--line"), font: { ...font, color: css("--text") }, namelength: 40 },
      uirevision: String(logarithmic), // A zoom lasts through updates.
      xaxis: { ...axis, showgrid: false, showline: true, linecolor: css("--line"), rangemode: "tozero", hoverformat: ",d", spikecolor: css("--muted"), spikethickness: 1 },
      yaxis: {
        ...axis,
        type: logarithmic ? "log" : "linear",
        hoverformat: ".5~g",
        rangemode: /^(value|train|eval)\//.test(chart.id) ? "normal" : "tozero",
        ticklabelstandoff: 5,
        exponentformat: chart.unit === "samples/s" ? "SI" : "e",
        minexponent: chart.unit === "samples/s" ? 3 : 5,
      },
      shapes: chart.marks.map((step) => ({ ...mark, x0: step, x1: step })),
    };
  }

  class Chart {
    constructor() {
      this.header = h("header.row");
      this.plot = h(".plot");
      this.legend = h(".legend.row");
      this.element = h("section.card.chart", this.header, this.plot, this.legend);
      this.logarithmic = false;
      this.hidden = new Set();
    }

    show(chart) {
      this.chart = chart;
      this.element.dataset.chart = chart.id;
      const flip = () => {
        this.logarithmic = !this.logarithmic;
        this.show(this.chart);
      };
      const scale = { onclick: flip, "aria-pressed": String(this.logarithmic), title: "Logarithmic scale" };
      const unit = h("span.muted.small", chart.unit ? `${chart.unit}, by step` : "by step");
      fill(this.header, h("h3", chart.title), unit, h(`button.quiet.push${chart.stacked ? ".unseen" : ""}`, scale, "log"));
      fill(this.legend, chart.lines.map((line) => this.key(line)));
      this.draw();
    }

    key(line) {
      const { color, border } = pen(line.colour);
      const flip = () => {
        if (!this.hidden.delete(line.name)) this.hidden.add(line.name);
        this.show(this.chart);
      };
      const swatch = h("i", { style: { borderTopColor: color, borderTopStyle: border } });
      return h("button.quiet", { onclick: flip, "data-off": this.hidden.has(line.name) }, swatch, h("span", line.name));
    }

    /** Drawing is the slow part, so it is done only when something has changed. */
    draw() {
      const width = this.element.clientWidth;
      const drawn = JSON.stringify([this.chart, this.logarithmic, [...this.hidden], width, css("--card")]);
      if (!width || drawn === this.drawn) return;
      this.drawn = drawn;
      const lines = this.chart.lines.filter((line) => !this.hidden.has(line.name));
      const data = lines.flatMap((line) => traces(line, this.chart, this.logarithmic));
      Plotly.react(this.plot, data, layout(this.chart, this.logarithmic, width), OPTIONS);
    }
  }

  /** A grid of charts that can be shown anew as their data grows. */
  class Grid {
    constructor() {
      this.element = h(".charts");
      this.charts = new Map();
      this.redraw = () => this.charts.forEach((chart) => chart.show(chart.chart));
      this.resizes = new ResizeObserver(() => requestAnimationFrame(this.redraw));
      this.resizes.observe(this.element);
      addEventListener("themechange", this.redraw);
    }

    show(list) {
      const before = this.charts;
      this.charts = new Map(list.map(({ id }) => [id, before.get(id) ?? new Chart()]));
      for (const [id, chart] of before) if (!this.charts.has(id)) Plotly.purge(chart.plot);
      if (String([...before.keys()]) !== String([...this.charts.keys()])) {
        this.element.replaceChildren(...[...this.charts.values()].map((chart) => chart.element));
      }
      for (const chart of list) this.charts.get(chart.id).show(chart);
    }

    close() {
      this.show([]);
      this.resizes.disconnect();
      removeEventListener("themechange", this.redraw);
    }
  }

  return { Grid };
})();
