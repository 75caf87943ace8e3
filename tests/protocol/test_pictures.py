"""JPEG and PNG as cameras and libraries write them give Pillow's own pixels. Costly oddities are refused."""

import io

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from dreamserve.errors import Refusal
from dreamserve.protocol.pictures import Encoded
from tests.support import rude
from tests.support.episodes import drawn_frame

PICTURE = Image.fromarray(drawn_frame(0, 0))


def saved(format, mode="RGB", **options):
    PICTURE.convert(mode).save(output := io.BytesIO(), format, **options)
    return output.getvalue()


def exif():
    tags = Image.Exif()
    tags[0x0112], tags[0x010E] = 6, "\xff\xda" * 100  # an orientation, which was never applied
    return tags


def in_small_chunks(png, size):
    start = png.index(b"IDAT") + 4
    pixels = png[start : start + int.from_bytes(png[start - 8 : start - 4])]
    chunks = [rude.png_chunk(b"IDAT", pixels[at : at + size]) for at in range(0, len(pixels), size)]
    return png[: start - 8] + b"".join(chunks) + png[-12:]


TEXT = PngImagePlugin.PngInfo()
TEXT.add_text("camera", "wrist" * 100, zip=True)
JPEG, SECOND = saved("JPEG"), {"save_all": True, "append_images": [PICTURE.rotate(180)]}
FILES = {
    **{f"PNG {mode}": saved("PNG", mode) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")},
    "PNG with transparency": saved("PNG", "P", transparency=3),
    "PNG with text and a profile": saved("PNG", pnginfo=TEXT, icc_profile=bytes(3000), exif=exif()),
    "PNG in small chunks": in_small_chunks(saved("PNG", "1"), 20),
    "animated PNG": saved("PNG", **SECOND),
    **{f"JPEG {mode}": saved("JPEG", mode) for mode in ("RGB", "L", "CMYK")},
    "JPEG kept in RGB": saved("JPEG", keep_rgb=True),
    "progressive JPEG": saved("JPEG", progressive=True, subsampling=0),
    "JPEG with restart markers": saved("JPEG", restart_marker_blocks=4),
    "JPEG from a phone": saved("JPEG", exif=exif(), icc_profile=bytes(200_000), comment="hi") + b"\xff\xda" * 500,
    "JPEG with a second picture": saved("MPO", **SECOND),
    "JPEG with bytes between segments": JPEG.replace(b"\xff\xdb", b"\0\0\xff\xff\xdb", 1),
}


@pytest.mark.parametrize("name", FILES)
def test_the_pixels_are_pillows(name):
    picture = Encoded("camera", FILES[name])
    assert (picture.height, picture.width) == (180, 320) and picture.passes() <= 2
    np.testing.assert_array_equal(picture.decode(), np.asarray(Image.open(io.BytesIO(FILES[name])).convert("RGB")))


SCAN = JPEG[JPEG.index(b"\xff\xda") :][:20]
COSTLY = {
    "scans": JPEG[:-2] + SCAN * 1000 + JPEG[-2:],
    "JPEG segments": JPEG[:2] + b"\xff\xfe\0\2" * 1000 + JPEG[2:],
    "JPEG tables": JPEG[:2] + (b"\xff\xdb\xf0\0" + bytes(0xF000 - 2)) * 3 + JPEG[2:],
    "PNG chunks": rude.with_chunks(FILES["PNG RGB"], rude.png_chunk(b"abCd", b"") * 1000),
    "PNG data chunks": rude.with_chunks(FILES["PNG RGB"], rude.png_chunk(b"IDAT", b"") * 20_000),
}


@pytest.mark.parametrize("name", COSTLY)
def test_thousands_of_parts_are_refused(name):
    with pytest.raises(Refusal, match="expected at most") as refusal:
        picture = Encoded("camera", COSTLY[name])
        picture.passes(), picture.decode()
    assert refusal.value.cause == "limit"
