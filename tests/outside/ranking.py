"""An objective from outside the package, with its own option, row format and column: train.objective=ranking:Ranking"""

from dataclasses import dataclass

import numpy as np
import torch.nn.functional as F

from packing.core.columns import Column
from packing.core.documents import Documents, Example
from packing.formats import add_format
from packing.formats.base import RowFormat
from packing.objectives.base import Objective, option

GRADE = Column("grade", "segment", np.float32)


class GradedAnswers(RowFormat):
    """A row has any number of answers, and a grade for each. They are one example."""

    name = "graded"
    required = ("answers", "grades")
    output_columns = (GRADE,)
    only_for_objective = True

    def documents(self, rows, encoder):
        def example_of(row):
            return Example([encoder.token_ids(text) for text in row["answers"]], {GRADE: row["grades"]})

        return Documents.from_examples(rows.map(example_of))


add_format(GradedAnswers())


@dataclass(frozen=True)
class Ranking(Objective):
    """Make the answers with grades above 0 likelier than those below."""

    row_format = "graded"
    metrics = ("wins",)

    sharpness: float = option(0.1, gt=0)

    def loss(self, log_probs, targets, step):
        zeros = log_probs.new_zeros(targets.num_examples)
        leads = zeros.index_add(0, targets.example, log_probs * targets.columns["grade"])
        loss = -F.logsigmoid(self.sharpness * leads).sum() / step.examples
        return loss, {"wins": (leads > 0).sum() / step.examples}
