"""Headless Chromium, kept to loopback."""

import base64
import itertools
import json
import os
import shutil
import subprocess
from html.parser import HTMLParser

from tests.support import wait_until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = "gpu", "quic", "background-networking", "component-update", "sync"
_FIELD = """[...document.querySelectorAll("label")]
    .find(label => label.textContent.startsWith(%s)).control"""
_BUTTON = (
    """[...document.querySelectorAll("a, button")].find(one => one.innerText.startsWith(%s))"""
)


class Browser:
    """One tab, driven over the DevTools protocol. Fields and buttons are found by their words."""

    def __init__(self, profile):
        flags = [f"--disable-{feature}" for feature in _QUIET]
        flags += "--no-first-run", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags += "--ignore-certificate-errors", "--remote-debugging-pipe", "--window-size=1200,900"
        flags += ["--no-sandbox"] * (os.geteuid() == 0)
        command = CHROMIUM, "--headless", f"--user-data-dir={profile}", *flags
        self._process = subprocess.Popen(
            ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "-", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._numbers, self._unread, self._session = itertools.count(1), b"", {}
        tab = self._call("Target.createTarget", url="about:blank")
        self._session = self._call("Target.attachToTarget", **tab, flatten=True)
        self._call("Page.enable")

    def close(self):
        self._process.terminate()
        self._process.communicate()

    def visit(self, url):
        return self._loading(lambda: self._call("Page.navigate", url=url))

    def click(self, words):
        return self._loading(lambda: self.evaluate(f"{_BUTTON % json.dumps(words)}.click()"))

    def fill(self, **values):
        for label, value in values.items():
            self.evaluate(f"{_field(label)}.value = {json.dumps(str(value))}")

    def value(self, label):
        return self.evaluate(f"{_field(label)}.value")

    def upload(self, label, path):
        field = self._call("Runtime.evaluate", expression=_field(label))["result"]
        self._call("DOM.setFileInputFiles", files=[str(path)], objectId=field["objectId"])

    def evaluate(self, expression):
        reply = self._call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in reply, (expression, reply["result"])
        return reply["result"].get("value")

    def screenshot(self):
        return base64.b64decode(self._call("Page.captureScreenshot")["data"])

    def _loading(self, action, reloads=1):
        """Gives the text of the page that the action leads to."""
        self.evaluate("document.documentElement.dataset.left = 'yes'")
        action()
        arrived = "document.readyState == 'complete' && !document.documentElement.dataset.left"
        wait_until(
            lambda: (
                self._call("Runtime.evaluate", expression=arrived).get("result", {}).get("value")
            )
        )
        if reloads and self.evaluate("location.protocol") == "chrome-error:":
            # On a busy machine, Chromium has been seen to drop a request once.
            return self._loading(lambda: self._call("Page.reload"), reloads - 1)
        text = self.evaluate("document.body.innerText")
        assert not self.evaluate("document.querySelectorAll('script, img').length"), text
        return text

    def _call(self, method, **params):
        number = next(self._numbers)
        message = {"id": number, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(message).encode() + b"\0")
        self._process.stdin.flush()
        while True:
            while b"\0" not in self._unread:
                more = self._process.stdout.read1()
                assert more, "the browser has gone"
                self._unread += more
            data, _, self._unread = self._unread.partition(b"\0")
            if (reply := json.loads(data)).get("id") == number:
                return reply.get("result", {})


def _field(label):
    return _FIELD % json.dumps(label.replace("_", " "))


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]

    def handle_data(self, data):
        self.text += data
