"""Print a page to PDF with the Chromium or Chrome that the machine has."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from sare_utils.errors import SareError


def find_browser() -> str:
    names = [name] if (name := os.environ.get("SARE_CHROMIUM")) else ["chromium", "google-chrome", "chrome"]
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    raise SareError("A PDF needs Chromium or Chrome. Put it on the PATH, or its path in SARE_CHROMIUM.")


def print_pdf(page: Path, pdf: Path) -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [find_browser(), "--headless", f"--user-data-dir={profile}", "--no-pdf-header-footer"]
        command += ["--host-resolver-rules=MAP * ~NOTFOUND", "--generate-pdf-document-outline"]
        command += ["--virtual-time-budget=60000"]  # for MathJax
        command += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)  # root gets no sandbox
        command += [f"--print-to-pdf={pdf}", page.as_uri()]
        printed = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if not pdf.exists():
        raise SareError(f"The browser printed no PDF:\n{printed.stderr[-1000:]}")
