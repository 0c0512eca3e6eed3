"""The notebooks run. ``python tests/test_notebooks.py [NAME...]`` renews their saved outputs."""

import os
import re
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"
SHOWS = {
    "1-first-vector": "<svg",
    "2-reading-the-maps": "image/png",
    "3-your-own-study": "<td>sparse</td>",
    "4-from-a-csv-to-a-circuit": "heads decide whether",
    "5-instructions-or-demonstrations": "In both circuits",
}


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def executed(name, folder):
    """The notebook, run as by a user with no data of their own, less its bars and warnings."""
    notebook = read(name)
    environment = {key: value for key, value in os.environ.items() if key != "DYVEC_DATA"}
    environment |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "DYVEC_STORE": str(folder / "store")}
    client = NotebookClient(notebook, timeout=1800, record_timing=False, store_widget_state=False)
    client.execute(cwd=folder, env=environment)
    for cell in code_cells(notebook):
        cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    return notebook


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@pytest.mark.real
@pytest.mark.parametrize("name", list(SHOWS)[:-1])  # The last needs a larger model, and minutes.
def test_a_notebook_runs(name, tmp_path):
    assert SHOWS[name] in str([cell.outputs for cell in code_cells(executed(name, tmp_path))])


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_is_saved_with_small_clean_outputs(path):
    cells = code_cells(read(path.stem))
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    outputs = str([cell.outputs for cell in cells])
    assert SHOWS[path.stem] in outputs
    assert not re.search(r"\B/(tmp|home|root|work|Users)/\w+[/.]|it/s\]|widget-view", outputs)
    assert path.stat().st_size < 400_000


if __name__ == "__main__":
    for chosen in sys.argv[1:] or SHOWS:
        with TemporaryDirectory() as scratch:
            nbformat.write(executed(chosen, Path(scratch)), NOTEBOOKS / f"{chosen}.ipynb")
