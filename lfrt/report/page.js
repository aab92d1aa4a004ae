// Names come from users' files, so text enters the page only as text nodes.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { rows, columns, width, height } = data;
const middle = { row: Math.floor(rows / 2), column: Math.floor(columns / 2) };
const state = { ...middle };
const LUMA_TO_RGB = 255 / 219;
const DRAG_PIXELS = 6; // less than this is a click
const CONTROLS = ["left", "right", "wipe", "focus", "line"];
const NOTICEABLE = 0.01; // of the pixels, moved by a level or more

const HEAT = [[0, 0, 4], [87, 16, 110], [188, 55, 84], [249, 142, 9], [252, 255, 164]];
const VIRIDIS = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const clamp = (x, low, high) => Math.min(high, Math.max(low, x));
const range = (count) => [...Array(count).keys()];
const duration = (ms) => (ms < 1000 ? `${+ms.toPrecision(3)} ms` : `${+(ms / 1000).toPrecision(3)} s`);
const percent = (share) => `${+(100 * share).toPrecision(2)}%`;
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
  const [inputHeight, inputWidth] = data.input_size;
  const given = `${data.input_count} pictures of ${inputWidth}×${inputHeight}`;
  const made = data.scale > 1 ? `${rows * columns} views, ${data.scale} times as large` : `${rows * columns} views`;
  document.title = `${data.scene} · lfrt report`;
  byId("scene").textContent = data.scene;
  byId("summary").textContent = `lfrt took ${given}, shot from neighbouring places, and made ${made}` +
    `${data.copied ? ": the scene as it looks from every place between the cameras" : ""}.` +
    (data.psnr ? " The scene's true views were held back, to score the result." : " There are no true views to score them against.");
  byId("inputs").append(...Object.entries(data.inputs).map(([place, src]) =>
    figure(`${place[0].toUpperCase()}${place.slice(1)} ${data.copied ? "camera" : "input"}`,
      make("img", { src, alt: `The ${place} input` }))));
  byId("subtitle").textContent = `The model ${data.model}, run by ${data.engine}, using ${data.device}. ` +
    `The result is ${rows}×${columns} views of ${width}×${height}` +
    (data.border ? `, scored without a ${data.border}-pixel border.` : ".");
  const gain = data.psnr - data.plain_psnr;
  const plain = data.scale > 1 ? "a bicubic enlargement" : "a plain cross-fade of the cameras";
  const cards = [
    ["Closeness to the truth", data.psnr && decibels(data.psnr, 2), "PSNR of brightness. Higher is better, and errors are hard to see above 40."],
    ["Gain from the network", data.psnr && `${gain < 0 ? "" : "+"}${gain.toFixed(2)} dB`, `Over ${plain}. Each 6 dB halves the error.`],
    ["Likeness of detail", data.ssim?.toFixed(4), "SSIM against the truth, where 1 is identical."],
    ["Pixels that lfrt changes", data.fidelity && percent(data.fidelity.moved), "By one level in 255 or more, against the original network in PyTorch."],
    ["Time for one frame", duration(data.ms), `For all ${rows * columns} views.`],
  ];
  for (const [title, value, meaning] of cards.filter(([, value]) => value)) {
    byId("headline").append(make("div", {}, make("dt", {}, title),
      make("dd", { className: "value" }, value), make("dd", { className: "quiet" }, meaning)));
  }
}

function showFidelity() {
  byId("fidelity-section").hidden = !data.fidelity;
  if (!data.fidelity) return;
  const { moved, largest } = data.fidelity;
  const most = `${+largest.toPrecision(2)} of 255 levels`;
  byId("fidelity-answer").textContent = moved === 0 ? `No. No pixel moves by more than ${most}.` :
    `${moved < NOTICEABLE ? "Hardly" : "Yes"}. ${percent(moved)} of the pixels move by a level or more, and the worst one by ${most}.`;
  byId("fidelity").hidden = moved === 0; // its map would show only rounding
}

const isCamera = (u, v) => data.copied && data.cameras[u][v];

// Black or white, whichever has more contrast by WCAG's measure.
function inkOn(colour) {
  const [r, g, b] = colour.map((level) => (level <= 10 ? level / 3294 : ((level / 255 + 0.055) / 1.055) ** 2.4));
  return 0.2126 * r + 0.7152 * g + 0.0722 * b > 0.179 ? "#000" : "#fff";
}

function showGrid() {
  const cells = range(rows * columns).map((i) => [Math.floor(i / columns), i % columns]);
  const score = ([u, v]) => data.each_psnr?.[u][v];
  const ranked = cells.filter((cell) => !isCamera(...cell)).sort((a, b) => score(a) - score(b));
  const [low, high] = [score(ranked[0]), score(ranked.at(-1))];
  byId("grid-title").textContent = data.each_psnr ? "Each view's closeness to the truth" : "Choose a view";
  byId("grid-note").textContent = `${data.each_psnr ? "In dB. " : ""}Click one, or use the arrow keys.` +
    (data.copied ? " “cam” is a camera's own picture." : "");
  byId("grid").style.gridTemplateColumns = `repeat(${columns}, 1fr)`;
  for (const [u, v] of cells) {
    const cell = make("button", { title: `View ${u}, ${v}`, onclick: () => choose(u, v) });
    if (isCamera(u, v)) cell.textContent = "cam";
    else if (data.each_psnr) {
      const colour = shade(VIRIDIS, 0.15 + (0.7 * (score([u, v]) - low)) / Math.max(high - low, 0.5));
      cell.textContent = score([u, v]).toFixed(1);
      Object.assign(cell.style, { background: `rgb(${colour})`, color: inkOn(colour) });
    }
    cell.ariaLabel = `${cell.title} ${cell.textContent}`;
    byId("grid").append(cell);
  }
  byId("worst").hidden = !data.each_psnr;
  if (!data.each_psnr) return;
  byId("worst").onclick = () => {
    choose(...ranked[0]);
    byId("error-box").scrollIntoView({ block: "nearest" });
  };
  byId("worst").textContent = `Show the worst view: ${ranked[0].join(", ")}, at ${decibels(low, 1)}`;
  return ranked[0];
}

function showDisparity() {
  const found = data.disparity;
  byId("disparity-section").hidden = byId("focus-controls").hidden = byId("focus-hint").hidden = !found;
  for (const [name, src] of Object.entries(found?.maps ?? {})) {
    const [low, high] = found.range.map((end) => end.toFixed(1));
    const ends = found.near > 0 ? ["far", "near"] : ["near", "far"];
    const picture = make("img", { src, alt: `Disparity from ${name}` });
    byId("disparity").append(figure(name, picture, legend(VIRIDIS, `${low} ${ends[0]}`, `${ends[1]} ${high} pixels`)));
  }
  if (found?.median === undefined) return;
  byId("agreement").textContent = `The two differ by ${found.median.toFixed(3)} pixels at the ` +
    `median, and by more than 0.07 on ${(100 * found.bad).toFixed(1)}% of the frame.`;
}

const points = data.points.toSorted((a, b) => a.ms - b.ms);

function showPoints() {
  const row = (tag, cells, className = "") =>
    byId("points").append(make("tr", { className }, ...cells.map((cell) => make(tag, {}, cell))));
  const scored = (cell) => (data.psnr ? [cell()] : []);
  row("th", ["Run by", "Time", ...scored(() => "Quality")]);
  points.forEach(({ name, ms, db, shown }, i) =>
    row("td", [`${i + 1}\u2002${name}`, duration(ms), ...scored(() => decibels(db, 2))], shown ? "shown" : ""));
  byId("chart-title").textContent = data.psnr ? "Speed against quality" : "Speed";
  byId("chart").toggleAttribute("hidden", !data.psnr);
  byId("chart-note").textContent = "Each way to run this model on the machine that made the report. " +
    (data.psnr ? "Quality is closeness to the truth, so the top left is best. " : "") +
    "FP32 is full precision. BF16, FP16 and INT8 use fewer bits, to go faster.";
}

// It is drawn at its real width, so that its text keeps its size on a phone.
function drawChart() {
  if (!data.psnr) return;
  const chart = byId("chart");
  const draw = (tag, attributes, text = "") => {
    const element = document.createElementNS(chart.namespaceURI, tag);
    for (const pair of Object.entries(attributes)) element.setAttribute(...pair);
    chart.appendChild(element).textContent = text;
  };
  chart.replaceChildren();
  const [left, right, top, bottom] = [68, chart.clientWidth - 28, 16, 250];
  const [fastest, slowest] = [points[0].ms / 1.4, points.at(-1).ms * 1.4];
  const scores = points.map((point) => point.db);
  const spare = Math.max(0.05, (Math.max(...scores) - Math.min(...scores)) / 5);
  const [low, high] = [Math.min(...scores) - spare, Math.max(...scores) + spare];
  const x = (ms) => left + ((right - left) * Math.log(ms / fastest)) / Math.log(slowest / fastest);
  const y = (db) => bottom - ((bottom - top) * (db - low)) / (high - low);
  for (const step of range(4)) {
    const [ms, db] = [fastest * (slowest / fastest) ** (step / 3), low + ((high - low) * step) / 3];
    draw("line", { x1: x(ms), x2: x(ms), y1: bottom, y2: top });
    draw("line", { x1: left, x2: right, y1: y(db), y2: y(db) });
    draw("text", { x: x(ms), y: bottom + 20 }, duration(+ms.toPrecision(2)));
    draw("text", { x: left - 25, y: y(db) + 4 }, db.toFixed(2));
  }
  draw("text", { x: (left + right) / 2, y: bottom + 42 }, "Time for one frame");
  draw("text", { transform: `translate(12 ${(top + bottom) / 2}) rotate(-90)` }, "Quality, in dB");
  // A badge that would hide another moves sideways, so that the best one is still the highest.
  const badges = [];
  for (const { ms, db } of points) {
    const places = range(18).map((n) => x(ms) + 26 * Math.ceil(n / 2) * (-1) ** (n + 1));
    const isFree = (at) => at >= left && at <= right + 14 && badges.every(([bx, by]) => Math.hypot(bx - at, by - y(db)) > 24);
    badges.push([places.find(isFree) ?? x(ms), y(db)]);
    draw("line", { x1: x(ms), x2: badges.at(-1)[0], y1: y(db), y2: y(db), class: "leader" });
  }
  badges.forEach(([cx, cy], i) => {
    draw("circle", { cx, cy, r: 11, class: points[i].shown ? "shown" : "" });
    draw("text", { x: cx, y: cy + 4, class: "number" }, i + 1);
  });
}

const [views, errors] = await Promise.all([loadStacks(data.views), loadStacks(data.errors)]);
const blank = (across = width, down = height) => make("canvas", { width: across, height: down });
const picture = Object.assign(byId("picture"), { width, height });
const pixelsOf = (image) => {
  const pen = blank().getContext("2d");
  pen.drawImage(image, 0, 0);
  return [pen, pen.getImageData(0, 0, width, height)];
};

// What each stored level of the difference from PyTorch means, in full scales of its map.
const differences = range(256).map((level) => Math.sinh((level / 127.5 - 1) * data.error_reach));

// The engine's picture less the stored difference, so that a wipe shows only what truly differs.
function pytorchsView(index) {
  const [[pen, pixels], [, apart]] = [views.lfrt, errors.PyTorch].map((stack) => pixelsOf(stack[index]));
  const scale = 255 * data.error_scales.PyTorch * LUMA_TO_RGB;
  for (let i = 0; i < pixels.data.length; i++) if (i % 4 < 3) pixels.data[i] -= differences[apart.data[i]] * scale;
  pen.putImageData(pixels, 0, 0);
  return pen.canvas;
}

if (errors.PyTorch) views.PyTorch = new Proxy([], { get: (made, index) => (made[index] ??= pytorchsView(index)) });
const names = ["lfrt", "PyTorch", ...Object.keys(data.views).slice(1)].filter((name) => views[name]);
const [levels] = data.disparity ? (await loadStacks({ one: [data.disparity.levels] })).one : [];
const current = (stack) => stack[state.row * columns + state.column];

// Running means, first along each row of views, since a canvas holds only 8 bits.
function refocused(stack, disparity) {
  const [whole, row] = [blank(), blank()].map((canvas) => canvas.getContext("2d"));
  for (const u of range(rows)) {
    row.globalAlpha = 1;
    row.drawImage(stack[u * columns + middle.column], 0, 0);
    for (const v of range(columns)) {
      row.globalAlpha = 1 / (v + 1);
      row.drawImage(stack[u * columns + v], (v - middle.column) * disparity, 0);
    }
    if (u === 0) whole.drawImage(stack[middle.row * columns + middle.column], 0, 0);
    whole.globalAlpha = 1 / (u + 1);
    whole.drawImage(row.canvas, 0, (u - middle.row) * disparity);
  }
  closeGaps(whole, disparity);
  return whole.canvas;
}

// Far from the focus, the mean is a mesh of copies. A box as wide as their gap joins them.
function closeGaps(pen, focus) {
  const [pixels, shades] = [pen.getImageData(0, 0, width, height), pixelsOf(levels)[1].data];
  const [low, high] = data.disparity.range;
  const reach = range(256).map((level) => Math.floor(Math.abs(low + ((high - low) * level) / 255 - focus) / 2 + 0.25));
  for (const [lines, length, lineStep, step] of [[height, width, 4 * width, 4], [width, height, 4, 4 * width]]) {
    const sums = new Uint32Array(length + 1);
    for (let line = 0; line < lines; line++) {
      for (let start = line * lineStep; start < line * lineStep + 3; start++) {
        for (let i = 0; i < length; i++) sums[i + 1] = sums[i] + pixels.data[start + i * step];
        for (let i = 0; i < length; i++) {
          const radius = Math.min(reach[shades[start + i * step]], i, length - 1 - i);
          pixels.data[start + i * step] = (sums[i + radius + 1] - sums[i - radius]) / (2 * radius + 1);
        }
      }
    }
  }
  pen.putImageData(pixels, 0, 0);
}

// The slider is off below 0, and then runs from near to far, and the disparity map from low to high.
const fromNear = (share) => (data.disparity.near > 0 ? 1 - share : share);

function drawPicture() {
  const [pen, wipe] = [picture.getContext("2d"), +byId("wipe").value];
  const [low, high] = data.disparity?.range ?? [];
  const focus = levels && byId("focus").value >= 0 ? low + (high - low) * fromNear(+byId("focus").value) : null;
  for (const [half, from, to] of [["left", 0, wipe * width], ["right", wipe * width, width]]) {
    const stack = views[byId(half).value];
    const source = focus === null ? current(stack) : refocused(stack, focus);
    pen.drawImage(source, from, 0, to - from, height, from, 0, to - from, height);
    Object.assign(byId(`${half}-name`), { textContent: byId(half).value, hidden: to - from < width / 6 });
  }
  const thin = width / picture.clientWidth;
  Object.assign(pen, { fillStyle: "#fff", shadowColor: "#000", shadowBlur: 4 * thin });
  pen.fillRect(wipe * width - thin, 0, 2 * thin, height);
  pen.beginPath();
  pen.arc(wipe * width, height - 18 * thin, 11 * thin, 0, 2 * Math.PI);
  pen.fill();
  pen.shadowBlur = 0;
  byId("place").textContent = focus === null ? `View ${state.row}, ${state.column}` : `All views, in focus at ${focus.toFixed(2)} pixels a view`;
}

const heat = range(256).map((level) => shade(HEAT, level / 255));

function errorMap(name, caption) {
  const [pen, pixels] = pixelsOf(current(errors[name]));
  const size = (level) => (name === "PyTorch" ? Math.min(255, Math.round(255 * Math.abs(differences[level]))) : level);
  for (let i = 0; i < pixels.data.length; i += 4) pixels.data.set(heat[size(pixels.data[i])], i);
  pen.putImageData(pixels, 0, 0);
  const [top, largest] = [data.error_scales[name], data.largest_errors[name][state.row][state.column]]
    .map((error) => +(255 * error).toPrecision(2));
  return figure(`${caption} The largest here is ${largest}, of 255 levels of brightness.`, pen.canvas,
    legend(HEAT, "0", largest > top ? `${top} or more` : `${top}`));
}

function drawErrors() {
  const [place, score] = [`${state.row}, ${state.column}`, data.each_psnr?.[state.row][state.column]];
  const verdict = isCamera(state.row, state.column) ? ", a camera's own" : score ? `, at ${decibels(score, 1)}` : "";
  byId("error-title").textContent = `View ${place}${verdict}${place === worst?.join(", ") ? ": the worst" : ""}`;
  const plain = blank();
  plain.getContext("2d").drawImage(current(views.lfrt), 0, 0);
  byId("error").replaceChildren(errors.Truth ? errorMap("Truth", "Its error against the truth. Brighter is worse.") : plain);
  if (errors.PyTorch) byId("fidelity").replaceChildren(errorMap("PyTorch", `The difference in view ${place}.`));
}

function drawSlices() {
  const [y, x] = [height, width].map((size) => Math.round(byId("line").value * (size - 1)));
  byId("slices").replaceChildren(...Object.keys(data.views).flatMap((name) => {
    const stack = views[name];
    const [across, down] = [blank(width, columns), blank(height, rows)].map((canvas) => canvas.getContext("2d"));
    down.setTransform(0, 1, 1, 0, 0, 0);
    for (const v of range(columns)) across.drawImage(stack[state.row * columns + v], 0, y, width, 1, 0, v, width, 1);
    for (const u of range(rows)) down.drawImage(stack[u * columns + state.column], x, 0, 1, height, u, 0, 1, height);
    const slices = [figure(`${name}, pixel row ${y}`, across.canvas), figure(`${name}, pixel column ${x}`, down.canvas)];
    return slices.filter((_, axis) => [columns, rows][axis] > 1);
  }));
}

function choose(row, column) {
  Object.assign(state, { row: clamp(row, 0, rows - 1), column: clamp(column, 0, columns - 1) });
  byId("focus").value = byId("focus").min;
  [...byId("grid").children].forEach((cell, i) => {
    const chosen = i === state.row * columns + state.column;
    Object.assign(cell, { ariaPressed: chosen, tabIndex: chosen ? 0 : -1 });
  });
  drawAll();
}

function drawAll() {
  drawPicture();
  drawErrors();
  drawSlices();
  drawChart();
}

function focusAt(across, down) {
  const [x, y] = [across * width, down * height].map(Math.floor);
  byId("focus").value = fromNear(pixelsOf(levels)[1].data[4 * (y * width + x)] / 255);
  drawPicture();
}

picture.onpointerdown = (start) => {
  const [box, { row, column }] = [picture.getBoundingClientRect(), state];
  const wiping = Math.abs(start.clientX - box.left - byId("wipe").value * box.width) < 24 && box.bottom - start.clientY < 44;
  const steps = (distance) => Math.round((distance * 1.5 * Math.max(rows, columns)) / box.width);
  let dragged = false;
  picture.setPointerCapture(start.pointerId);
  picture.onpointermove = ({ clientX, clientY }) => {
    const [across, down] = [clientX - start.clientX, clientY - start.clientY];
    // A finger that sets off up or down is scrolling the page.
    const isScrolling = start.pointerType === "touch" && Math.abs(down) > Math.abs(across);
    dragged ||= Math.hypot(across, down) > DRAG_PIXELS && !isScrolling;
    if (!dragged) return;
    if (!wiping) return choose(row + steps(down), column + steps(across));
    byId("wipe").value = (clientX - box.left) / box.width;
    drawPicture();
  };
  picture.onpointerup = () =>
    dragged || wiping || (levels && focusAt((start.clientX - box.left) / box.width, (start.clientY - box.top) / box.height));
};
picture.onlostpointercapture = () => (picture.onpointermove = picture.onpointerup = null);

function isInSight(element) {
  const { top, bottom } = element.getBoundingClientRect();
  return bottom > 0 && top < innerHeight;
}

// A slider or a list keeps its own arrow keys, and they scroll the page where no view is in sight.
document.onkeydown = (event) => {
  const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  const isForOthers = event.altKey || event.ctrlKey || event.metaKey || event.target.matches("input, select");
  if (!move || isForOthers || (move[0] && ![picture, byId("grid")].some(isInSight))) return;
  event.preventDefault();
  choose(state.row + move[0], state.column + move[1]);
  if (byId("grid").contains(event.target)) byId("grid").children[state.row * columns + state.column].focus();
};

// The page's own entry in the history holds the controls, so that Back finds them as they were.
function remember() {
  history.replaceState({ ...state, values: CONTROLS.map((id) => byId(id).value) }, "");
}

function restore({ row, column, values = [] }) {
  choose(row, column);
  values.forEach((value, i) => (byId(CONTROLS[i]).value = value));
  drawAll();
}

for (const kind of ["change", "click", "pointerup", "keydown"]) window.addEventListener(kind, remember);
for (const half of ["left", "right"]) byId(half).append(...names.map((name) => new Option(name)));
byId("right").selectedIndex = names.length - 1;
for (const id of CONTROLS) byId(id).oninput = id === "line" ? drawSlices : drawPicture;
byId("plain-note").textContent = {
  "Cross-fade": "“Cross-fade” only mixes the cameras' pictures, to show what the network adds.",
  Bicubic: "“Bicubic” is a plain enlargement, to show what the network adds.",
}[names.at(-1)] ?? "";
document.documentElement.style.setProperty("--aspect", width / height);

showHeadline();
showFidelity();
const worst = showGrid();
showDisparity();
showPoints();
restore(history.state ?? (worst ? { row: worst[0], column: worst[1] } : middle));
window.onresize = drawAll;
document.body.dataset.ready = "";
