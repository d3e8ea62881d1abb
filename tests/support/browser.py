"""How Chromium lays a page out."""

import json
import re
import subprocess
from types import SimpleNamespace
from urllib.parse import unquote

from support.runner import clean_environment, needs

MEASURE = """<script id=measure>
const all = (selector) => [...document.querySelectorAll(selector)];
const paint = (element) => getComputedStyle(element).color.match(/[\\d.]+/g).slice(0, 3).map(Number);
const facts = {
  visible: document.body.innerText,
  cards: all("section").map((card) => ({text: card.innerText, pictures: card.querySelectorAll("img").length})),
  empty: all("section, pre, details, h1, h2, h3").filter((one) => !one.textContent.trim()).map((one) => one.tagName),
  inks: all("body, body *").filter((one) => one.innerText?.trim() && one.id != "measure").map(paint),
  is_too_wide: document.documentElement.scrollWidth > innerWidth,
};
all("details").forEach((folded) => (folded.open = true));
facts.unfolded = document.body.innerText;
document.getElementById("measure").textContent = "FACTS" + encodeURIComponent(JSON.stringify(facts));
</script>"""


def laid_out(path, folder, dark=False):
    """Load a copy of a page with a script that measures it. `ground` is the colour of its corner on the screen."""
    from PIL import Image

    needs("chromium")
    (copy := folder / "measured.html").write_text(path.read_text("utf-8") + MEASURE, "utf-8")
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-proxy-server --dump-dom"
    own = [f"--user-data-dir={folder / 'browser'}", "--host-resolver-rules=MAP * ~NOTFOUND", "--window-size=600,800"]
    own += [f"--screenshot={folder / 'page.png'}", f"--blink-settings=preferredColorScheme={int(not dark)}"]
    command = ["chromium", *flags.split(), *own, copy.as_uri()]
    dom = subprocess.run(command, env=clean_environment(), capture_output=True, timeout=120).stdout.decode()
    facts = json.loads(unquote(re.search("FACTS(%7B[^<]*)", dom)[1]))
    return SimpleNamespace(**facts, ground=Image.open(folder / "page.png").convert("RGB").getpixel((1, 1)))
