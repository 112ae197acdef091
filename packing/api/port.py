"""`packing init --from`: a config of ours from one of axolotl or LLaMA-Factory."""

from packing.config.loading import read_config
from packing.core.errors import PackingError
from packing.core.new_files import write_new_files
from packing.porting.convert import convert
from packing.porting.output import config_text, report_text


def port_config(original: str, out: str, gpus: int | None = None) -> str:
    """Convert the file `original`, write the result to `out`, and return the list of what became of each key.

    `gpus` is how many the original trained on, which is part of its batch size.
    """
    port = convert(original, out, gpus)
    try:
        if "objective" in port.tree["train"]:
            from packing.api.load_config import load_config  # it checks the objective's options, and loads torch

            load_config(port.tree)
        else:
            read_config(port.tree)
    except PackingError as error:
        raise PackingError(
            f"Cannot convert {original}, since it would give a config that is refused: {error}"
        ) from None
    write_new_files({out: config_text(port), **port.side_files})
    return report_text(port)
