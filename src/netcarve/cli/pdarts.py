"""`netcarve pdarts search` and `train`, with the flags and defaults of the authors' scripts."""

from typing import Any

import typer

from netcarve.cli.options import takes_options
from netcarve.cli.running import long_command
from netcarve.paper_flags import PAPER_SEARCH_FLAGS, PAPER_TRAIN_FLAGS

app = typer.Typer(
    help="P-DARTS with its authors' flags, protocol and log.", no_args_is_help=True, rich_markup_mode=None
)


@app.command()
@takes_options(PAPER_SEARCH_FLAGS)
def search(**flags: Any) -> None:
    """Search for a cell, as train_search.py does. It ends with the genotype."""
    with long_command():
        from netcarve.compat import pdarts

        pdarts.search(**flags)


@app.command()
@takes_options(PAPER_TRAIN_FLAGS)
def train(**flags: Any) -> None:
    """Train a genotype's network, as train_cifar.py does, and export it."""
    with long_command():
        from netcarve.compat import pdarts

        pdarts.train(**flags)
