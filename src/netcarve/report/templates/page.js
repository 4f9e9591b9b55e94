"use strict";
const REACH = 26; // pixels
const all = (selector) => [...document.querySelectorAll(selector)];

function setUpCopying() {
  for (const button of all(".command button")) {
    button.hidden = false;
    button.addEventListener("click", async () => {
      const code = button.previousElementSibling;
      try {
        await navigator.clipboard.writeText(code.textContent);
        button.textContent = "Copied";
      } catch {
        getSelection().selectAllChildren(code); // a page served over plain HTTP has no clipboard
        button.textContent = "Selected";
      }
      setTimeout(() => (button.textContent = "Copy"), 1500);
    });
  }
}

function setUpFront(chart) {
  const points = all("[data-point]");
  const panels = all("[data-details]");
  const show = (id) => {
    for (const point of points) point.setAttribute("aria-pressed", point.dataset.point === id);
    for (const panel of panels) panel.hidden = panel.dataset.details !== id;
  };
  for (const point of points) {
    point.addEventListener(point instanceof SVGElement ? "focus" : "click", () => show(point.dataset.point));
  }
  // Points may overlap, so the nearest wins, not the one on top.
  const showNearest = (event) => {
    const distances = all("g[data-point]").map((point) => {
      const { x, y, width, height } = point.getBoundingClientRect();
      return [Math.hypot(x + width / 2 - event.clientX, y + height / 2 - event.clientY), point.dataset.point];
    });
    const [distance, id] = distances.sort((a, b) => a[0] - b[0])[0];
    if (distance < REACH) show(id);
  };
  for (const kind of ["pointermove", "pointerdown"]) chart.addEventListener(kind, showNearest);
  show(panels.find((panel) => !panel.hidden).dataset.details);
}

function setUpMatrix(matrix) {
  const { names, totals, cells } = JSON.parse(matrix.dataset.matrix);
  const side = names.length;
  const counts = new Map();
  for (let index = 0; index < cells.length; index += 2) counts.set(cells[index], cells[index + 1]);
  const boxes = all("#matrix td[class]");
  const cursor = matrix.querySelector("i");
  const isolated = (name) => Object.assign(document.createElement("bdi"), { textContent: name });
  let row = 0;
  let column = 0;

  const read = (...place) => {
    [row, column] = place.map((index) => Math.min(Math.max(Math.floor(index), 0), side - 1));
    const answer = row === column ? [" named rightly"] : [" taken for ", isolated(names[column])];
    const count = `: ${counts.get(row * side + column) ?? 0} of ${totals[row]}`;
    document.getElementById("readout").replaceChildren(isolated(names[row]), ...answer, count);
    boxes.forEach((box, index) => box.classList.toggle("read", index === row * side + column));
    if (cursor) {
      const share = (count) => `${(100 * count) / side}%`;
      Object.assign(cursor.style, { top: share(row), left: share(column), width: share(1), height: share(1) });
      cursor.hidden = false;
    }
  };
  const point = (event) => {
    const frame = matrix.getBoundingClientRect();
    const index = boxes.indexOf(event.target);
    if (cursor) read((side * (event.clientY - frame.top)) / frame.height, (side * (event.clientX - frame.left)) / frame.width);
    else if (index >= 0) read(index / side, index % side);
  };
  matrix.addEventListener("pointermove", point);
  matrix.addEventListener("pointerdown", point);
  matrix.addEventListener("keydown", (event) => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (move) {
      event.preventDefault();
      read(row + move[0], column + move[1]);
    }
  });
}

setUpCopying();
all("#front svg").forEach(setUpFront);
all("#matrix").forEach(setUpMatrix);
