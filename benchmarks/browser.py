"""How often a run's web folder, in Chromium, gives the class that predict.py gives.

netcarve export RUN --format web
python benchmarks/browser.py RUN PICTURES_DIR
"""

import argparse
import base64
import functools
import http.server
import shutil
import threading
from pathlib import Path

from measuring import print_row
from selenium import webdriver

from netcarve.export.predict import Classifier

CLASSIFY = """
const [bytes, done] = arguments;
const file = new Blob([Uint8Array.from(atob(bytes), c => c.charCodeAt(0))]);
window.loading ??= import("./classifier.js").then(module => module.load());
window.loading.then(classify => classify(file)).then(done);
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", type=Path)
    parser.add_argument("pictures", type=Path)
    args = parser.parse_args()
    classifier = Classifier(args.run / "model" / "model.onnx")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=args.run / "model" / "web")
    options = webdriver.ChromeOptions()
    for flag in ("--headless", "--no-sandbox", "--disable-background-networking"):
        options.add_argument(flag)
    service = webdriver.ChromeService(shutil.which("chromedriver"))
    same, gaps = 0, []
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server,
        webdriver.Chrome(options, service) as page,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page.get(f"http://127.0.0.1:{server.server_port}/")
        for path in sorted(args.pictures.glob("*/*")):
            answer = page.execute_async_script(CLASSIFY, base64.b64encode(path.read_bytes()).decode())
            expected = classifier.answer(path)
            same += answer["class"] == expected["class"]
            gaps.append(max(abs(answer["probabilities"][name] - p) for name, p in expected["probabilities"].items()))
        server.shutdown()
    print_row("the same class", "mean gap in probability", "largest")
    print_row(f"{same} of {len(gaps)}", f"{sum(gaps) / len(gaps):.2g}", f"{max(gaps):.2g}")


if __name__ == "__main__":
    main()
