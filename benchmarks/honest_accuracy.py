"""Whether the test accuracy that a run reports holds for objects that it has never seen.

    python benchmarks/honest_accuracy.py CLONES [--sets tiles,video] [--seeds 3] [--time 30s]

CLONES is a folder with clones of the repositories in `SETS`. Each set has several pictures of each object, and the
script knows which. It keeps a third of the objects back, and gives the others to netcarve in class folders, under
random names. The run's test accuracy is then compared with its model's accuracy on the objects that were kept back.
The baseline is the same run with --no-near-duplicates.
"""

import argparse
import io
import re
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
from measuring import print_row
from PIL import Image, ImageEnhance

import netcarve

BILINEAR = Image.Resampling.BILINEAR
SIDE = 160


def opened(path):
    return Image.open(path).convert("RGB").resize((SIDE, SIDE), BILINEAR)


def tiles(clones, rng):
    """Up to six exposures of each magnetic tile. Their numbers are close, and their exposures count upwards."""
    for folder in sorted(clones.glob("Magnetic-tile-defect-datasets./MT_*")):
        shots = sorted((*map(int, re.findall(r"\d+", path.stem)[::-1]), path) for path in folder.glob("*/*.jpg"))
        tile, last_number, last_exposure = 0, 0, 0
        for number, exposure, path in shots:
            if exposure <= last_exposure or number > last_number + 400:
                tile = number
            last_number, last_exposure = number, exposure
            yield folder.name, tile, Image.open(path)


def scans(clones, rng):
    """Brain scans, which their publisher has turned, shifted and flipped seven to ten times each."""
    for path in sorted(clones.glob("Brain-Tumor-Detection/augmented data/*/*.jpg")):
        yield path.parent.name, path.name.rsplit("_", 2)[0], opened(path)


def flowers(clones, rng):
    """A Roboflow export, with five cropped, turned and partly covered copies of each photograph."""
    for folder in sorted(clones.glob("CLIP/CurrentDataSet/train/*")):
        for path in sorted(folder.glob("*.jpg"))[:1000]:
            yield folder.name, path.name.partition(".rf.")[0], opened(path)


def altered(image, rng):
    """Return a copy that is exposed and compressed anew, and mostly shifted, cropped, or turned and mirrored."""
    side = image.width
    kind = rng.choice(["light", "shift", "crop", "turn"])
    if kind == "shift":
        image = image.rotate(0, translate=tuple(np.round(rng.uniform(-0.08, 0.08, 2) * side)))
    if kind == "turn":
        image = image.rotate(rng.uniform(-15, 15), BILINEAR)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if rng.random() < 0.5 else image
    if kind in ("crop", "turn"):
        size = rng.uniform(0.75, 1) * side * rng.uniform(0.95, 1, 2)
        corner = rng.random(2) * (side - size)
        image = image.resize((side, side), BILINEAR, (*corner, *(corner + size)))
    file = io.BytesIO()
    ImageEnhance.Brightness(image).enhance(rng.uniform(0.6, 1.3)).save(file, "JPEG", quality=int(rng.integers(50, 95)))
    return Image.open(file)


def with_copies(sources, rng):
    """Make four altered copies of each of 500 pictures. `sources` are pairs of a label and a path or an array."""
    for number in rng.permutation(len(sources))[:500]:
        label, source = sources[number]
        image = opened(source) if isinstance(source, Path) else Image.fromarray(source)
        for _ in range(4):
            yield label, number, altered(image, rng)


def clothing(clones, rng):
    paths = sorted(clones.glob("clothing-dataset-small/train/*/*.jpg"))
    return with_copies([(path.parent.name, path) for path in paths], rng)


def steel(clones, rng):
    paths = sorted(clones.glob("NEU-DET-Steel-Surface-Defect-Detection/IMAGES/*.jpg"))
    return with_copies([(path.stem.rpartition("_")[0], path) for path in paths], rng)


def fashion(clones, rng):
    """Copies of pictures of 28x28 pixels, which have hardly any detail that look-alikes lack."""
    demo = np.load(Path(netcarve.__file__).parent / "data" / "demo.npz")
    pictures, labels = (demo["x_train"], demo["y_train"])
    return with_copies([(str(label), picture.squeeze()) for label, picture in zip(labels, pictures)], rng)


def video(clones, rng):
    """Twelve noisy frames of a camera that drifts over each of 175 aerial photographs."""
    for path in sorted(clones.glob("RSSCN7/*/*.jpg"))[::16]:
        image = Image.open(path).convert("RGB")
        pose, speed = np.array([80.0, 80.0, 0.0]), np.zeros(3)
        for _ in range(12):
            speed = 0.8 * speed + rng.normal(0, [3, 3, 0.5])
            left, top, degrees = pose = (pose + speed).clip([20, 20, -15], [140, 140, 15])
            frame = image.rotate(degrees, BILINEAR).resize((SIDE, SIDE), BILINEAR, (left, top, left + 240, top + 240))
            noisy = np.asarray(frame) + rng.normal(0, 2, (SIDE, SIDE, 3))
            yield path.parent.name, path.name, Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


SETS = {
    "tiles": (tiles, "abin24/Magnetic-tile-defect-datasets."),
    "scans": (scans, "MohamedAliHabib/Brain-Tumor-Detection"),
    "flowers": (flowers, "KristerMartinez/CLIP"),
    "clothing": (clothing, "alexeygrigorev/clothing-dataset-small"),
    "steel": (steel, "siddhartamukherjee/NEU-DET-Steel-Surface-Defect-Detection"),
    "video": (video, "palewithout/RSSCN7"),
    "fashion": (fashion, None),
}


def write(pictures, folder, rng):
    """Write a third of each class's objects to `new`, and the rest to `given`. Return each given file's object."""
    is_new = {}
    for label in sorted({label for label, _, _ in pictures}):
        sources = list(dict.fromkeys(source for other, source, _ in pictures if other == label))
        is_new |= {(label, sources[index]): turn % 3 == 0 for turn, index in enumerate(rng.permutation(len(sources)))}
    objects = {}
    for label, source, image in pictures:
        path = folder / ("new" if is_new[label, source] else "given") / label / f"{rng.bytes(8).hex()}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, compress_level=1)
        if not is_new[label, source]:
            objects[str(path)] = label, source
    return objects


def pairs(counts):
    return sum(count * (count - 1) for count in counts.values())


def share_of_pairs_found(folder, objects):
    groups = netcarve.inspect(folder, progress=False)["near_duplicates"]["all"]
    return sum(pairs(Counter(objects[name] for name in group)) for group in groups) / pairs(Counter(objects.values()))


def compare(folder, seed, seconds, near_duplicates):
    """Return a run's test accuracy, its interval, and the accuracy on new objects."""
    flags = {"time": seconds, "seed": seed, "metric": "accuracy", "near_duplicates": near_duplicates}
    run = netcarve.search(folder / "given", out=folder / "run", overwrite=True, progress=False, **flags)
    on_new = run.evaluate(folder / "new", near_duplicates=False, progress=False)["accuracy"]
    return run.accuracy["test"], *run.result["accuracy_interval"]["test"], on_new


def summary(outcomes):
    test, low, high, on_new = 100 * np.mean(outcomes, 0)
    inside = sum(low <= on_new <= high for _, low, high, on_new in outcomes)
    return f"{test:.1f} ({low:.0f} to {high:.0f})", f"{on_new:.1f}", f"{inside} of {len(outcomes)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clones", type=Path)
    parser.add_argument("--sets", default=",".join(SETS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--time", default="30s")
    args = parser.parse_args()
    columns = ("test (interval)", "new objects", "inside")
    print_row("set", "pictures", "pairs found", *columns, *(f"baseline: {name}" for name in columns))
    for name in args.sets.split(","):
        pictures = list(SETS[name][0](args.clones, np.random.default_rng(0)))
        grouped, baseline, found = [], [], []
        for seed in range(args.seeds):
            with tempfile.TemporaryDirectory() as place:
                folder = Path(place)
                objects = write(pictures, folder, np.random.default_rng(seed))
                grouped.append(compare(folder, seed, args.time, None))
                baseline.append(compare(folder, seed, args.time, False))
                found.append(share_of_pairs_found(folder / "given", objects))
        print_row(name, len(objects), f"{np.mean(found):.0%}", *summary(grouped), *summary(baseline))


if __name__ == "__main__":
    main()
