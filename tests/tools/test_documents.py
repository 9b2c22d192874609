"""Pictures, PDFs and notebooks, as `read`, `grep` and an attachment give them."""

import base64
import io
import json
import random

import mcp_types as types
import pytest
from PIL import Image
from support.pdf import document
from support.tools import Bench

from workshop.runtime.messages import Images
from workshop.tools.files import documents
from workshop.tools.mcp.replies import as_text
from workshop.types.errors import WorkshopError
from workshop.util.text import Decoder


@pytest.fixture
def bench():
    bench = Bench()
    bench.is_for_model = True
    return bench


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def attached(bench, data):
    images = Images()
    images.attach("", [str(bench.put("shot", data))], 2**24, Decoder())
    [url] = images.urls.values()
    sent = base64.b64decode(url.partition(",")[2])
    picture = Image.open(io.BytesIO(sent))
    assert url.startswith(f"data:{picture.get_format_mimetype()};")
    return sent, picture


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGBA", "PNG"), ("1", "PNG"), ("P", "GIF"), ("CMYK", "JPEG"), ("RGB", "WEBP")],
)
def test_a_picture_is_scaled_only_if_it_must_be(bench, mode, kind):
    assert attached(bench, saved(Image.new(mode, (4000, 100)), kind))[1].size == (2000, 50)
    assert attached(bench, saved(Image.new(mode, (9000, 1)), kind))[1].size == (2000, 1)
    tiny = saved(Image.new(mode, (1, 1)), kind)
    assert attached(bench, tiny)[0] == tiny


@pytest.mark.slow
def test_a_heavy_picture_is_made_lighter(bench):
    noise = saved(Image.frombytes("RGB", (1300, 1300), random.Random(0).randbytes(3 * 1300**2)))
    sent, picture = attached(bench, noise)
    assert len(sent) <= documents.MAX_PICTURE_BYTES < len(noise) and picture.size == (1300, 1300)
    assert bench("read", path="shot") == f"[shot image/jpeg {len(sent)}]"


def test_a_scaled_picture_stays_upright_and_keeps_its_greys(bench):
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held on its side.
    photo = saved(Image.new("RGB", (4000, 100)), "JPEG", exif=exif)
    assert attached(bench, photo)[1].size == (50, 2000)
    grey = saved(Image.new("I;16", (4000, 10), 2**15))
    assert attached(bench, grey)[1].getpixel((0, 0)) == (128, 128, 128)


def test_a_picture_from_an_mcp_server_is_fitted_too(bench):
    def result(data):
        part = types.ImageContent(data=base64.b64encode(data).decode(), mime_type="image/gif")
        return as_text(types.CallToolResult(content=[part]), "shot", bench).text

    assert result(saved(Image.new("P", (4000, 100)), "GIF")).startswith("[shot image/png ")
    assert result(b"GIF89a" + bytes(2**22)).startswith("[left out: shot is over 3.75 MiB")


def test_too_many_pixels_are_refused(bench):
    bench.put("bomb", saved(Image.new("1", (14_000, 14_000))))
    assert "too many pixels" in bench.error("read", path="bomb")


def test_a_pdf_is_read_and_searched_by_page(bench):
    bench.put("a.pdf", document("Tea", "", "More tea"))
    bench.put("scan.pdf", document(""))
    bench.put("z.txt", "tea")
    whole = "[Page 1]\nTea\n[Page 2 has no text.]\n[Page 3]\nMore tea\n"
    assert bench("read", path="a.pdf") == whole
    assert bench("read", path="a.pdf", limit=1).endswith("[Pages 1-1 of 3. Go on with offset=2.]")
    assert bench("read", path="a.pdf", offset=3) == "[Page 3]\nMore tea\n"
    assert "it has 3 pages" in bench.error("read", path="a.pdf", offset=4)
    assert bench("grep", pattern="tea") == (
        f"z.txt:1:tea\na.pdf:page 3:More tea\n\n[scan.pdf was not searched: {documents.NO_TEXT}.]"
    )
    assert bench("grep", pattern="ea", path="a.pdf", names_only=True) == "a.pdf"
    assert (
        Images().attach("", ["a.pdf"], 2**20, Decoder()) == f'<file name="a.pdf">\n{whole}</file>'
    )


def test_a_long_pdf_comes_in_whole_pages(bench):
    bench.put("a.pdf", document("a" * 30_000, "b" * 60_000, "c"))
    assert bench("read", path="a.pdf").endswith("a\n\n[Pages 1-1 of 3. Go on with offset=2.]")
    second = bench("read", path="a.pdf", offset=2)
    assert "bbb" in second and "Output is cut" in second and second.endswith("offset=3.]")


def test_a_pdf_that_opens_with_no_password_is_read(bench):
    bench.put("a.pdf", document("Tea", user_password="", owner_password="owner"))
    assert "Tea" in bench("read", path="a.pdf") and "Tea" in bench("grep", pattern="Tea")


@pytest.mark.parametrize(
    ("reason", "make"),
    [
        ("has no text", lambda: document("", "")),
        ("is encrypted", lambda: document("Tea", user_password="secret")),
        ("damaged", lambda: document("Tea")[:200]),
        ("too large", lambda: document("a" * 9 * 2**20)),
    ],
)
def test_a_pdf_that_gives_no_text_says_why(bench, reason, make):
    bench.put("a.pdf", make())
    assert reason in bench.error("read", path="a.pdf")
    assert reason in bench.error("grep", path="a.pdf", pattern="Tea")
    with pytest.raises(WorkshopError, match=reason):
        Images().attach("", ["a.pdf"], 2**24, Decoder())


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_PAGES", "MAX_SECONDS"])
def test_a_huge_pdf_is_refused(bench, monkeypatch, limit):
    bench.put("a.pdf", document("Tea"))
    monkeypatch.setattr(documents, limit, 0)
    assert "split it" in bench.error("read", path="a.pdf")


def test_a_notebook_is_read_as_its_cells_and_not_overwritten_with_them(bench):
    plot = {"data": {"image/png": "A" * 40_000, "text/plain": ["<Figure>"]}}
    outputs = [{"text": ["1\n"]}, plot, {"ename": "KeyError", "evalue": "'x'"}]
    cells = [
        {"cell_type": "markdown", "source": "# Sales"},
        {"cell_type": "code", "source": ["print(1)\n", "plot()"], "outputs": outputs},
    ]
    bench.put("a.ipynb", text := json.dumps({"cells": cells}))
    shown = bench("read", path="a.ipynb")
    assert shown.startswith(
        "[Cell 1: markdown]\n# Sales\n[Cell 2: code]\nprint(1)\nplot()\n[Output]\n1\n"
        "[Output, without its image/png]\n<Figure>\n[Error]\nKeyError: 'x'\n\n[These are"
    )
    assert "AAA" not in Images().attach("", ["a.ipynb"], 2**20, Decoder())
    assert "is a notebook" in bench.error("write", path="a.ipynb", content=shown)
    assert bench("read", path="a.ipynb", raw=True) == f"1\t{text}"
    bench.put("broken.ipynb", "<<<<<<< HEAD\n")
    assert bench("read", path="broken.ipynb") == "1\t<<<<<<< HEAD\n"
    bench.is_for_model = False
    assert bench("read", path="a.ipynb") == text
