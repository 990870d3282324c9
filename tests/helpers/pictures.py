"""Images and PDFs whose content is known, and ways to tell which of them a request holds."""

import base64
import io

from PIL import Image

from batchgen.frontend.images.loading import load_image
from batchgen.protocol.errors import RequestError

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def saved(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def png(colour, size=(8, 6)):
    return saved(Image.new("RGB", size, colour))


def tiff(*colours):
    first, *others = (Image.new("RGB", (8, 6), colour) for colour in colours)
    return saved(first, "TIFF", save_all=True, append_images=others)


def pdf(*colours, points=(36, 18), is_encrypted=False):
    """A page of each colour. It is written by hand, so that no PDF library has a part in it."""
    width, height = points
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(colours)))
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        f"<</Type/Pages/Kids[{kids}]/Count {len(colours)}>>",
    ]
    for colour in colours:
        box, stream = f"[0 0 {width} {height}]", len(objects) + 2
        paint = " ".join(str(part / 255) for part in colour) + f" rg 0 0 {width} {height} re f"
        objects.append(f"<</Type/Page/Parent 2 0 R/MediaBox{box}/Contents {stream} 0 R>>")
        objects.append(f"<</Length {len(paint)}>>\nstream\n{paint}\nendstream")
    text, table = "%PDF-1.4\n", "0000000000 65535 f \n"
    for number, one in enumerate(objects, 1):
        table += f"{len(text):010} 00000 n \n"
        text += f"{number} 0 obj\n{one}\nendobj\n"
    lock = f"/Encrypt<</Filter/Standard/V 1/R 2/P -4/O<{'ab' * 32}>/U<{'cd' * 32}>>>/ID[<01><01>]"
    count = len(objects) + 1
    trailer = f"<</Size {count}/Root 1 0 R{lock if is_encrypted else ''}>>"
    end = f"xref\n0 {count}\n{table}trailer\n{trailer}\nstartxref\n{len(text)}\n%%EOF\n"
    return (text + end).encode()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def colours(request):
    """The colour of each of its images, or the text of its error."""
    try:
        if isinstance(request.prompt, RequestError):
            raise request.prompt
        return [load_image(image).getpixel((1, 1)) for image in request.images]
    except RequestError as error:
        return f"{error.code}: {error}"
