"""The folder of installed peers and converted models. An interrupted step is taken up again."""

import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from . import process

REQUIREMENTS = Path(__file__).resolve().parent / "requirements"


def pinned(requirements: Path, package: str) -> str:
    lines = requirements.read_text().splitlines()
    return next(line.partition("==")[2] for line in lines if line.startswith(f"{package}=="))


def once(product: Path, recipe: object, make: Callable[[], None]) -> Path:
    """Calls `make` unless it has finished before with the same recipe."""
    stamp = product.with_name(f"{product.name}.recipe")
    if not (product.exists() and stamp.exists() and stamp.read_text() == str(recipe)):
        stamp.parent.mkdir(parents=True, exist_ok=True)
        stamp.unlink(missing_ok=True)
        make()
        stamp.write_text(str(recipe))
    return product


class Cache:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def log(self, step: str) -> Path:
        return self.root / "logs" / f"{step}.log"

    def run(
        self, step: str, command: process.Command, env: Mapping[str, str] | None = None
    ) -> None:
        print(f"{step}: {self.log(step)}", file=sys.stderr)
        process.run(command, self.log(step), env)

    def programs(self, name: str) -> Path:
        """The `bin` folder of an environment with requirements/NAME.txt installed."""
        folder, log = self.root / "envs" / name, self.log(f"install-{name}")
        python, uv = folder / "bin" / "python", [sys.executable, "-m", "uv"]
        if not python.exists():
            print(f"install-{name}: {log}", file=sys.stderr)
            process.run([*uv, "venv", "--clear", "--python", sys.executable, folder], log)
        # With nothing to do, uv takes a moment and no network.
        requirements = REQUIREMENTS / f"{name}.txt"
        process.run([*uv, "pip", "install", "--python", python, "-r", requirements], log)
        return python.parent
