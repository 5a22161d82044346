"""Records what is not yet in rollouts/ and recorded/. In a built checkout of the release:

export ROLLICK_BINARY=$PWD/target/debug/rollick
PYTHONPATH=python:THIS_TREE/tests python -m released.record
"""

import json

from released import HERE, command_line, http_api, python_api

for name in command_line.RUNS:
    if not (path := HERE / "rollouts" / f"{name}.jsonl").exists():
        command_line.generate(name, path)

for program in command_line, http_api, python_api:
    if not (path := HERE / "recorded" / f"{program.__name__.split('.')[1]}.jsonl").exists():
        path.write_text("".join(json.dumps(result) + "\n" for result in program.results()))
