"""Reports at a prompt, in a notebook and as a page."""

import base64
import copy
import io
from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import sparseframe as sf
import tiny_models
from support import Mixed, mlp

HOSTILE = """<script>alert("&'")</script><img src=x onerror=alert(1)>"""


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text, self.rows = [], "", []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.rows += [[]] * (tag == "tr")

    def handle_data(self, data):
        self.text += data
        if self.rows:
            self.rows[-1].append(self.rows[-1].pop() + data if self.tags[-1][0] == "wbr" else data)

    def row(self, name):
        return next(row for row in self.rows if row[0] == name)


def hostile_model():
    model = nn.Sequential()
    model.add_module(HOSTILE, nn.Linear(64, 32))
    return model


def test_the_page_shows_each_layers_error_and_mask(tmp_path):
    model, x = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 16)), torch.randn(32, 64)
    dense = copy.deepcopy(model)
    sf.Pipeline([sf.Prune("2:4"), sf.Compress(layout="nm")]).run(model, [x], html=tmp_path / "new/report.html")
    page = Page((tmp_path / "new/report.html").read_text())
    assert {"sparsity", "bytes in memory", "agreement", "latency"} <= {row[0] for row in page.rows}
    with torch.no_grad():
        hidden = dense[:2](x)
        assert f"{(model[2](hidden) - dense(x)).norm() / dense(x).norm():.1%}" in page.row("2.weight")
    first = next(attributes["src"] for tag, attributes in page.tags if tag == "img")
    pixels = np.array(Image.open(io.BytesIO(base64.b64decode(first.partition(",")[2]))))
    assert np.array_equal(pixels < 128, (model[0].to_dense().weight != 0)[:16, :48])


def test_the_page_keeps_names_as_text_and_needs_nothing_else(tmp_path):
    pipeline = sf.Pipeline([sf.Prune("2:4", include=HOSTILE)], gate={"max_output_error": 0})
    with pytest.raises(sf.QualityError):
        pipeline.run(hostile_model(), [torch.randn(4, 64)], html=tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    assert page.row(f"{HOSTILE}.weight")
    assert "Past the gate" in page.text
    assert not {"script", "link", "a"} & {tag for tag, _ in page.tags}
    assert all(own["src"].startswith("data:image/png") for _, own in page.tags if "src" in own)


@pytest.mark.parametrize("make", [Mixed, tiny_models.gpt2, tiny_models.t5, tiny_models.resnet])
def test_the_page_has_every_pruned_weight(tmp_path, make):
    model = make()
    data = [torch.randn(2, 8, 5, 5)] if make is Mixed else tiny_models.batches(model)
    steps = [sf.Prune(0.5), sf.Compress(weights="int8")][: 1 if make is tiny_models.resnet else 2]
    report = sf.Pipeline(steps).run(model, data, html=tmp_path / "r.html")
    page = Page((tmp_path / "r.html").read_text())
    pruned = [layer for layer in report.steps[0].layers if layer.action == "pruned"]
    assert sum(tag == "img" for tag, _ in page.tags) >= 2 * len(pruned) > 0
    assert "undefined" not in page.text


def test_only_an_earlier_page_is_replaced(tmp_path):
    for _ in range(2):
        sf.Pipeline([sf.Prune("2:4")]).run(mlp(), html=tmp_path / "r.html", measure=False)
    (tmp_path / "r.html").write_text("mine")
    with pytest.raises(sf.ConfigError, match="would overwrite"):
        sf.Pipeline([sf.Prune("2:4")]).run(model := mlp(), html=tmp_path / "r.html")
    assert sf.calculate_density(model[0].weight) == 1


def test_every_report_shows_its_text_at_a_prompt_and_in_a_notebook(tmp_path):
    model, data = hostile_model().append(nn.Linear(32, 8)), [torch.randn(8, 64)]
    dense, pipeline = copy.deepcopy(model), sf.Pipeline([sf.Prune("2:4")])
    reports = [
        pruned := sf.prune(model, "2:4"),
        sf.recover(model, dense, data, steps=1),
        sf.apply_masks(model),
        sf.sparsify_activations(model, "2:4"),
        sf.compress(model),
        sf.save(model, tmp_path),
        sf.quantize(nn.Embedding(10, 16)),
        pipeline.dry_run(mlp()),
        pipeline.run(mlp(), measure=False),
    ]
    for report in reports:
        page = Page(report._repr_html_())
        assert repr(report) == str(report)
        assert page.text.startswith(str(report))
        assert not {"script", "img"} & {tag for tag, _ in page.tags}
    assert "50.0%" in Page(pruned._repr_html_()).row(HOSTILE)
