// Names come from users' files, so text enters the page only as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { side, width, height } = data;
const middle = Math.floor(side / 2);
const state = { row: middle, column: middle, refocused: false };

const HEAT = [[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]];
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const clamp = (x, low, high) => Math.min(high, Math.max(low, x));
const range = (count) => [...Array(count).keys()];
const duration = (ms) => (ms < 1000 ? `${+ms.toPrecision(3)} ms` : `${+(ms / 1000).toPrecision(3)} s`);
const decibels = (db, digits) => (db >= 120 ? "≥ 120 dB" : `${db.toFixed(digits)} dB`);

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function shade(colours, share) {
  const place = clamp(share, 0, 0.9999) * (colours.length - 1);
  const [below, above] = colours.slice(Math.floor(place));
  return below.map((value, i) => Math.round(value + (above[i] - value) * (place % 1)));
}

function figure(caption, picture, ...more) {
  return make("figure", {}, make("figcaption", {}, caption), picture, ...more);
}

function legend(colours, low, high) {
  const bar = make("i");
  bar.style.background = `linear-gradient(90deg, ${colours.map((c) => `rgb(${c})`)})`;
  return make("div", { className: "legend" }, low, bar, high);
}

async function loadStacks(stacks) {
  const load = (src) => new Promise((done) => make("img", { src, onload: (e) => done(e.target) }));
  const named = Object.entries(stacks).map(async ([n, s]) => [n, await Promise.all(s.map(load))]);
  return Object.fromEntries(await Promise.all(named));
}

function showHeadline() {
  document.title = `${data.scene} · lfrt report`;
  byId("scene").textContent = data.scene;
  byId("subtitle").textContent =
    `${data.model} on ${data.engine} · ${side}×${side} views of ${width}×${height}` +
    (data.border ? ` · scored without a ${data.border}-pixel border` : "");
  const gain = data.psnr - data.plain_psnr;
  const cards = [
    ["Y PSNR", data.psnr && decibels(data.psnr, 2)],
    [`Over a plain ${data.plain.toLowerCase()}`, data.psnr && `${gain < 0 ? "" : "+"}${gain.toFixed(2)} dB`],
    ["SSIM", data.ssim?.toFixed(4)],
    ["Against PyTorch", data.fidelity_db && decibels(data.fidelity_db, 0)],
    ["One frame", duration(data.ms)],
  ];
  for (const [title, value] of cards.filter(([, value]) => value)) {
    byId("headline").append(make("div", {}, make("dt", {}, title), make("dd", {}, value)));
  }
}

function showGrid() {
  const isCamera = (u, v) => data.copied && data.cameras.includes(u) && data.cameras.includes(v);
  const cells = range(side * side).map((i) => [Math.floor(i / side), i % side]);
  const scores = cells.filter((c) => !isCamera(...c)).map(([u, v]) => data.each_psnr?.[u][v]);
  const [low, high] = [Math.min(...scores), Math.max(...scores)];
  byId("grid-title").textContent = data.each_psnr ? "Y PSNR of each view" : "Views";
  byId("grid").style.gridTemplateColumns = `repeat(${side}, 1fr)`;
  for (const [u, v] of cells) {
    const cell = make("button", { title: `View ${u}, ${v}`, onclick: () => choose(u, v) });
    if (isCamera(u, v)) cell.textContent = "cam";
    else if (data.each_psnr) {
      const share = (data.each_psnr[u][v] - low) / Math.max(high - low, 0.5);
      cell.textContent = data.each_psnr[u][v].toFixed(1);
      cell.style.background = `rgb(${shade(VIRIDIS, 0.15 + 0.7 * share)})`;
      cell.style.color = share > 0.6 ? "#000" : "#fff";
    }
    byId("grid").append(cell);
  }
}

function showDisparity() {
  const found = data.disparity;
  byId("disparity-section").hidden = !found;
  for (const [name, src] of Object.entries(found?.maps ?? {})) {
    const [low, high] = found.range.map((end) => end.toFixed(1));
    const picture = make("img", { src, alt: `Disparity from: ${name}` });
    byId("disparity").append(figure(name, picture, legend(VIRIDIS, low, `${high} pixels a view`)));
  }
  if (found?.median === undefined) return;
  byId("agreement").textContent = `The two differ by ${found.median.toFixed(3)} pixels at the ` +
    `median, and by more than 0.07 on ${(100 * found.bad).toFixed(1)}% of the frame.`;
}

function showChart() {
  const points = data.points.toSorted((a, b) => a.ms - b.ms);
  const draw = (tag, attributes, text = "") => {
    const element = document.createElementNS(byId("chart").namespaceURI, tag);
    for (const pair of Object.entries(attributes)) element.setAttribute(...pair);
    byId("chart").appendChild(element).textContent = text;
  };
  const [fastest, slowest] = [points[0].ms / 1.4, points.at(-1).ms * 1.4];
  const scores = points.map((point) => point.db);
  const spare = Math.max(0.05, (Math.max(...scores) - Math.min(...scores)) / 5);
  const [low, high] = [Math.min(...scores) - spare, Math.max(...scores) + spare];
  const x = (ms) => 60 + (450 * Math.log(ms / fastest)) / Math.log(slowest / fastest);
  const y = (db) => 280 - (265 * (db - low)) / (high - low);
  for (const step of range(5)) {
    const [ms, db] = [fastest * (slowest / fastest) ** (step / 4), low + ((high - low) * step) / 4];
    draw("line", { x1: x(ms), x2: x(ms), y1: y(low), y2: y(high) });
    draw("line", { x1: x(fastest), x2: x(slowest), y1: y(db), y2: y(db) });
    draw("text", { x: x(ms), y: 302 }, duration(+ms.toPrecision(2)));
    draw("text", { x: 28, y: y(db) + 4 }, db.toFixed(2));
  }
  const row = (tag, cells, className = "") =>
    byId("points").append(make("tr", { className }, ...cells.map((cell) => make(tag, {}, cell))));
  row("th", ["Back end", "One frame", "Y PSNR"]);
  points.forEach(({ name, ms, db, shown }, i) => {
    draw("circle", { cx: x(ms), cy: y(db), r: 11, class: shown ? "shown" : "" });
    draw("text", { x: x(ms), y: y(db) + 4, class: "number" }, i + 1);
    row("td", [`${i + 1}\u2002${name}`, duration(ms), decibels(db, 3)], shown ? "shown" : "");
  });
  byId("chart-note").textContent = "This scene, whole, on the machine that made the report. " +
    `Quality is against ${data.psnr ? "the truth" : "the engine shown above"}.`;
}

const [views, errors] = await Promise.all([loadStacks(data.views), loadStacks(data.errors)]);
const blank = (across = width, down = height) => make("canvas", { width: across, height: down });
const picture = Object.assign(byId("picture"), { width, height });
const current = (stack) => stack[state.row * side + state.column];

// Running means, first along each row of views, since a canvas holds only 8 bits.
function refocused(stack, disparity) {
  const [whole, row] = [blank(), blank()].map((canvas) => canvas.getContext("2d"));
  for (const u of range(side)) {
    row.globalAlpha = 1;
    row.drawImage(stack[u * side + middle], 0, 0);
    for (const v of range(side)) {
      row.globalAlpha = 1 / (v + 1);
      row.drawImage(stack[u * side + v], (middle - v) * disparity, 0);
    }
    if (u === 0) whole.drawImage(stack[middle * side + middle], 0, 0);
    whole.globalAlpha = 1 / (u + 1);
    whole.drawImage(row.canvas, 0, (middle - u) * disparity);
  }
  return whole.canvas;
}

function drawPicture() {
  const [pen, cut, focus] = [picture.getContext("2d"), byId("wipe").value * width, +byId("focus").value];
  for (const [half, from, to] of [["left", 0, cut], ["right", cut, width]]) {
    const stack = views[byId(half).value];
    const source = state.refocused ? refocused(stack, focus) : current(stack);
    pen.drawImage(source, from, 0, to - from, height, from, 0, to - from, height);
    byId(`${half}-name`).textContent = byId(half).value;
  }
  const thin = Math.max(1, width / 400);
  pen.fillStyle = "#fff";
  pen.fillRect(cut - thin / 2, 0, thin, height);
  pen.beginPath();
  pen.arc(cut, height / 2, 6 * thin, 0, 2 * Math.PI);
  pen.fill();
  byId("focus-value").value = state.refocused ? `${focus.toFixed(2)} pixels a view` : "one view";
}

const heat = range(256).map((level) => shade(HEAT, level / 255));

function drawErrors() {
  byId("error-section").hidden = !Object.keys(errors).length;
  byId("errors").replaceChildren(...Object.entries(errors).map(([name, stack]) => {
    const pen = blank().getContext("2d");
    pen.drawImage(current(stack), 0, 0);
    const pixels = pen.getImageData(0, 0, width, height);
    for (let i = 0; i < pixels.data.length; i += 4) pixels.data.set(heat[pixels.data[i]], i);
    pen.putImageData(pixels, 0, 0);
    const top = `${+(255 * data.error_scales[name]).toPrecision(2)}`;
    return figure(`Against ${name === "Truth" ? "the truth" : name}`, pen.canvas, legend(HEAT, "0", top));
  }));
}

function drawSlices() {
  const [y, x] = [height, width].map((size) => Math.round(byId("line").value * (size - 1)));
  byId("slices").replaceChildren(...Object.entries(views).flatMap(([name, stack]) => {
    const [across, down] = [width, height].map((size) => blank(size, side).getContext("2d"));
    down.setTransform(0, 1, 1, 0, 0, 0);
    for (const i of range(side)) {
      across.drawImage(stack[state.row * side + i], 0, y, width, 1, 0, i, width, 1);
      down.drawImage(stack[i * side + state.column], x, 0, 1, height, i, 0, 1, height);
    }
    return [figure(`${name}, pixel row ${y}`, across.canvas), figure(`${name}, pixel column ${x}`, down.canvas)];
  }));
}

function choose(row, column) {
  Object.assign(state, { row: clamp(row, 0, side - 1), column: clamp(column, 0, side - 1), refocused: false });
  [...byId("grid").children].forEach((cell, i) => (cell.ariaPressed = i === state.row * side + state.column));
  drawPicture();
  drawErrors();
  drawSlices();
}

picture.onpointerdown = (start) => {
  const [box, { row, column }] = [picture.getBoundingClientRect(), state];
  const wiping = Math.abs(start.clientX - box.left - byId("wipe").value * box.width) < 14;
  const steps = (distance) => Math.round((distance * 1.5 * side) / box.width);
  picture.setPointerCapture(start.pointerId);
  picture.onpointermove = ({ clientX, clientY }) => {
    if (!wiping) return choose(row + steps(clientY - start.clientY), column + steps(clientX - start.clientX));
    byId("wipe").value = (clientX - box.left) / box.width;
    drawPicture();
  };
};
picture.onlostpointercapture = () => (picture.onpointermove = null);
picture.onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!move) return;
  event.preventDefault();
  choose(state.row + move[0], state.column + move[1]);
};
for (const half of ["left", "right"]) byId(half).append(...Object.keys(views).map((n) => new Option(n)));
byId("right").selectedIndex = Object.keys(views).length - 1;
for (const id of ["left", "right", "wipe"]) byId(id).oninput = drawPicture;
byId("line").oninput = drawSlices;
byId("focus").oninput = () => {
  state.refocused = true;
  drawPicture();
};

showHeadline();
showGrid();
showDisparity();
showChart();
choose(middle, middle);
document.body.dataset.ready = "";
