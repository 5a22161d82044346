"""What users wrote against the first release, commit c4cd22a, and what that release gave them.

Each of `command_line`, `python_api` and `http_api` is a program whose `results()` yields names and
values. The release's own are in recorded/, and its rollout files in rollouts/. Never record them
with later code: a difference is a broken promise.
"""

from pathlib import Path

HERE = Path(__file__).parent
MODELS = HERE / "models"
