"""Real Transformers models with random weights, and chat templates of each kind."""

import re
from importlib.metadata import distribution

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tracelake.policy.model import Policy

PLAIN = """
{%- for message in messages %}{{ "<|start|>" + message.role + "\\n" + message.content + "<|stop|>\\n" }}{% endfor %}
{%- if add_generation_prompt %}{{ "<|start|>assistant\\n" }}{% endif %}"""

_WITH_TOOLS = """
{%- if tools %}{{ "<|start|>tools\\n" + tools | map(attribute="function.name") | join(",") + "<|stop|>\\n" }}{% endif %}
{%- for message in messages %}
{{- "<|start|>" + message.role + "\\n" }}
{%- if message.role == "assistant" and not loop.last %}EARLIER{% else %}THOUGHT{{ message.content }}{% endif %}
{%- for call in message.tool_calls or [] %}CALL{% endfor %}
{{- "<|stop|>\\n" }}
{%- endfor %}
{%- if add_generation_prompt %}{{ "<|start|>assistant\\n" }}{% endif %}"""
_THOUGHT = "{% if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}"
_HERMES_CALL = """<tool_call>{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}\
</tool_call>"""
_OTHER_CALL = "[run {{ call.function.name }}]{{ call.function.arguments | tojson }}[/run]"


def _template(earlier, call):
    return _WITH_TOOLS.replace("EARLIER", earlier).replace("THOUGHT", _THOUGHT).replace("CALL", call)


HERMES = _template("THOUGHT{{ message.content }}", _HERMES_CALL)
# Like templates that drop old reasoning, but random text is rewritten too.
REWRITING = _template("(earlier) {{ message.content.split('</think>')[-1] }}", _HERMES_CALL)
OTHER_CALLS = _template("{{ message.content }}", _OTHER_CALL)

_COMMON = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
ARCHITECTURES = {
    "llama": _COMMON | {"num_key_value_heads": 2, "attention_dropout": 0.5},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 4096},
    "gemma2": _COMMON | {"num_key_value_heads": 2, "head_dim": 8, "sliding_window": 16, "final_logit_softcapping": 1.0},
}
# One scales its logits, and the other takes positions from the attention mask.
_ODD_ONES = {"granite": _COMMON | {"logits_scaling": 3.0}, "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4}}


def byte_tokenizer(template, special=("<|start|>", "<|stop|>"), eos="<|stop|>", **more):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({character: index for index, character in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(special))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=eos, chat_template=template, **more
    )


def real_template(name):
    """A family's own template, from TRL's wheel. Importing TRL would take seconds."""
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def family_tokenizer(name):
    """Bytes, and the control tokens that the family's template spells."""
    template = real_template(name)
    found = re.findall(r'<\|[\w"]+\|?>|<\w+\|>|<\uff5c[^\uff5c>]+\uff5c>|\[/?[A-Z_]{4,}\]|<\w+_of_turn>', template)
    special = sorted({*found, "<s>", "</s>", "<|user|>", "<|assistant|>"})
    return byte_tokenizer(template, special, "</s>", bos_token="<s>")


def random_policy(template=HERMES, architecture="llama", seed=0):
    tokenizer = byte_tokenizer(template)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "bos_token_id": None}
    shape = (ARCHITECTURES | _ODD_ONES)[architecture]
    config = transformers.AutoConfig.for_model(architecture, **shape, **ids, initializer_range=0.2)
    torch.manual_seed(seed)
    return Policy(transformers.AutoModelForCausalLM.from_config(config), tokenizer, "cpu")
