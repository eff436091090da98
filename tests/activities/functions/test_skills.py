import pytest

from stretto import Agent
from stretto.activities.functions.skills import read_skill
from stretto.activities.runtime.call import Call
from stretto.activities.runtime.services import Services
from stretto.activities.storage.blobs import Blobs
from stretto.core.code.skills import load_skill
from stretto.core.data.errors import DefinitionError, StepError
from stretto.core.data.settings import Settings
from stretto.core.wire.calls import CallNote, SkillRead
from stretto.testing import Use

MANUAL = (
    "---\nname: style\ndescription: Our house style.\nlicense: MIT\n---\nBe brief.\n\n---\nEnd.\n"
)


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "house-style"
    (folder / "more").mkdir(parents=True)
    (folder / "SKILL.md").write_text(MANUAL)
    (folder / "more/words.md").write_text("Say use, not utilise.")
    (folder / "logo.png").write_bytes(b"\x89PNG")
    (folder / ".env").write_text("private")
    (tmp_path / "outside.md").write_text("private")
    (folder / "link.md").symlink_to(tmp_path / "outside.md")
    (folder / "env.md").symlink_to(folder / ".env")
    (folder / "up").symlink_to(tmp_path)
    return folder


@pytest.fixture
def read(folder, tmp_path):
    async def read(file=None):
        skill, _kept = load_skill(folder)
        note = CallNote(run="run", lineage="run", key="key", path="agent/skill")
        call = Call(note, Services(Settings(), Blobs(tmp_path / "blobs")))
        return await read_skill(SkillRead(code=skill.code, file=file), call)

    return read


def test_a_skill_is_named_without_its_path(folder):
    skill, _kept = load_skill(folder)
    assert (skill.name, skill.description) == ("style", "Our house style.")
    assert folder.name not in skill.model_dump_json()
    assert load_skill(str(folder / "SKILL.md"))[0] == skill


def test_only_a_change_of_content_makes_a_new_version(folder):
    first = load_skill(folder)[0].code
    (folder / ".env").write_text("other")
    moved = folder.rename(folder.with_name("moved"))
    assert load_skill(moved)[0].code == first
    (moved / "more/words.md").write_text("Say start, not commence.")
    assert load_skill(moved)[0].code != first


def test_a_manual_saved_on_windows_is_the_same_skill(folder):
    clean = load_skill(folder)[0]
    (folder / "SKILL.md").unlink()
    (folder / "Skill.md").write_text("\n" + MANUAL, "utf-8-sig", newline="\r\n")
    assert load_skill(folder)[0] == clean


def test_the_name_defaults_to_the_folders(folder):
    (folder / "SKILL.md").write_text("---\ndescription: 2024\n---\n")
    skill = load_skill(folder)[0]
    assert (skill.name, skill.description) == ("house-style", "2024")


@pytest.mark.parametrize(
    "content, message",
    [
        (b"Be brief.", "has no description"),
        (b"---\ndescription: x\nBe brief.", "no closing ---"),
        (b"---\nname: a\ndescription: Use when: asked\n---\n", "line 3.*quotes"),
        (b"---\nname: [a]\ndescription: x\n---\n", "name must be one line"),
        (b"---\na: " + b"[" * 600 + b"\n---\n", "nested too deeply"),
        (MANUAL.encode("utf-16"), "Save it as UTF-8"),
        (b"x" * (2**20 + 1), "over 1,048,576 bytes"),
    ],
    ids=range(7),
)
def test_a_bad_manual_is_refused_with_its_place_and_cause(folder, content, message):
    (folder / "SKILL.md").write_bytes(content)
    with pytest.raises(DefinitionError, match=f"SKILL.md.*{message}"):
        load_skill(folder)


@pytest.mark.parametrize("name", ["more", "missing"])
def test_a_folder_without_a_manual_is_no_skill(folder, name):
    with pytest.raises(DefinitionError, match=f"{name}.*a folder with a SKILL.md"):
        load_skill(folder / name)


async def test_loading_gives_the_instructions_and_the_list_of_files(read):
    listing = "Files of this skill:\n- logo.png\n- more/words.md"
    assert (await read()).output == f"Be brief.\n\n---\nEnd.\n\n{listing}"


async def test_text_is_read_and_other_files_are_attached(read):
    assert (await read("./more/words.md")).output == "Say use, not utilise."
    [logo] = (await read("logo.png")).files
    assert (logo.path, logo.read_bytes(), logo.unstored) == ("logo.png", b"\x89PNG", False)


@pytest.mark.parametrize(
    "path", ["../outside.md", "..\\outside.md", "link.md", "up/outside.md", ".env", "env.md", "a\0"]
)
async def test_no_path_reaches_a_hidden_file_or_leaves_the_folder(read, folder, path):
    with pytest.raises(StepError) as caught:
        await read(path)
    assert caught.value.kind == "invalid_input"
    assert str(folder) not in str(caught.value)


async def test_an_absolute_path_is_refused(read, tmp_path):
    with pytest.raises(StepError, match="relative path"):
        await read(str(tmp_path / "outside.md"))


async def test_a_wrong_name_gets_a_suggestion(read):
    with pytest.raises(StepError, match=r'Did you mean "more/words\.md"'):
        await read("words.md")


async def test_an_agent_loads_a_skill_only_when_it_asks(client, models, folder):
    files = [{}, {"file": "../outside.md"}, {"file": "more/words.md"}]
    models.on("editor", *(Use("load_skill", {"name": "style", **file}) for file in files), "done")
    result = await client.run(Agent("editor", model="openai:editor", skills=[folder]), "Edit.")
    first, loaded, _, last = models.requests
    assert "Our house style." in str(first.body) and "Be brief." not in str(first.body)
    assert loaded.tool_results[0].startswith("Be brief.")
    assert last.tool_results == ["Say use, not utilise."]
    assert [call.is_error for call in result.tool_calls] == [False, True, False]
    history = await client.temporal.get_workflow_handle(result.id).fetch_history()
    assert folder.name not in str(history.events)
