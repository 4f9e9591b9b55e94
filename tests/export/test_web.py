"""The web folder in Chromium, against predict.py."""

import base64
import functools
import http.server
import json
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support import abridge, shapes

import netcarve
from netcarve.export import predict
from netcarve.export.targets import web

NAMES = ["<img src=x onerror=\"document.title='ran'\">", "__proto__", "caf\u00e9"]
ON_FILE = """
const [bytes, argument, done] = arguments;
const file = new File([Uint8Array.from(atob(bytes), c => c.charCodeAt(0))], "picture");
(async () => { %s })().then(done, error => done(String(error)));
"""


class QuietHandler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def run(browser, quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("web")
    pixels, labels = shapes(450)
    np.savez(folder / "data.npz", x=pixels, y=np.array(NAMES)[labels % 3])
    with pytest.MonkeyPatch.context() as patch:
        abridge(patch)
        run = netcarve.search(folder / "data.npz", out=folder / "run", **quick)
        netcarve.export_run(run, format="web", progress=False)
        netcarve.calibrate(run, unknown=0.4, recall={NAMES[2]: 0.5}, progress=False)
    if not (run.path / "model" / "web" / web.RUNTIME_FILES[0]).exists():
        pytest.skip("npm could not fetch onnxruntime-web")
    return run


@pytest.fixture(scope="module")
def page(browser, run):
    handler = functools.partial(QuietHandler, directory=run.path / "model" / "web")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        browser.get(f"http://127.0.0.1:{server.server_port}/")
        wait(browser, lambda: browser.find_element("id", "file").is_enabled())
        yield browser
        server.shutdown()


def wait(browser, condition):
    from selenium.webdriver.support.wait import WebDriverWait

    WebDriverWait(browser, 30, 0.05).until(lambda _: condition())


def on_file(page, path, code, argument=None):
    return page.execute_async_script(ON_FILE % code, base64.b64encode(Path(path).read_bytes()).decode(), argument)


@pytest.mark.parametrize("mode", ["stretch", "crop", "pad"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_picture_is_prepared_as_predict_py_does(page, mode, channels):
    rng = np.random.default_rng(0)
    noise = Image.fromarray(rng.integers(0, 256, (37, 50, 3), np.uint8))
    noise.save("noise.png")
    noise.resize((7, 9)).save("small.png")
    noise.putalpha(Image.fromarray(rng.integers(0, 256, (37, 50), np.uint8)))
    noise.save("clear.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    noise.convert("RGB").resize((400, 296), Image.Resampling.BICUBIC).save("turned.jpg", exif=turned, quality=95)
    about = {"input_shape": [channels, 12, 15], "resize": {"mode": mode}}
    for name, levels in (("noise.png", 0), ("small.png", 0), ("clear.png", 2), ("turned.jpg", 4)):
        code = "return Array.from(await (await import('./pictures.js')).prepare(file, argument))"
        expected = predict.prepare(name, about["input_shape"], mode).ravel()
        np.testing.assert_allclose(on_file(page, name, code, about), expected, atol=(levels + 0.01) / 255, err_msg=name)


def test_the_module_decides_as_predict_py_does(page, run):
    classifier = predict.Classifier(run.path / "model" / "model.onnx")
    pixels, _ = shapes(24)
    strange = np.random.default_rng(0).integers(0, 256, pixels[:3].shape, np.uint8)
    code = "window.f ??= await (await import('./classifier.js')).load(); return JSON.stringify(await f(file))"
    classes = set()
    for picture in (*pixels, *strange):
        Image.fromarray(picture.squeeze()).save("picture.png")
        answer, expected = json.loads(on_file(page, "picture.png", code)), classifier.answer("picture.png")
        assert answer.pop("probabilities") == pytest.approx(expected.pop("probabilities"), abs=1e-3)
        assert answer == pytest.approx(expected, abs=2e-3)
        classes.add(answer["class"])
    assert classes == {*NAMES, "unknown"}


def test_the_page_answers_a_dropped_picture_a_bad_file_and_the_camera(page, run):
    def shown(element):
        return page.find_element("id", element).text

    Image.fromarray(shapes(1)[0][0].squeeze()).save("picture.png")
    Path("text.png").write_text("no picture")
    drop = """const dataTransfer = new DataTransfer(); dataTransfer.items.add(file);
        document.dispatchEvent(new DragEvent("drop", {dataTransfer}))"""
    on_file(page, "picture.png", drop)
    expected, _ = predict.Classifier(run.path / "model" / "model.onnx")("picture.png")
    wait(page, lambda: shown("answer") == expected)
    assert all(name in shown("details") for name in NAMES) and page.title == "Classify a picture"
    on_file(page, "text.png", drop)
    wait(page, lambda: "cannot be read" in shown("answer"))
    page.find_element("id", "camera").click()
    wait(page, lambda: "%" in shown("details"))
    page.find_element("id", "camera").click()
    assert shown("camera") == "Use the camera"


def test_without_npm_the_folder_is_written_with_a_warning(finished, monkeypatch, caplog):
    monkeypatch.setenv("NETCARVE_CACHE", str(Path("cache").absolute()))
    monkeypatch.setenv("PATH", "")
    netcarve.export_run(shutil.copytree(finished.path, "run"), format="web", progress=False)
    assert "npm is not installed" in caplog.text and Path("run/model/web/index.html").exists()
