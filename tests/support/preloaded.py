"""What the forked commands find imported. Frozen, it is left out of their garbage collections."""

import atexit
import gc
from importlib import import_module

gc.set_threshold(50_000)
for name in (
    "great_expectations",
    "kafka",
    "openai",
    "pandas",
    "peft",
    "pyarrow.dataset",
    "torch.distributed.run",
    "transformers.models.llama.modeling_llama",
    "tracelake.api.client",
    "tracelake.cli.main",
    "tracelake.fleet.local_workers",
    "tracelake.rollout.gateway.server",
    "tracelake.server.app",
    "tracelake.training.runner",
):
    import_module(name)
import_module("tracelake.core.secret_rules").find_secrets("This compiles the rules.")
gc.freeze()
atexit.register(gc.unfreeze)
