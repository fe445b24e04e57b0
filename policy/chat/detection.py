"""Finding the chat format that a tokenizer's template really follows."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from tracelake.core.errors import BadInput
from tracelake.policy.chat.dialects import HERMES, NATIVE, OWN, TEXT, Dialect
from tracelake.policy.chat.format import PROBE, QUESTION, ChatFormat, probe
from tracelake.policy.chat.round_trip import STARTED, round_trip_fault
from tracelake.policy.chat.template import saved_choice
from tracelake.policy.chat.tool_calls import schemas
from tracelake.stream.control_events import CHECKPOINT_PATH


def detect_format(tokenizer: PreTrainedTokenizerBase, stop_ids: Iterable[int] = ()) -> ChatFormat:
    """The tokenizer takes on the format's two templates, so wherever it is saved, the format goes with it."""
    chat = _saved_or_found(tokenizer, tuple(stop_ids))
    tokenizer.chat_template, tokenizer.response_template = chat.template, chat.response_template
    return chat


def _saved_or_found(tokenizer: PreTrainedTokenizerBase, stop_ids: Sequence[int]) -> ChatFormat:
    if saved := saved_choice(tokenizer):
        if not (dialect := next((each for each in (*NATIVE, OWN, TEXT) if each.name == saved.dialect), None)):
            raise BadInput(f"{tokenizer.name_or_path}: its chat format {saved.dialect!r} needs a later tracelake")
        return ChatFormat(tokenizer, stop_ids, dialect, verbatim=saved.verbatim)
    for dialect in [*_native_dialects(tokenizer), TEXT]:
        for verbatim in (True, False) if dialect in (HERMES, TEXT) else (False,):
            if not round_trip_fault(chat := ChatFormat(tokenizer, stop_ids, dialect, verbatim=verbatim)):
                return chat
    # It can still be evaluated. `check_round_trip` keeps it from being trained.
    return ChatFormat(tokenizer, stop_ids, TEXT, verbatim=True)


def _native_dialects(tokenizer: PreTrainedTokenizerBase) -> list[Dialect]:
    call = {"id": "call00001", "type": "function", "function": {"name": PROBE, "arguments": {}}}
    text = probe(
        tokenizer, [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], schemas(STARTED.tools)
    )
    if PROBE not in text:
        return []
    has_own = bool(getattr(tokenizer, "response_template", None))
    # Release 0.3 saved no format with its checkpoints, and taught any other dialect's models the text one.
    in_a_home = re.match(CHECKPOINT_PATH, "/".join(Path(tokenizer.name_or_path).resolve().parts[-4:]))
    known = (HERMES,) if in_a_home and not has_own else NATIVE
    return [each for each in known if each.opener in text] + ([OWN] if has_own else [])
