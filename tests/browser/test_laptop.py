"""What fits on a screen of 1366×768, and what a page without a kernel says about itself."""

import dataclasses
import re

import pytest
import torch
import transformers
from example import training_trace
from lab import OUTPUT, assert_reads_whole, settle
from playwright.sync_api import expect
from torch import nn

import tracelab
from tracelab.records import FindingRecord, Place, source_of

COLLISIONS = """root => {
    const texts = [...root.querySelectorAll('.tl-picture text, .tl-picker button')];
    const boxes = texts.map((text) => text.getBoundingClientRect());
    const found = [];
    boxes.forEach((a, i) => boxes.slice(0, i).forEach((b, j) => {
        const across = Math.min(a.right, b.right) - Math.max(a.left, b.left);
        const down = Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top);
        if (across > 1 && down > 2) found.push([texts[i].textContent, texts[j].textContent]);
    }));
    const titles = [...root.querySelectorAll('.tl-title text')];
    const titleBoxes = titles.map((title) => title.getBoundingClientRect());
    for (const edge of root.querySelectorAll('.tl-edge path')) {
        for (let at = 0; at < edge.getTotalLength(); at += 3) {
            const {x, y} = edge.getPointAtLength(at).matrixTransform(edge.getScreenCTM());
            const hit = titleBoxes.findIndex(
                (box) => box.left < x && x < box.right && box.top < y && y < box.bottom);
            if (hit >= 0) found.push(['an edge', titles[hit].textContent]);
        }
    }
    return found;
}"""


@pytest.fixture
def show(page, export):
    page.set_viewport_size(OUTPUT)
    return export


@pytest.fixture(scope="module")
def gpt():
    sizes = {"n_layer": 6, "n_embd": 48, "n_head": 4, "vocab_size": 99}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=None)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def find(root, text):
    root.get_by_role("combobox", name="Search").fill(text)
    root.page.keyboard.press("Enter")
    expect(root.locator("h3")).to_contain_text(text)
    settle(root)


def test_a_transformer_fits_and_nothing_lies_over_anything(show, gpt):
    root = show(tracelab.trace(gpt, torch.randint(99, (1, 10))))
    assert_reads_whole(root)
    assert root.evaluate(COLLISIONS) == []
    verdict = root.locator('[data-panel="verdict"]')
    expect(verdict).to_contain_text("Nothing found")
    expect(verdict).to_contain_text("trainable, 0 frozen")
    assert verdict.locator("[data-tick]").count() >= 5

    find(root, "eager_attention_forward")
    root.get_by_label("Colour by").select_option("gradient")
    root.locator('[aria-current="true"]').dblclick()
    expect(root.locator('[aria-current="true"]')).to_have_attribute("aria-expanded", "true")
    settle(root)
    assert root.evaluate(COLLISIONS) == []
    pane = root.locator(".tl-pane").bounding_box()
    assert root.locator(".tl-minimap").bounding_box()["x"] >= pane["x"] + pane["width"]
    assert root.locator("[data-legend]").bounding_box()["y"] >= pane["y"] + pane["height"] - 1

    for name in ("transformer.h.0.attn", "addmm", "GPT2LMHeadModel"):
        find(root, name)
        for title in ("output", "grad_output", "grad_input"):
            section = root.locator(".tl-values", has=root.page.get_by_text(title, exact=True))
            expect(section.first).to_be_in_viewport(ratio=1)
        code = root.locator(".tl-code")
        assert code.evaluate("code => code.scrollWidth <= code.clientWidth")


def test_a_training_loop_fits(show):
    root = show(training_trace(2, accumulate=3))
    assert_reads_whole(root)
    assert root.evaluate(COLLISIONS) == []
    expect(root.locator('[data-panel="figures"]')).to_contain_text("at first")


def test_the_selection_follows_into_the_next_token(show, gpt):
    ids = torch.randint(99, (1, 4))
    root = show(tracelab.trace(lambda: gpt.generate(ids, max_new_tokens=5, pad_token_id=0)))
    root.get_by_role("combobox", name="Search").fill("transformer.h.3.attn")
    root.get_by_role("option").filter(has_text="call 2 of 5").first.click()
    expect(root.locator(".tl-subtitle")).to_contain_text("call 2 of 5")
    settle(root)
    tokens = root.get_by_label(re.compile("^Iteration of (?!GPT2Block)"))
    tokens.fill("1")
    tokens.press("Enter")
    expect(root.locator(".tl-subtitle")).to_contain_text("call 3 of 5")
    expect(root.locator("h3")).to_have_text("transformer.h.3.attn")
    selected = root.locator('[aria-current="true"]')
    expect(selected).to_have_attribute("data-module", "transformer.h.3.attn")


def test_a_colour_means_the_same_in_every_iteration(show):
    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(4, 4), nn.Sigmoid())))
    root = show(tracelab.trace(model, torch.ones(2, 4), ignore=["vanishing"]))
    root.get_by_label("Colour by").select_option("gradient")
    legend, shades = root.locator("[data-legend]").inner_text(), []
    for iteration in (1, 15):
        root.get_by_label("Iteration of").fill(str(iteration))
        root.get_by_label("Iteration of").press("Enter")
        shades.append(root.locator(f'[data-module="{2 * iteration}"] rect').get_attribute("style"))
        assert root.locator("[data-legend]").inner_text() == legend
    assert shades[0] != shades[1]


def test_a_half_typed_iteration_outlasts_a_new_picture(show):
    model = nn.Sequential(*(m for _ in range(16) for m in (nn.Linear(4, 4), nn.Sigmoid())))
    root = show(tracelab.trace(model, torch.ones(2, 4), ignore=["vanishing"]))
    picker = root.get_by_label("Iteration of")
    picker.fill("99")
    root.get_by_label("Colour by").select_option("gradient")
    expect(root.locator("[data-legend]")).to_be_visible()
    settle(root)
    expect(picker).to_have_value("99")
    picker.press("Enter")
    expect(root.locator('[data-module="30"]')).to_be_visible()
    expect(picker).to_have_value("15")


class Checking(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(45)))

    def forward(self, x):
        assert (x.detach() < 9).all()
        return self.layers(x)


def test_bookkeeping_shows_only_on_request(show):
    root = show(tracelab.trace(Checking(), torch.ones(2), backward=False))
    expect(root.locator(".tl-op")).to_have_count(0)
    root.get_by_label("Bookkeeping").check()
    expect(root.locator(".tl-op .tl-name")).to_have_text(["detach", "lt", "all", "bool"])


def test_a_finding_selects_its_event_and_leads_to_its_places(show):
    t = training_trace()
    run = t._run
    update = [event for event in run.events if event.update][1]
    loss = Place(source_of(run.ops[run.losses[1].producer].stack), "the loss")
    details = {"evidence": "It is odd.", "places": (loss,), "event": update.index}
    source = source_of(update.stack)
    finding = FindingRecord("mine", "warning", "Look.", "Mend it.", source=source, **details)
    root = show(tracelab.Trace(dataclasses.replace(run, findings=[finding])))
    card = root.locator('[data-panel="finding"]')
    expect(card).to_contain_text(re.compile("Look.*It is odd.*the loss.*Fix: Mend it", re.DOTALL))
    expect(card.locator("mark")).to_have_text("optimizer.step()")
    expect(root.locator('[aria-current="true"]')).to_have_attribute("data-event", "update")
    expect(root.get_by_label("Iteration of step")).to_have_value("1")
    card.locator("[data-place]").click()
    expect(root.locator("h3")).to_have_text("mean")
    expect(root.get_by_label("Iteration of step")).to_have_value("1")


def test_a_page_without_scripts_has_the_verdict_and_the_picture(browser, tmp_path):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(training_trace().to_html(tmp_path / "trace.html").as_uri())
        assert "Nothing found" in page.locator(".tracelab-static").inner_text()
        assert page.locator("img").bounding_box()["height"] > 100
