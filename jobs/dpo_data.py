"""Write made-up preference pairs for jobs/dpo.yaml: python jobs/dpo_data.py FILE

The chosen answer does as the system prompt asks. The rejected one has the right number too, in another form.
"""

import json
import random
import sys
from pathlib import Path
from typing import Any

SYSTEM = (
    "You keep the accounts of a small shop. Answer each question with the sum written out, and then the result, and "
    "nothing else. Do not greet the customer, do not repeat the question, and do not offer further help."
)
GOODS = ("apples", "candles", "pencils", "stamps", "spoons", "buttons", "nails", "ribbons")
REJECTED = ("The shop has {total} {goods}.", "There are {total} {goods} in all.", "Hello! That makes {total} {goods}.")


def make_pair(rng: random.Random) -> dict[str, Any]:
    in_stock = rng.randint(2, 60)
    delivered = rng.randint(2, 39)
    goods = rng.choice(GOODS)
    total = in_stock + delivered
    question = f"The shop has {in_stock} {goods}, and {delivered} more arrive. How many does it have now?"
    return {
        "prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}],
        "chosen": f"{in_stock} + {delivered} = {total}",
        "rejected": rng.choice(REJECTED).format(total=total, goods=goods),
    }


if __name__ == "__main__":
    file = Path(sys.argv[1])
    rng = random.Random(0)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(make_pair(rng)) + "\n" for _ in range(400)))
