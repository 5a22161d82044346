"""The released commands and flags."""

import re

from commands import assert_succeeded, run

from released import HERE

TEXT = "models/llama --input prompts.jsonl --skip-bad-rows"
IDS = "--input token_ids.jsonl -n 2 --seed 3 --max-tokens 12"

# The arguments that wrote each file of rollouts/.
RUNS = {
    "defaults": f"{TEXT} --max-model-len 64",
    "sampling": f"""{TEXT} -n 2 --seed 18446744073709551615 --max-tokens 6 --min-tokens 2
        --temperature 0.7 --top-k 40 --top-p 0.9 --min-p 0.02 --repetition-penalty 1.3
        --presence-penalty 0.5 --frequency-penalty -0.25 --logit-bias 97=2.5,257=4
        --logprobs 2 --logprobs-mode processed --return-sampling-mask --shard 1/2
        --chat-template-kwargs {{"terse":true}}""",
    "stops": f"""{TEXT} --raw --n 2 --seed 2 --max-tokens 8 --top-k -1 --ignore-eos
        --allowed-token-ids 97,98,99,169,257,261,262,263 --stop ba --stop e? --stop hea
        --stop-token-ids 99 --logprobs-mode scaled --temperature 3""",
    "scores": f"{TEXT} --seed 4 --shard 0/5 --raw --max-tokens 0 --prompt-logprobs 1",
    "mistral": f"models/mistral {IDS} --temperature 0 --device cpu:portable",
    "qwen2": f"models/qwen2 {IDS} --max-num-seqs 2 --max-num-batched-tokens 7",
    "qwen3": f"models/qwen3 {IDS} --device cpu --kv-cache-tokens 48 --prompt-logprobs 0",
}


def generate(name, output, *flags):
    arguments = [*RUNS[name].split(), "--threads", 1, "--output", output, *flags]
    assert_succeeded(run("generate", *arguments, cwd=HERE))


def printed(*arguments):
    ran = run(*arguments, cwd=HERE)
    assert_succeeded(ran)
    return ran.stdout


def flags(command):
    """Each flag in the help, with its short form, whether it takes a value, and its default."""
    found = {}
    entries = re.split(r"^ {2,6}(?=-)", printed(command, "-h").split("Examples:")[0], flags=re.M)
    for entry in entries[1:]:
        short, name, value = re.match(r"(?:(-\w), )?(--[\w-]+)( \[?<)?", entry).groups()
        found[name] = {"takes_a_value": bool(value)}
        if short:
            found[name]["short"] = short
        if default := re.search(r"\[default: (.*?)\]", entry):
            found[name]["default"] = default[1]
    return found


def results():
    for command in "generate", "replay", "bench", "serve", "completions":
        yield f"flags of {command}", flags(command)
    yield "version", printed("--version").split()[0]
    for shell in "bash", "elvish", "fish", "powershell", "zsh":
        yield f"completions for {shell}", "max-tokens" in printed("completions", shell)
    one = ["generate", "models/llama", "--prompt", "Why?", "--seed", 5, "--max-tokens", 6]
    yield "one prompt", printed(*one)
    yield "one raw prompt", printed(*one, "--raw", "-n", 2)
    yield (
        "status of another model",
        run("replay", "models/qwen2", "rollouts/qwen3.jsonl", cwd=HERE).returncode,
    )
    yield "status of a bad flag", run(*one, "--top-p", 2, cwd=HERE).returncode
