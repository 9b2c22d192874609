import base64

import pytest
from support.play import play
from support.server import Fail, Say

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)

BUSY = """
tools.add{ name = 'look', description = 'Look it up.', params = { word = 'string' },
           run = function(a) return a.word end }
models.use('lab/m', { temperature = 0.5 })
local talk = messages.new():system('Be brief.'):system('Be kind.'):user((user_input()))
models.loop(talk, { speaker = 'Owl' })
log('halfway')
pcall(models.infer, 'this fails')
local verdict = models.loop(messages.new():user('judge'), { expect = { ok = 'boolean' } })
return 'verdict ' .. tostring(verdict.ok)
"""


@pytest.fixture
def busy(workshop, server):
    """Plays a run named busy, with `text` in every place where a stranger's text can be."""

    def run(text="heron"):
        server.script(
            Say(f"Looking. {text}", thinking=f"Hmm. {text}", calls=[("look", {"word": text})]),
            text,
            Fail(400, f"refused {text}"),
            f"not JSON {text}",
            '{"ok": true}',
        )
        played = play(workshop.agent(BUSY), f"Find {text}", name="busy")
        assert played.result == "verdict true"
        return played

    return run


@pytest.fixture
def picture(workshop):
    """A run named picture, and the address of what was attached to it."""
    (workshop.project / "dot.png").write_bytes(PNG)
    assert workshop("run", "chat", "What is it?", "-a", "dot.png", "-n", "picture").code == 0
    return f"data:image/png;base64,{base64.b64encode(PNG).decode()}"
