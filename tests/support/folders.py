"""Folders of model files, and what a scan makes of them."""

from pathlib import Path


def write(root, *names, content="x"):
    """Makes each file under `root`, or a folder if its name ends in a slash."""
    for name in names:
        path = Path(root, name)
        (path if name.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if not name.endswith("/"):
            path.write_text(content)
    return Path(root)


def summary(scan, root=None):
    """Model -> version -> its path under `root`, or its file's name, with faults by name."""
    if scan.problem:
        return scan.problem.fault.name

    def describe(version):
        if version.problem:
            return version.problem.fault.name
        return str(version.path.relative_to(root)) if root else version.path.name

    return {
        name: model.problem.fault.name
        if model.problem
        else {number: describe(version) for number, version in model.versions.items()}
        for name, model in scan.models.items()
    }
