"""The page of `rollick report --html`, in a real browser."""

import json
import math
import os
import shutil
import subprocess

import pytest
from chat_models import save_chat
from harness import BINARY, PATIENCE
from playwright.sync_api import Error, expect, sync_playwright

MARKUP = (
    "</i></div></script><script>window.ran = 1</script>\"'><img src=x onerror='window.ran = 1'>"
    "<!-- &amp; {{ 7 * 7 }}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its tokenizer's ids are bytes, and `MARKUP` is one token."""
    folder = tmp_path_factory.mktemp("model")
    [markup_id] = save_chat(folder, pieces=[MARKUP.encode()])
    return str(folder), markup_id


@pytest.fixture(scope="module")
def browser():
    installed = filter(None, map(shutil.which, ["chromium", "google-chrome", "chromium-browser"]))
    with sync_playwright() as playwright:
        try:
            browser = playwright.chromium.launch(executable_path=next(installed, None))
        except Error as error:
            if os.environ.get("CI"):
                raise
            pytest.skip(f"no browser starts; `make browser` installs one: {error}")
        yield browser
        browser.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens the page of some lists of lines. It may fetch nothing, and log no error."""
    context, requests, errors = browser.new_context(offline=True), [], []
    context.set_default_timeout(1000 * PATIENCE)
    expect.set_options(timeout=30_000)

    def show(*files, flags=()):
        paths = [tmp_path / f"<b>{index}.jsonl" for index in range(len(files))]
        for path, lines in zip(paths, files, strict=True):
            with path.open("w") as file:
                file.writelines(json.dumps(line) + "\n" for line in lines)
        html = tmp_path / "page.html"
        subprocess.run([BINARY, "report", *paths, "--html", html, *flags], check=True)
        page = context.new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(html.as_uri())
        return page

    yield show
    context.close()
    assert set(requests) == {(tmp_path / "page.html").as_uri()} and not errors


@pytest.fixture
def line(model):
    def line(record, sample, text, prompt="Why?", **keys):
        ids = list(text.encode())
        return {
            "version": 1,
            "record": record,
            "sample": sample,
            "model": model[0],
            "prompt_token_ids": list(prompt.encode()),
            "token_ids": ids,
            "logprobs": [-0.5] * len(ids),
            "finish_reason": "stop",
        } | keys

    return line


def test_a_real_run_shows_each_sample_with_its_logprobs_and_alternatives(show, model, tmp_path):
    output = tmp_path / "run.jsonl"
    flags = "--input - -n 3 --seed 1 --max-tokens 9 --logprobs 2 --allowed-token-ids 10,32,65,66"
    command = [BINARY, "generate", model[0], "--output", output, "--threads", "1", *flags.split()]
    subprocess.run(command, input=b'{"prompt": "one"}\n{"prompt": "two"}', check=True)
    lines = [json.loads(line) for line in output.read_text().splitlines()]
    page = show(lines)
    assert page.locator(".tokens").all_text_contents() == [line["text"] for line in lines]
    assert "[user]two" in page.locator(".title").last.inner_text()

    page.locator(".tokens").last.locator("i").nth(4).hover()
    id, logprob, top = (lines[-1][key][4] for key in ("token_ids", "logprobs", "top_logprobs"))
    expect(page.locator("#tip p")).to_have_text(f"token 4 · id {id}")
    sampled = page.locator("#tip .sampled span").all_text_contents()
    assert (sampled[0], sampled[2]) == (json.dumps(chr(id)), f"{logprob:.3f}")
    shown = page.locator("#tip div span:last-child").all_text_contents()
    assert shown[:2] == [f"{choice['logprob']:.3f}" for choice in top]


def test_markup_stays_text(show, line, model):
    keys = {
        "metadata": {MARKUP: MARKUP},
        "params": {"logprobs_mode": MARKUP},
        "weight_versions": [{"version": MARKUP[:90], "start": 0, "end": 1}],
        "top_logprobs": [[{"id": model[1], "logprob": -1.0}]],
    }
    whole = line(0, 0, "a", MARKUP, token_ids=[model[1]], **keys)
    unspelt = line(1, 0, "a", model=MARKUP) | {"text": MARKUP}
    page = show([whole, unspelt], [line(0, 0, MARKUP, MARKUP)])
    assert page.locator(".tokens").all_text_contents() == [MARKUP, MARKUP, "[97]"]
    for selector in (".prompt .text", ".title", ".settings b:last-child >> nth=1", ".sample .text"):
        assert page.locator(selector).first.text_content() == MARKUP
    assert json.loads(page.locator(".prompt code").text_content()) == {MARKUP: MARKUP}
    assert "<b>0.jsonl" in page.title() and "<b>0.jsonl" in page.locator("h1").first.inner_text()
    page.locator(".tokens i").first.hover()
    expect(page.locator("#tip p")).to_contain_text(f"weights {MARKUP[:90]}")
    assert json.loads(page.locator("#tip span").first.text_content()) == MARKUP
    assert page.evaluate("[window.ran, document.scripts.length, document.images.length]") == [
        None,
        1,
        0,
    ]


def test_split_characters_are_joined_and_control_characters_show(show, line):
    page = show([line(0, 0, "é ☕\r\n\0 x"), line(0, 1, "ab", token_ids=[65, 0xE2])])
    assert page.locator(".tokens").all_text_contents() == ["é ☕␍\n␀ x", "A\ufffd"]
    page.locator(".tokens i").first.hover()
    expect(page.locator("#tip span").first).to_have_text(r'"\\xc3"')


def test_each_token_names_its_weights(show, line):
    spans = [{"version": "7", "start": 0, "end": 2}, {"version": "8", "start": 2, "end": 3}]
    keys = {"weight_versions": spans, "entropy": [0, 0, 1.5], "finish_reason": "abort"}
    page = show([line(0, 0, "abc", **keys)])
    assert page.locator(".weights").all_text_contents() == ["ab", "c"]
    page.locator(".tokens i").last.hover()
    expect(page.locator("#tip p")).to_have_text("token 2 · id 99 · weights 8 · entropy 1.500")
    expect(page.locator(".badge")).to_have_text("aborted")


def test_histograms_and_filters_agree_with_the_lines(show, line):
    lines = [
        line(0, 0, "a", reward=0),
        line(0, 1, "a", reward=0),
        line(1, 0, "bb", reward=1),
        line(1, 1, "needle", reward=0, finish_reason="length"),
    ]
    page = show(lines, flags=["--reward-key", "reward"])
    lengths, rewards, passes = (chart.locator("title") for chart in page.locator("svg").all())
    filled = [title for title in lengths.all_text_contents() if ": 0 " not in title]
    assert filled == ["1: 2 samples", "2: 1 sample", "6: 1 sample"]
    assert rewards.all_text_contents() == ["0: 3 samples", "1: 1 sample"]
    assert [title[:13] for title in passes.all_text_contents()] == [
        "pass@1: 0.250",
        "pass@2: 0.500",
    ]
    tall, short = (bar.bounding_box() for bar in page.locator("svg").nth(1).locator(".bar").all())
    assert tall["height"] == pytest.approx(3 * short["height"], rel=0.01)

    shown = page.locator(".group:visible .record")
    for tag, record in [("no variance", 0), ("cut off", 1), ("duplicates", 0)]:
        page.get_by_role("button", name=tag).click()
        expect(shown).to_have_text([f"record {record}"])
    page.get_by_role("searchbox").fill("Needle")
    expect(page.locator("#none")).to_be_visible()
    page.get_by_role("button", name="all").click()
    expect(shown).to_have_text(["record 1"])


def test_two_files_stand_side_by_side_with_the_token_where_they_part(show, line):
    same = [line(record, 0, "same") for record in range(1, 1000)]
    long = "a" * 3000
    page = show([line(0, 0, f"{long}X{long}"), *same], [line(0, 0, f"{long}Y{long}"), *same])
    assert "record 0, sample 0: they part at token 3000" in page.locator("#comparison").inner_text()
    assert page.locator(".parting").all_text_contents() == ["X", "Y"]
    left, right = (page.locator(".sample").nth(at).bounding_box() for at in (0, 1))
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]
    tokens = page.locator(".tokens").first
    left_out = [int(text.split()[0]) for text in tokens.locator(".skipped").all_text_contents()]
    assert sum(left_out) + tokens.locator("i").count() == 6001
    page.locator(".parting").first.hover()
    expect(page.locator("#tip p")).to_contain_text("token 3000 ")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_it_reads_in_either_scheme_and_fits_a_phone(show, line, scheme):
    chances = [0.99, 0.8, 0.6, 0.3, 0.2, 0.05, 0.02, 0.001]
    lines = [
        line(0, 0, "abcdefgh", "w" * 500, logprobs=list(map(math.log, chances)), reward=1),
        *(line(0, at, "w" * 200, "w" * 500, reward=0.125) for at in range(1, 20)),
    ]
    page = show(lines, lines, flags=["--reward-key", "reward"])
    page.emulate_media(color_scheme=scheme)
    for width in (1400, 340):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    expect(page.locator("p.skipped")).to_have_text("4 more of its samples left out")

    def colour(element, name):
        text = element.evaluate("(element, name) => getComputedStyle(element)[name]", name)
        return [*json.loads(f"[{text[text.index('(') + 1 : -1]}]"), 1][:4]

    def luminance(rgb):
        linear = (((part / 255 + 0.055) / 1.055) ** 2.4 for part in rgb)
        return 0.05 + sum(w * part for w, part in zip((0.21, 0.72, 0.07), linear, strict=True))

    *card, _ = colour(page.locator(".group"), "backgroundColor")
    assert (luminance(card) > 0.5) == (scheme == "light")
    contrasts = []
    for token in page.locator(".tokens").first.locator("i").all():
        *shade, alpha = colour(token, "backgroundColor")
        behind = [alpha * own + (1 - alpha) * under for own, under in zip(shade, card, strict=True)]
        darker, lighter = sorted(map(luminance, [behind, colour(token, "color")[:3]]))
        contrasts.append(lighter / darker)
    # Each is shaded more than the last, and even the last meets WCAG's level AA.
    assert contrasts == sorted(set(contrasts), reverse=True) and contrasts[-1] >= 4.5


def test_a_page_of_100000_samples_stays_small_and_says_what_it_left_out(show, line, tmp_path):
    page = show(line(at // 16, at % 16, f"{at:40}") for at in range(100_000))
    groups = page.locator(".group").count()
    assert groups == 100_000 // (16 * 40)
    note = page.locator("#left-out").inner_text()
    assert f"{groups} of the 6250 groups" in note and f"other {6250 - groups} are left out" in note
    assert page.locator(".tiles b").first.inner_text() == "100000"
    records = [int(text.split()[1]) for text in page.locator(".record").all_text_contents()]
    assert records == sorted(records) and records[0] < 500 and records[-1] > 5750
    assert (tmp_path / "page.html").stat().st_size < 8_000_000
