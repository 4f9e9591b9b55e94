// An image model for the browser, written by netcarve. It needs the other files of this folder beside it.
//
//   import { load } from "./classifier.js";
//   const classify = await load();
//   const answer = await classify(file);  // a File, a Blob, an img, a video or a canvas
//
// An answer is what `predict.py --json` gives: {class, probability, probabilities}, {labels, probabilities} or {values}.

import * as ort from "./ort.wasm.bundle.min.mjs";
import { prepare } from "./pictures.js";

async function fetched(name) {
  const response = await fetch(new URL(name, import.meta.url));
  if (!response.ok) throw new Error(`${name} cannot be loaded (${response.status})`);
  return response;
}

const sum = (values) => values.reduce((total, value) => total + value, 0);
const argmax = (values) => values.reduce((best, value, index) => (value > values[best] ? index : best), 0);

function unit(vector) {
  const length = Math.sqrt(sum(vector.map((value) => value * value))) + 1e-12;
  return vector.map((value) => value / length);
}

/** `familiar` holds the features' centre and scale, each training picture's usual distance, and then their features. */
function familiarity(scores, features, familiar, rule) {
  const size = features.length;
  const count = (familiar.length - 2 * size) / (size + 1);
  const own = unit(unit(features).map((value, k) => (value - familiar[k]) / familiar[size + k]));
  const cosines = Array.from({ length: count }, (_, row) => {
    const start = 2 * size + count + row * size;
    return own.reduce((total, value, k) => total + value * familiar[start + k], 0);
  });
  const nearest = argmax(cosines);
  const similarity = -Math.log((1.001 - cosines[nearest]) / familiar[2 * size + nearest]);
  return rule.similarity_weight * similarity + rule.score_weight * Math.min(scores[argmax(scores)], rule.score_cap);
}

function probabilitiesOf(scores, kind, temperature) {
  if (kind === "lengths" && !temperature) return scores;
  const logits = scores.map((x) => (kind === "lengths" ? Math.log(Math.max(x, 1e-9)) : x) / (temperature || 1));
  if (kind === "tags") return logits.map((x) => 1 / (1 + Math.exp(-x)));
  const highest = logits[argmax(logits)];
  const weights = logits.map((x) => Math.exp(x - highest));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

function decide(scores, features, about, familiar) {
  const names = about.classes;
  const byName = (values) => Object.fromEntries(names.map((name, index) => [name, values[index]]));
  if (about.scores === "values") return { values: byName(scores) };

  const decision = about.decision ?? {};
  const each = probabilitiesOf(scores, about.scores, decision.temperature);
  const probabilities = byName(each);
  const thresholds = new Map(Object.entries(decision.recall ?? {}).map(([name, rule]) => [name, rule.threshold]));
  if (about.scores === "tags") {
    const labels = names.filter((name) => probabilities[name] >= (thresholds.get(name) ?? 0.5));
    return { labels: labels.sort((one, other) => probabilities[other] - probabilities[one]), probabilities };
  }
  // A class that reaches its threshold comes before all else.
  const reached = [...thresholds.keys()].findLast((name) => probabilities[name] >= thresholds.get(name));
  const name = reached ?? names[argmax(each)];
  const answer = { class: name, probability: probabilities[name], probabilities };
  if (!decision.unknown) return answer;
  const value = familiarity(scores, features, familiar, decision.unknown);
  const unknown = reached === undefined && value < decision.unknown.threshold;
  return { ...answer, class: unknown ? "unknown" : name, unknown, familiarity: value };
}

/** Load the model, and return a function from a picture to its answer. */
export async function load() {
  const about = await (await fetched("model.json")).json();
  ort.env.wasm.numThreads = 1; // more would need special headers from the server
  const session = await ort.InferenceSession.create(await (await fetched("model.onnx")).arrayBuffer());
  const familiar = about.decision?.unknown && new Float32Array(await (await fetched("familiar.bin")).arrayBuffer());
  return async (picture) => {
    const pictures = new ort.Tensor("float32", await prepare(picture, about), [1, ...about.input_shape]);
    const { scores, features } = await session.run({ pictures });
    return decide(Array.from(scores.data), Array.from(features?.data ?? []), about, familiar);
  };
}
