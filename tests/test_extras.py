"""A plain install has none of the optional extras, though the tests' environment has them all."""

import subprocess
import sys

import pytest

PROGRAM = """
import importlib, pathlib, sys, workshop

extras = "psycopg procrastinate acp opentelemetry.sdk huggingface_hub mistralrs tqdm boto3 azure"
sys.modules.update(dict.fromkeys(extras.split()))
root = pathlib.Path(workshop.__file__).parent
for file in sorted(root.rglob("*.py")):
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    if not name.startswith(("__", *sys.argv[1:])):
        importlib.import_module(f"workshop.{name}")
"""
BEHIND_AN_EXTRA = (
    "engine.worker",
    "frontends.acp",
    "journal.postgres",
    "providers.local.engine",
    "tracing.listener",
    "tracing.session",
)


@pytest.mark.slow
def test_every_other_module_imports_without_them():
    subprocess.run([sys.executable, "-c", PROGRAM, *BEHIND_AN_EXTRA], check=True)
