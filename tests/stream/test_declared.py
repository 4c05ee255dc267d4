"""A setting is declared once. What cannot be derived from that is checked against it here."""

import re

import msgspec
import pytest

from tests.support import PROJECT
from tokenreel import Settings, cli
from tokenreel.stream.settings import DECLARED, Resume, SettingsArguments, resumed_as
from tokenreel.v1 import data_pb2 as pb

DOCS = {page: (PROJECT / f"docs/{page}.md").read_text() for page in ("loader", "rows")}


def test_the_keyword_arguments_are_the_settings():
    assert list(SettingsArguments.__annotations__) == list(DECLARED)


def test_the_proto_has_each_setting_with_its_type():
    fields = pb.Settings.DESCRIPTOR.fields_by_name
    assert set(fields) == set(DECLARED)
    for name, setting in DECLARED.items():
        if not fields[name].message_type:
            assert type(getattr(pb.Settings(), name)) is setting.kind, name
        # On the wire, zero is "unset". A setting for which it is a value needs `optional`.
        if setting.kind is not str and setting.default not in (0, msgspec.NODEFAULT):
            assert fields[name].has_presence or refuses_zero(name), name


def refuses_zero(name):
    try:
        msgspec.convert({"seq_len": 1, "global_batch_size": 1, name: 0}, Settings)
    except msgspec.ValidationError:
        return True
    return False


@pytest.mark.parametrize("command", ["plan", "train", "explain", "locate", "digest"])
def test_each_command_has_each_flag_with_its_help(command):
    helps = {p.name: getattr(p, "help", "") for p in cli.tokenreel.commands[command].params}
    for name, setting in DECLARED.items():
        assert helps.get(name, "").startswith(setting.about.help) == setting.about.flag, name


def test_the_docs_have_each_setting_with_its_default_and_choices():
    text = "".join(DOCS.values())
    tables = re.findall(r"\| setting \| default \|.*?\n\n", text, re.DOTALL)
    cells = (line.split("|") for table in tables for line in table.strip().splitlines()[2:])
    shown = {name: row[2].strip(" `") for row in cells for name in re.findall(r"`(\w+)`", row[1])}
    assert len(shown) > 10
    for name, setting in DECLARED.items():
        for word in (name, *setting.choices):
            assert re.search(f'`"?{word}"?`', text), word
        if name in shown and setting.default not in (None, msgspec.NODEFAULT):
            assert shown[name] == str(setting.default), name


def test_the_docs_name_the_settings_that_may_change_at_a_resume():
    listed = re.search(r"any changed setting except (.*?)\.", DOCS["loader"], re.DOTALL)[1]
    assert re.findall(r"`(\w+)`", listed) == resumed_as(Resume.FREE)
