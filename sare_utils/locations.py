"""Where the book's sources are, and where output goes."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent
# Holds book/, data/ and notebooks/: inside an installed wheel, or else the checkout.
SOURCES = _PACKAGE / "bundled" if (_PACKAGE / "bundled").is_dir() else _PACKAGE.parent
RECORDED = SOURCES / "data" / "runs"
RECORDED_STEPS = SOURCES / "data" / "labelled_steps"
RECORDED_ROLES = SOURCES / "data" / "step_roles"
DETECTORS = SOURCES / "data" / "detectors"


def output_dir(out: str | Path | None = None) -> Path:
    """`out`, or by default `output/`. Jupyter starts in `notebooks/`, and shares the output beside it."""
    if out is not None:
        return Path(out).expanduser().resolve()
    here = Path.cwd().resolve()
    among_chapters = here.name == "notebooks" and any(here.glob("01_generation.*"))
    return (here.parent if among_chapters else here) / "output"
