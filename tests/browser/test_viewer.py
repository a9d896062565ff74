"""Picking and finding elements in the tensor viewer, masks, and local rules on a laptop."""

from cells import LOAD
from lab import settle
from playwright.sync_api import expect

DENSE = """import torch
x = torch.rand(3, 300, 300)
x[2, 280, 7], x[1, 0, 299], x[0, 0, 0] = 5, -5, torch.nan
t = %trace -o x + 1
t.save("dense.tracelab");"""
LESSON = """import torch
from torch.nn.functional import scaled_dot_product_attention as attend
query, key, value = [torch.randn(8, 8, requires_grad=True) for _ in range(3)]
future = torch.ones(8, 8).triu(1).bool()"""
ATTENTION = """%%trace
scores = query @ key.T
masked = scores.masked_fill(future, -torch.inf)
by_hand = masked.softmax(-1) @ value
fused = attend(query, key, value, is_causal=True)
(by_hand * fused).sum().backward()"""


def view_output(root, op):
    root.locator(f'[data-op="{op}"]').dispatch_event("click")
    root.locator('[data-panel="forward"]').get_by_text("View").click()
    return root.locator('[data-panel="tensor"]')


def check_jumps(viewer):
    readout, typed = viewer.locator("[data-readout]"), viewer.get_by_label("Go to index")
    for button, text in (("Largest", "[2, 280, 7] = 6"), ("Smallest", "[1, 0, 299] = -4")):
        viewer.get_by_role("button", name=button).click()
        expect(readout).to_have_text(text)
        expect(viewer.locator(".tl-picked")).to_be_in_viewport()
    for index, shown, text in (
        ("[-1, 280, 7]", readout, "[2, 280, 7] = 6"),
        ("3, 0, 0", viewer.get_by_role("status"), "3 is out of range for dim 0, of size 3."),
        ("1, x", viewer.get_by_role("status"), "Type 3 whole numbers, such as 2, 299, 299."),
    ):
        typed.fill(index)
        typed.press("Enter")
        expect(shown).to_have_text(text)


def test_a_click_picks_the_cell_of_the_readout_and_jumps_find_their_element(open_notebook):
    nb = open_notebook([LOAD, DENSE])
    nb.run(0, 1)
    viewer = view_output(nb.explorer(1), 0)
    canvas, readout = viewer.locator("canvas").first, viewer.locator("[data-readout]")
    canvas.hover(position={"x": 9, "y": 9})
    place = canvas.bounding_box()
    for step in range(4):
        nb.page.mouse.move(place["x"] + 20.1 + 10.25 * step, place["y"] + 20.9 - 0.25 * step)
        index = f"[0, 20, {20 + 10 * step}]"
        expect(readout).to_contain_text(index)
        nb.page.mouse.down()
        nb.page.mouse.up()
        expect(viewer.get_by_role("button", name="Colour by gradient")).to_contain_text(index)
        assert canvas.bounding_box() == place
    canvas.hover(position={"x": 9, "y": 9})
    assert viewer.locator(".tl-picked").bounding_box()["x"] == place["x"] + 50
    check_jumps(viewer)

    nb.command("docmanager:open", {"path": "dense.tracelab"})
    settle(root := nb.page.locator("[data-tracelab]:visible"))
    check_jumps(view_output(root, 0))


def test_rules_have_the_students_names_and_need_no_scrolling(open_notebook):
    nb = open_notebook([f"{LOAD}\n{LESSON}", ATTENTION])
    nb.evaluate("app.shell.expandLeft()")
    nb.run(0, 1)
    root = nb.explorer(1)
    inspector, rule = root.locator(".tl-inspector"), root.locator('[data-panel="rule"]')
    for op, formula in {
        4: "∂L/∂value = input0.mT @ g",
        5: "∂L/∂key = E.mT @ query * 0.3536",
        2: "∂L/∂scores = g.masked_fill(future, 0)",
    }.items():
        root.locator(f'[data-op="{op}"]').dispatch_event("click")
        expect(rule).to_contain_text(formula)
        last = rule.locator("[data-gradient] .tl-matrix").last.bounding_box()
        room = inspector.bounding_box()
        assert last["y"] + last["height"] <= room["y"] + room["height"], formula
    rule.get_by_role("button", name="Show all 8×8").click()
    expect(rule.locator("[data-gradient] .tl-matrix span")).to_have_count(64)

    expect(inspector).to_contain_text("A mask has put inf in 28 of 64")
    expect(inspector.locator(".tl-error")).to_have_count(0)
    viewer = view_output(root, 2)
    hidden = viewer.get_by_text("-inf", exact=True).first
    expect(hidden).to_have_css("background-color", "rgb(205, 205, 205)")
    expect(viewer.get_by_role("button", name="First inf")).to_have_count(0)
