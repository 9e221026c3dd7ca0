import nbformat
from nbclient import NotebookClient

from support import ROOT


def test_the_example_notebook_runs_in_a_kernel_with_progress_and_views(tmp_path, prefect_home):
    notebook = nbformat.read(ROOT / "examples/tour.ipynb", as_version=4)
    setup = notebook.cells[1]  # a tiny untrained network stands in for the hub's
    setup.source = setup.source.replace('"resnet18.a1_in1k"', '"test_resnet", "pretrained": False')
    every_line = "from farfield._utils import display; display._NOTABLE_SECONDS = 0"
    with_prefect = 'assert farfield.run(study | {"betas": [3]}, workers=1)["computed"]'
    notebook.cells = [
        nbformat.v4.new_code_cell(every_line),
        *notebook.cells,
        nbformat.v4.new_code_cell(with_prefect),
    ]
    NotebookClient(notebook, timeout=400, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    shown = "".join(output.get("data", {}).get("text/html", "") for output in outputs)
    assert (
        "embed resnet18" in printed and "\n0 images embedded" in f"\n{printed}" and "Traceback" not in printed
    )
    for view in ("steps to compute", "Recommended:", "files removed", "with the threshold"):
        assert view in shown
    assert any("image/svg+xml" in output.get("data", {}) for output in outputs)
