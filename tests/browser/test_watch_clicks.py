"""In a watch, a click on a finding or on a band of NaN opens the step where it began."""

from cells import LOAD, MODEL
from playwright.sync_api import expect

# The weights are NaN after step 27. The samples, at steps 25 and 30, miss that.
LOOP = """optimiser = torch.optim.SGD(model.parameters(), 0.01)
with tracelab.watch(model, every=5) as w:
    for step in range(60):
        optimiser.zero_grad()
        y = torch.ones(3) if step >= 10 else torch.ones(3, 1)
        ((model(x)[:, :1] - y) / (step != 27)).square().mean().backward()
        optimiser.step()"""


def test_a_band_or_a_finding_opens_its_first_step(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", LOOP])
    nb.run(0, 1)
    root = nb.cell(1).locator("[data-tracelab]")
    opened = root.locator(".tl-explorer .tl-heading code")
    expect(root.locator("[data-outcome]")).to_contain_text("in 60 steps")

    def click(chart, share):
        box = (plot := root.locator(f'[data-chart="{chart}"]')).bounding_box()
        plot.click(position={"x": share * box["width"], "y": box["height"] - 5})

    for chart in ("a heatmap", "lines", "loss", "gradient"):
        click(chart, 0.01)
        expect(opened).to_have_text("step 0")
        click(chart, 0.9)
        expect(opened).to_have_text("step 27")

    for text, step in (("From step 10", 10), ("At step 27", 27)):
        root.locator("[data-watch-finding]", has_text=text).click()
        expect(opened).to_have_text(f"step {step}")
        expect(opened).to_be_in_viewport()
    root.get_by_role("button", name="Details").nth(1).click()
    expect(root.locator(".tl-watch-card.tl-warning")).to_be_visible()
    expect(opened).to_have_text("step 27")
