"""The `inspect` command, for tests that read what it prints."""

import yaml
from typer.testing import CliRunner

from packing.cli import app


def run_inspect(tmp_path, config, *arguments):
    """Run `packing inspect` in this process, and return its standard output."""
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    result = CliRunner().invoke(app, ["inspect", str(tmp_path / "config.yaml"), *arguments], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout
