"""A picture reaches the model as a viewer would show it."""

import base64
import io

from PIL import Image, ImageDraw
from support.server import read


def drawn(ink, mode="RGBA"):
    image = Image.new("RGBA", (120, 60), (*ink, 0))
    ImageDraw.Draw(image).text((10, 10), "Total", fill=(*ink, 255), font_size=36)
    return image.convert(mode)


def sent_pictures(server):
    lists = [message["content"] for message in server.requests[-1]["messages"] if isinstance(message["content"], list)]
    urls = [part["image_url"]["url"] for parts in lists for part in parts if part["type"] == "image_url"]
    return [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]


def test_text_on_a_transparent_ground_is_legible(deskhand):
    black, white = (0, 0, 0), (255, 255, 255)
    images = {"black.png": drawn(black), "white.png": drawn(white), "grey.png": drawn(black, "LA")}
    images |= {"palette.png": drawn(black, "P"), "black.webp": drawn(black), "black.gif": drawn(black)}
    for name, image in images.items():
        image.save(deskhand.project / name)
    deskhand.do(*map(read, images))
    extremes = [picture.convert("L").getextrema() for picture in sent_pictures(deskhand.server)]
    assert {name: light - dark > 150 for name, (dark, light) in zip(images, extremes)} == dict.fromkeys(images, True)


def test_a_photograph_is_turned_upright(deskhand):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (80, 40)).save(deskhand.project / "photo.jpg", exif=exif)
    deskhand.do(read("photo.jpg"))
    assert [picture.size for picture in sent_pictures(deskhand.server)] == [(40, 80)]


def test_a_file_that_is_no_image_is_a_failed_call(deskhand):
    deskhand.file("a.png", "version https://git-lfs.example/spec/v1\n")
    deskhand.do(read("a.png"))
    assert deskhand.outcomes() == [False]
