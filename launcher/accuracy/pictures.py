"""Pictures that `--parity` draws, for a model that takes images."""

import base64
import io
from typing import Any

from PIL import Image, ImageDraw


def draw_words(text: str, size: tuple[int, int]) -> Image.Image:
    """Black text in the middle of a white picture."""
    image = Image.new("RGB", size, "white")
    font_size = min(size[0] // max(map(len, text.splitlines())), size[1] // (2 * len(text.splitlines())))
    ImageDraw.Draw(image).text((size[0] / 2, size[1] / 2), text, "black", anchor="mm", font_size=font_size)
    return image


def image_chats() -> list[list[dict[str, Any]]]:
    """A model can read the words out only if their KV is right. The second chat has text between two images."""

    def picture(text: str, size: tuple[int, int]) -> dict[str, Any]:
        file = io.BytesIO()
        draw_words(text, size).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return {
            "type": "image_url",
            "image_url": {"url": url},
        }

    def text(words: str) -> dict[str, Any]:
        return {"type": "text", "text": words}

    contents = [
        [picture("violet harbor 4172\nquiet engine 9035", (640, 160)), text("Write out all the text in the image.")],
        [
            text("First:"),
            picture("maple 58\nrocket", (120, 480)),
            text("Second:"),
            picture("copper window 6209", (500, 100)),
            text("Write out the text in each image."),
        ],
    ]
    return [[{"role": "user", "content": content}] for content in contents]
