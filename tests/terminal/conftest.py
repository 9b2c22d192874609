import pytest
from support.terminal import Terminal


@pytest.fixture
def chat(workshop):
    with Terminal() as terminal:
        yield terminal.expect("chat · lab/m").prompt()
