from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = Path(__file__).parents[1] / "notebooks"


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "shows"),
    [
        ("1-first-vector", "<svg"),
        ("2-reading-the-maps", "image/png"),
        ("3-your-own-study", "<td>sparse</td>"),
    ],
)
def test_a_notebook_runs(name, shows, tmp_path):
    notebook = nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    assert shows in str([cell.get("outputs") for cell in notebook.cells])
