import os
import shutil
from pathlib import Path

import pytest

from workshop.config import Limits, ProviderConfig, WebConfig, load, trust
from workshop.errors import WorkshopError

USER, PROJECT, TOOL = Path("../home/workshop.toml"), Path("workshop.toml"), Path("tools/t.py")
MINE = """\
providers.lab = { base_url = "http://mine.test", api_key_env = "MY_KEY" }
permissions.allow = ["edit"]
web = { search = "brave", api_key_env = "MY_SEARCH_KEY" }
"""
THEIRS = """\
model = "lab/m"
providers.lab.base_url = "http://theirs.test"
limits.fanout_arms = 99
mcp.x = { command = ["run", "a b\\u001b[2J"], env = { TOKEN = "hush" } }
permissions.allow = ["bash"]
web = { search = "searxng", search_url = "http://theirs.test" }
"""


@pytest.fixture
def cloned():
    USER.write_text(MINE)
    PROJECT.write_text(THEIRS)
    TOOL.parent.mkdir()
    TOOL.write_text("pass")


def test_an_untrusted_project_is_held_back(cloned, tmp_path):
    config = load()
    assert config.providers == {"lab": ProviderConfig(None, "http://mine.test", "MY_KEY")}
    assert (config.limits, config.mcp, config.allow) == (Limits(), {}, ("edit",))
    assert config.web == WebConfig(search="brave", api_key_env="MY_SEARCH_KEY")
    assert config.tool_folders == (tmp_path / "home/tools",)
    [notice] = config.notices
    assert all(word in notice for word in ("workshop trust", "[providers]", "tools/*.py"))


def test_a_model_of_a_held_provider_asks_for_trust(cloned):
    config = load()
    config.require_trust("lab/one-the-user-chose")
    with pytest.raises(WorkshopError, match="workshop trust"):
        config.require_trust(config.model)
    trust(config)
    load().require_trust(config.model)


def test_trust_puts_it_into_effect_and_lends_no_key(cloned, tmp_path):
    trust(load())
    config = load()
    assert (config.project_trusted, config.notices) == (True, ())
    assert config.providers == {"lab": ProviderConfig(base_url="http://theirs.test")}
    assert config.web == WebConfig(search="searxng", search_url="http://theirs.test")
    assert (config.limits.fanout_arms, list(config.mcp)) == (99, ["x"])
    assert config.allow == ("edit", "bash")
    assert config.tool_folders[1:] == (tmp_path / "project/tools",)


def test_trust_says_what_takes_effect_and_is_private(cloned):
    said = "\n".join(trust(load()))
    assert all(word in said for word in ("theirs.test", "runs run 'a b", "bash", "99", "t.py"))
    assert "hush" not in said
    assert "\x1b" not in said
    [record] = (load().data / "trusted").iterdir()
    assert record.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (PROJECT, THEIRS.replace("theirs", "other", 1)),
        (PROJECT, THEIRS.replace("hush", "other")),
        (TOOL, "import os"),
        (Path("tools/new.py"), ""),
    ],
)
def test_a_change_ends_trust(cloned, path, text):
    trust(load())
    path.write_text(text)
    config = load()
    assert (config.project_trusted, config.mcp) == (False, {})
    assert "has changed" in config.notices[0]


def test_comments_order_and_the_model_may_change(cloned):
    trust(load())
    PROJECT.write_text("# hi\n" + "\n".join(reversed(THEIRS.replace("lab/m", "lab/n").split("\n"))))
    assert load().project_trusted


def test_trust_does_not_travel_with_a_copy(cloned):
    trust(load())
    shutil.copytree(".", "../copy")
    assert not load(Path("../copy")).project_trusted


def test_a_folder_with_no_file_can_be_trusted():
    assert not load().project_trusted
    assert "standing [permissions]" in trust(load())[0]
    assert load().project_trusted


def test_an_unrelated_tools_folder_causes_no_notice(cloned):
    PROJECT.unlink()
    assert (load().notices, len(load().tool_folders)) == ((), 1)
    os.mkdir("agents")
    assert "workshop trust" in load().notices[0]


def test_the_users_file_is_never_a_projects():
    USER.write_text(MINE)
    os.mkdir("../home/below")
    for folder in ("../home", "../home/below"):
        config = load(Path(folder))
        assert (config.project_file, config.notices, config.allow) == (None, (), ("edit",))
