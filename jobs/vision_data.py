"""Draws pictures of shapes, and writes questions about them, for jobs/vision.yaml: python jobs/vision_data.py FOLDER"""

import json
import random
import sys
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
CORNERS = {"triangle": 3, "square": 4, "circle": 64}


def draw(rng: random.Random, file: Path) -> str:
    """Returns what it shows."""
    colour, shape = rng.choice(COLOURS), rng.choice(list(CORNERS))
    width, height = rng.randint(200, 320), rng.randint(200, 320)
    picture = Image.new("RGB", (width, height), "white")
    circle = (rng.randint(90, width - 90), rng.randint(90, height - 90), rng.randint(50, 85))
    ImageDraw.Draw(picture).regular_polygon(circle, CORNERS[shape], fill=colour)
    picture.save(file)
    return f"shape: {shape}, colour: {colour}"


def row(rng: random.Random, folder: Path, number: int) -> dict[str, Any]:
    names = [f"pictures/{number}-{each}.png" for each in range(rng.choice((1, 1, 1, 2)))]
    answer = "; ".join(draw(rng, folder / name) for name in names)
    question = [*({"type": "image"} for _ in names), {"type": "text", "text": "What do you see?"}]
    return {
        "messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}],
        "images": names,
    }


if __name__ == "__main__":
    folder, rng = Path(sys.argv[1]), random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row(rng, folder, each)) + "\n" for each in range(200)))
