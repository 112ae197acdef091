"""Text from the data stays text, on a terminal, in a notebook and in a browser."""

import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest

import packing
from tests.reports.command import run_inspect
from tests.support import config_of, write

HOSTILE = (
    "<script>document.title='ran'</script></textarea></pre><img src=x onerror=alert(1)> [bold]x[/bold] \x1b[2J $\\x$"
)


@pytest.fixture
def hostile(model, tmp_path):
    source = {"path": write(tmp_path / "<b>.parquet", text=[HOSTILE] * 3), "name": HOSTILE}
    return config_of(model, source, seq_len=512)


def test_data_cannot_drive_the_terminal(hostile, tmp_path):
    text = run_inspect(tmp_path, hostile)
    assert "\x1b" not in text and "[bold]x[/bold] \\x1b[2J" in text


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def check(self):
        assert "</textarea></pre><img src=x onerror=alert(1)>" in self.text
        assert not {tag for tag, _ in self.tags} & {"script", "textarea", "b", "link", "iframe"}
        assert all(attributes["src"].startswith("data:") for tag, attributes in self.tags if tag == "img")
        assert {"svg", "img", "mark"} <= {tag for tag, _ in self.tags}


def test_data_stays_text_in_a_notebook(hostile):
    Page(packing.inspect(hostile)._repr_html_()).check()


@pytest.mark.skipif(not shutil.which("chromium"), reason="no chromium")
def test_data_stays_text_in_a_real_browser(hostile, tmp_path):
    run_inspect(tmp_path, hostile, "--html", str(tmp_path / "page.html"))
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    quiet += " disable-component-update disable-sync"
    flags = [f"--{flag}" for flag in quiet.split()]
    if os.geteuid() == 0:
        flags.append("--no-sandbox")
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--host-resolver-rules=MAP * ~NOTFOUND", "--dump-dom"]
    shown = subprocess.run(
        ["chromium", *flags, (tmp_path / "page.html").as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    assert "<title>packing: inspection</title>" in shown
    Page(shown).check()
