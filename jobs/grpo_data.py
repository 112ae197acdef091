"""Write made-up rollouts for jobs/grpo.yaml: python jobs/grpo_data.py FILE

Each question has four answers. One that gives the right sum has a reward of 1, and half a point more if it is brief.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

BRIEF = "{total}"
FORMS = (BRIEF, "The sum is {total}.", "Hello! That makes {total}.")


def make_group(rng: random.Random, number: int) -> list[dict[str, Any]]:
    first = rng.randint(2, 60)
    second = rng.randint(2, 39)
    prompt = [{"role": "user", "content": f"What is {first} + {second}? Answer with the number alone."}]
    rollouts = []
    for _ in range(4):
        error = rng.choice((0, 0, 1, 10))
        form = rng.choice(FORMS)
        reward = 0.0 if error else 1.0 + 0.5 * (form == BRIEF)
        completion = form.format(total=first + second + error)
        rollouts.append({"prompt": prompt, "completion": completion, "group": number, "reward": reward})
    return rollouts


if __name__ == "__main__":
    file = Path(sys.argv[1])
    rng = random.Random(0)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for number in range(200) for row in make_group(rng, number)))
