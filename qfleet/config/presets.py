"""The config files that ship with qfleet."""

from pathlib import Path

import qfleet_presets

PRESET_DIRECTORY = Path(qfleet_presets.__file__).parent


def list_presets() -> dict[str, Path]:
    """Return each preset's file by name: the algorithms first, then those tuned for a task."""
    paths = sorted(PRESET_DIRECTORY.glob("*.yaml")) + sorted(PRESET_DIRECTORY.glob("*/*.yaml"))
    return {path.relative_to(PRESET_DIRECTORY).with_suffix("").as_posix(): path for path in paths}


def read_description(path: Path) -> str:
    """Return the comment on the first line of a preset's file."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
