"""Draw pictures of shapes, and write questions about them, for jobs/vision.yaml: python jobs/vision_data.py FOLDER"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
CORNERS = {"triangle": 3, "square": 4, "circle": 64}


def draw_shape(rng: random.Random, file: Path) -> str:
    """Save a picture of a random shape, and return its description."""
    colour = rng.choice(COLOURS)
    shape = rng.choice(list(CORNERS))
    width = rng.randint(200, 320)
    height = rng.randint(200, 320)
    picture = Image.new("RGB", (width, height), "white")
    centre = (rng.randint(90, width - 90), rng.randint(90, height - 90))
    radius = rng.randint(50, 85)
    ImageDraw.Draw(picture).regular_polygon((centre, radius), CORNERS[shape], fill=colour)
    picture.save(file)
    return f"shape: {shape}, colour: {colour}"


def make_row(rng: random.Random, folder: Path, number: int) -> dict[str, Any]:
    """Draw one picture or two, and return a chat about them."""
    picture_count = rng.choice((1, 1, 1, 2))
    names = [f"pictures/{number}-{index}.png" for index in range(picture_count)]
    answer = "; ".join(draw_shape(rng, folder / name) for name in names)
    question = [*({"type": "image"} for _ in names), {"type": "text", "text": "What do you see?"}]
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        "images": names,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    rng = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    rows = [make_row(rng, folder, number) for number in range(200)]
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
