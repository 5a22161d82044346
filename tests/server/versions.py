"""Updates over HTTP, and checks of a sample against the weights that it names."""

from api import logprobs_of

PROMPT = [*range(40)]
SEEDED = {"seed": 3, "max_tokens": 8, "logprobs": 2, "ignore_eos": True}


def update(server, folder, version="new", **fields):
    body = {"weight_dir": str(folder), "weight_version": version} | fields
    return server.call("/update_weights", body)


def sample(server):
    (choice,) = server.generate(PROMPT, **SEEDED)["choices"]
    return choice


def versions_of(choice):
    return [span["version"] for span in choice["weight_versions"]]


def joined(chunks):
    """A stream's only choice, as a whole reply would have it."""
    parts = [chunk["choices"][0] for chunk in chunks]
    token_ids = [id for part in parts for id in part["token_ids"]]
    content = [
        entry for part in parts if part["token_ids"] for entry in part["logprobs"]["content"]
    ]
    return parts[-1] | {"token_ids": token_ids, "logprobs": {"content": content}}


def assert_true_to_its_versions(fresh_servers, prompt, choice):
    """Every token has the logprob that a fresh server on its version gives it."""
    expected = []
    for span in choice["weight_versions"]:
        assert span["start"] == len(expected) < span["end"]
        scores = fresh_servers[span["version"]].score(prompt + choice["token_ids"][: span["end"]])
        expected += scores[len(prompt) - 1 + span["start"] :]
    assert logprobs_of(choice) == expected
