"""Pictures as text, so that a report needs no other file."""

import base64
import io
import re

from PIL import Image

_DATA_URI = re.compile(r"data:image/(png|jpeg);base64,[A-Za-z0-9+/=]+")


def data_uri(picture: Image.Image, image_format: str = "png") -> str:
    content = io.BytesIO()
    picture.save(content, image_format, quality=85)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"


def require_data_uri(uri: str) -> str:
    if not _DATA_URI.fullmatch(uri):
        raise ValueError("a picture is not an embedded PNG or JPEG")
    return uri
