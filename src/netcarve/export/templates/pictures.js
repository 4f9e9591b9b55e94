// Turns a picture into a model's input. The arithmetic is Pillow's, so that a page and predict.py see the same pixels.
// An image here is {width, height, channels, bytes}.

const PRECISION = 2 ** 22;

/** Decode a File, a Blob, an img, a video or a canvas, turned upright, as gray, RGB or either with alpha. */
async function decode(source, channels, colourProfiles) {
  const colorSpaceConversion = colourProfiles ? "default" : "none";
  const bitmap = await createImageBitmap(source, { imageOrientation: "from-image", colorSpaceConversion });
  const { width, height } = bitmap;
  const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
  if (channels % 2) {
    context.fillStyle = "white";
    context.fillRect(0, 0, width, height);
  }
  context.drawImage(bitmap, 0, 0);
  bitmap.close();
  const rgba = context.getImageData(0, 0, width, height).data;
  const bytes = new Uint8ClampedArray(width * height * channels);
  for (let from = 0, to = 0; from < rgba.length; from += 4, to += channels) {
    if (channels < 3) {
      bytes[to] = (19595 * rgba[from] + 38470 * rgba[from + 1] + 7471 * rgba[from + 2] + 32768) >> 16;
      if (channels === 2) bytes[to + 1] = rgba[from + 3];
    } else {
      for (let channel = 0; channel < channels; channel++) bytes[to + channel] = rgba[from + channel];
    }
  }
  return { width, height, channels, bytes };
}

/** For each of `count` outputs, return its first input and the weights of the inputs from there on. */
function triangleTaps(size, start, end, count) {
  [start, end] = [start, end].map(Math.fround); // Pillow keeps them in 32 bits
  const scale = Math.fround(end - start) / count;
  const reach = Math.max(scale, 1);
  return Array.from({ length: count }, (_, index) => {
    const centre = start + (index + 0.5) * scale;
    const first = Math.max(0, Math.trunc(centre - reach + 0.5));
    const length = Math.min(size, Math.trunc(centre + reach + 0.5)) - first;
    const weights = Array.from({ length }, (_, k) => Math.max(0, 1 - Math.abs(first + k + 0.5 - centre) / reach));
    return { first, weights };
  });
}

function blockTaps(size, block) {
  return Array.from({ length: Math.ceil(size / block) }, (_, index) => {
    const first = index * block;
    return { first, weights: Array(Math.min(block, size - first)).fill(1) };
  });
}

/** Resample each row, and return the result transposed. Twice, that resizes an image. */
function resampleRows({ width, height, channels, bytes }, taps) {
  const result = new Uint8ClampedArray(taps.length * height * channels);
  taps.forEach(({ first, weights }, x) => {
    const total = weights.reduce((sum, weight) => sum + weight);
    const whole = Int32Array.from(weights, (weight) => 0.5 + (PRECISION * weight) / total);
    for (let y = 0; y < height; y++) {
      for (let channel = 0; channel < channels; channel++) {
        const start = (y * width + first) * channels + channel;
        let sum = PRECISION / 2;
        for (let k = 0; k < whole.length; k++) sum += whole[k] * bytes[start + k * channels];
        result[(x * height + y) * channels + channel] = sum >> 22;
      }
    }
  });
  return { width: height, height: taps.length, channels, bytes: result };
}

/** Resize the middle of an image, which has these sides, to `width` x `height`. */
function resize(image, width, height, keptWidth = image.width, keptHeight = image.height) {
  const taps = (size, kept, count) => triangleTaps(size, (size - kept) / 2, (size + kept) / 2, count);
  const columns = resampleRows(image, taps(image.width, keptWidth, width));
  return resampleRows(columns, taps(image.height, keptHeight, height));
}

/** Pillow decodes a large JPEG file at a half, a quarter or an eighth of its size. Means of blocks come close. */
async function reducedIfJpeg(image, source, leastSide) {
  if (!(source instanceof Blob)) return image;
  const [first, second] = new Uint8Array(await source.slice(0, 2).arrayBuffer());
  const block = [8, 4, 2].find((size) => Math.min(image.width, image.height) >= size * leastSide);
  if (first !== 0xff || second !== 0xd8 || !block) return image;
  return resampleRows(resampleRows(image, blockTaps(image.width, block)), blockTaps(image.height, block));
}

function roundHalfToEven(x) {
  return x % 1 === 0.5 ? 2 * Math.round(x / 2) : Math.round(x);
}

function fitted(image, width, height, mode) {
  if (mode === "crop") {
    const scale = Math.min(image.width / width, image.height / height);
    return resize(image, width, height, scale * width, scale * height);
  }
  if (mode === "pad") {
    const scale = Math.min(width / image.width, height / image.height);
    return resize(image, ...[image.width, image.height].map((side) => Math.max(1, roundHalfToEven(side * scale))));
  }
  return resize(image, width, height);
}

/** Return a picture as C x H x W floats in 0..1. `about` is the content of model.json. */
export async function prepare(source, about) {
  const [channels, height, width] = about.input_shape;
  const decoded = await decode(source, channels, about.resize.colour_profiles);
  const reduced = await reducedIfJpeg(decoded, source, 2 * Math.max(height, width));
  const image = fitted(reduced, width, height, about.resize.mode);
  const [top, left] = [(height - image.height) >> 1, (width - image.width) >> 1];
  const floats = new Float32Array(channels * height * width);
  image.bytes.forEach((byte, index) => {
    const pixel = Math.floor(index / channels);
    const [y, x] = [top + Math.floor(pixel / image.width), left + (pixel % image.width)];
    floats[((index % channels) * height + y) * width + x] = byte / 255;
  });
  return floats;
}
