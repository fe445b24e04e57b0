"""The chat template that both training and any server render: our prelude, followed by the model's own template."""

import json
import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import groupby

from transformers import PreTrainedTokenizerBase

from tracelake.core.errors import BadInput
from tracelake.policy.chat.dialects import TEXT, Dialect

_END_OF_PRELUDE = "{#- The model's own template follows. #}\n"
_HEADER = re.compile(r"\{#- tracelake chat format: (?P<dialect>[\w-]+), (?P<history>verbatim|rendered) -#\}")


@dataclass(frozen=True)
class SavedChoice:
    dialect: str
    verbatim: bool


def own_template(tokenizer: PreTrainedTokenizerBase) -> str:
    """Without the prelude, if it has one already."""
    template = tokenizer.chat_template
    if isinstance(template, dict):
        with_tools, template = template.get("tool_use"), template.get("default")
        if with_tools and template:
            return f"{{% if tools %}}\n{with_tools}{{% else %}}\n{template}{{% endif %}}"
        template = template or with_tools
    if not template:
        raise BadInput(f"{tokenizer.name_or_path} has no chat template; use an instruct model")
    return str(template.split(_END_OF_PRELUDE, 1)[-1])


def saved_choice(tokenizer: PreTrainedTokenizerBase) -> SavedChoice | None:
    template = tokenizer.chat_template
    found = _HEADER.match(template) if isinstance(template, str) else None
    return SavedChoice(found["dialect"], found["history"] == "verbatim") if found else None


def with_prelude(own: str, dialect: Dialect, markers: list[str], *, verbatim: bool, system_role: bool) -> str:
    # Some tokenizers have thousands of markers, and text seldom holds the start of any.
    grouped = [[start, list(each)] for start, each in groupby(sorted(markers), lambda marker: marker[:3])]
    settings = {
        "in_text": dialect is TEXT,
        "verbatim": verbatim,
        "system_role": system_role,
        "calls_stand_alone": dialect.calls_stand_alone,
        "other_markers": any("<" not in each for each in markers),
        "markers": grouped,
    }
    return (
        f"{{#- tracelake chat format: {dialect.name}, {'verbatim' if verbatim else 'rendered'} -#}}\n"
        f"{{%- set tracelake = {json.dumps(settings, ensure_ascii=False)} %}}\n{_prelude()}{_END_OF_PRELUDE}{own}"
    )


def resumed(template: str) -> str:
    """For a conversation without its middle: the prelude counts steps on from `steps_left_out`."""
    return template.replace(" step=0,", " step=steps_left_out,", 1)


@cache
def _prelude() -> str:
    return files(__package__).joinpath("prelude.jinja").read_text()
