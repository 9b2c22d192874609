import csv

import pytest


@pytest.fixture
def table(workshop):
    """Writes rows.csv with these texts, beside an agent that asks the model about each."""
    workshop.agent("return models.infer(args)")

    def write(*texts):
        lines = [f"{at},{text}\n" for at, text in enumerate(texts, 1)]
        return workshop.write("rows.csv", "".join(["id,text\n", *lines]))

    return write


@pytest.fixture
def output(workshop):
    """Reads out.csv as rows, or one column of it."""

    def read(column=None):
        path = workshop.project / "out.csv"
        if not path.exists():
            return []
        with path.open(newline="", encoding="utf-8-sig") as file:
            return [row[column] if column else row for row in csv.DictReader(file)]

    return read
