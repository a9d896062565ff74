"""The first picture on a laptop, and the ways to get around in it."""

import pytest
import torch
from cells import LOAD
from lab import OUTPUT, assert_reads_whole, settle
from pictured_runs import RUNS, small_t5, text
from playwright.sync_api import expect
from test_detours import Copy, Net, shortcut_first
from torch import nn

import tracelab

EDGES = """root => {
    const boxes = [...root.querySelectorAll('.tl-node:not(.tl-title)')];
    const at = (edge, length) => {
        const {x, y} = edge.getPointAtLength(length).matrixTransform(edge.getScreenCTM());
        const distances = boxes.map((box) => box.getBoundingClientRect()).map((box) => Math.hypot(
            Math.max(box.left - x, 0, x - box.right), Math.max(box.top - y, 0, y - box.bottom)));
        return distances.indexOf(Math.min(...distances));
    };
    const edges = [...root.querySelectorAll('.tl-edge path')];
    return edges.map((edge) => [at(edge, 0), at(edge, edge.getTotalLength())]).sort();
}"""
CROSSED = """root => {
    const boxes = [...root.querySelectorAll('.tl-node:not(.tl-title) > rect')];
    const rectangles = boxes.map((box) => box.getBoundingClientRect());
    return [...root.querySelectorAll('.tl-edge path')].flatMap((edge) => {
        const crossed = new Set();
        for (let at = 0; at < edge.getTotalLength(); at += 5) {
            const {x, y} = edge.getPointAtLength(at).matrixTransform(edge.getScreenCTM());
            crossed.add(boxes[rectangles.findIndex((box) => box.left + 3 < x && x < box.right - 3
                && box.top + 3 < y && y < box.bottom - 3)]?.parentNode.ariaLabel);
        }
        return [...crossed].filter(Boolean);
    });
}"""


@pytest.fixture
def show(page, export):
    page.set_viewport_size(OUTPUT)
    return export


@pytest.mark.parametrize("name", RUNS)
def test_the_first_picture_has_the_main_path_whole_and_readable(show, name):
    torch.manual_seed(0)
    make, main_path = RUNS[name]
    root = show(t := make())
    if name.startswith("nan"):
        blamed = root.locator(f'[data-op="{t.findings[0].op.index}"]')
        expect(blamed).to_have_attribute("aria-current", "true")
    assert_reads_whole(root)
    shown = root.locator("[data-module]").evaluate_all("all => all.map(e => e.dataset.module)")
    assert set(main_path) <= set(shown)
    assert root.evaluate(CROSSED) == []
    labels = " ".join(root.locator(".tl-node > text").all_text_contents())
    assert "_prepare" not in labels and "hidden_states" not in labels


def test_a_fold_opens_by_a_click_by_a_key_and_for_a_search(show):
    root = show(RUNS["many_unlike_layers"][0]())
    fold = root.locator("[data-fold]")
    count = int(fold.get_attribute("data-fold"))
    assert root.locator("[data-module]").count() + count == 37
    root.locator('[data-module="0"]').click()
    while int(fold.get_attribute("data-fold")) == count:
        root.page.keyboard.press("ArrowDown")
        settle(root)
    expect(fold).to_have_attribute("data-fold", str(count - 1))
    root.get_by_role("combobox", name="Search").fill("18")
    root.page.keyboard.press("Enter")
    expect(root.locator('[aria-current="true"]')).to_have_attribute("data-module", "18")
    for left in (1, 0):
        fold.first.dispatch_event("click")
        expect(fold).to_have_count(left)
    expect(root.locator("[data-module]")).to_have_count(37)


def test_a_larger_pane_opens_more_until_the_user_has_chosen(show):
    root = show(RUNS["vit"][0]())
    small = root.locator(".tl-node").count()
    root.get_by_role("button", name="Full size").click()
    root.page.set_viewport_size({"width": 1366, "height": 1000})
    expect(root.locator('[data-module="vit.layers.0.mlp"]')).to_be_in_viewport()
    assert_reads_whole(root)
    root.locator('[data-module="classifier"]').click()
    large = root.locator(".tl-node").count()
    root.get_by_role("button", name="Full size").click()
    root.page.set_viewport_size(OUTPUT)
    expect(root.locator(".tl-minimap")).to_be_visible()
    assert small < large == root.locator(".tl-node").count()


def test_a_small_graph_leads_with_names_and_prints_numbers_where_there_is_room(show):
    root = show(RUNS["attention_by_hand"][0]())
    expect(root.locator('[data-op="0"] > text')).to_have_text("q = matmul 3×2")
    weights = root.locator(".tl-input", has_text="Wq")
    expect(weights).not_to_contain_text("grad")
    expect(root.locator(".tl-op", has_text="loss =")).to_contain_text("grad 1")
    root.page.set_viewport_size({"width": 1800, "height": 1000})
    expect(weights).to_contain_text("grad [")
    assert_reads_whole(root)


def test_an_edge_passes_through_an_identity_only_where_the_code_does(show):
    def edges(kind):
        return show(tracelab.trace(Net(kind, shortcut_first), torch.ones(2))).evaluate(EDGES)

    assert edges(nn.Identity) == edges(Copy)


ENCODER = """import torch
from torch import nn
torch.manual_seed(0)
layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
model, x = nn.TransformerEncoder(layer, 6), torch.randn(2, 5, 16)"""
DIFF = """a = tracelab.trace(model, x)
model.layers[4].linear2.bias.data += torch.randn(16)
a.diff(tracelab.trace(model, x))"""


def test_an_edit_and_a_diff_read_whole_beside_the_file_browser(open_notebook):
    nb = open_notebook([f"{LOAD}\n{ENCODER}", "%trace model(x)", DIFF])
    nb.command("filebrowser:activate")
    nb.run(0, 1)
    assert_reads_whole(root := nb.explorer(1))
    assert root.bounding_box()["width"] < OUTPUT["width"] + 20
    root.get_by_role("combobox", name="Search").fill("layers.3.linear1")
    nb.page.keyboard.press("Enter")
    for is_full_size in (False, True):
        if is_full_size:
            root.get_by_role("button", name="Full size").click()
        root.get_by_role("button", name="What if…").click()
        root.get_by_role("button", name="Run again").click()
        expect(root.locator(".tl-edit")).to_have_attribute("data-parting", "true")
        assert_reads_whole(root)
        expect(root.locator(":popover-open")).to_have_count(int(is_full_size))
        root.get_by_role("button", name="Back to the trace").click()
        expect(root.locator('[aria-current="true"]')).to_contain_text("linear1")
        expect(root.locator(":popover-open")).to_have_count(int(is_full_size))
    nb.page.keyboard.press("Escape")
    expect(root.locator(":popover-open")).to_have_count(0)

    nb.run(2)
    parting = (root := nb.explorer(2)).locator("[data-parting]")
    expect(parting).to_have_attribute("data-op", str(nb.ask("a['layers.4.linear2'].ops[0].index")))
    assert_reads_whole(root)
    ink = root.evaluate("root => getComputedStyle(root).color")
    fills = root.locator(".tl-node > rect").evaluate_all(
        "all => all.map((each) => getComputedStyle(each).fill)"
    )
    expect(parting.locator("rect")).to_have_css("fill", ink)
    assert fills.count(ink) == 1


def test_the_search_scrolls_and_the_table_fits_filters_and_follows(show):
    t = tracelab.trace(small_t5().eval(), kwargs=text(decoder_input_ids=torch.ones(1, 3).long()))
    root = show(t)
    root.get_by_role("combobox", name="Search").fill("linear")
    hits, options = root.get_by_role("listbox"), root.get_by_role("listbox").get_by_role("option")
    expect(options.nth(30)).not_to_be_in_viewport()
    hits.hover()
    root.page.mouse.wheel(0, 10_000)
    expect(options.nth(150)).to_be_attached()
    options.filter(has_text="in decoder.block.3.layer.1.EncDecAttention.q").click()

    root.get_by_role("button", name="Table").click()
    table = root.locator('[data-panel="table"]')
    row = table.locator('tr[aria-selected="true"]')
    expect(row).to_contain_text("decoder.block.3.layer.1.EncDecAttention.q")
    for cell in (row.locator("button"), *row.locator(".tl-figure").all()):
        expect(cell).to_be_in_viewport(ratio=1)
    assert row.locator("td").evaluate_all("all => all.every(e => e.scrollWidth <= e.clientWidth)")
    root.get_by_role("slider").press("Home")
    expect(row).to_contain_text("encoder")
    expect(row).to_be_in_viewport(ratio=1)
    table.get_by_label("Filter").fill("Decoder layernorm")
    norms = [c for c in t.calls if c.path.startswith("decoder") and c.type == "T5LayerNorm"]
    expect(table.locator("tbody td:first-child")).to_have_text([call.path for call in norms])
