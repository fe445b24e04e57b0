from datetime import UTC, datetime

import pytest
from running import from_folder, run

from tracelake.core.errors import TracelakeError
from tracelake.core.storage import Folder
from tracelake.lakehouse.run_history import History
from tracelake.policy.checkpoint_files import CheckpointFiles
from tracelake.policy.checkpoints import load_reader, ordered_folder, prompting_hash, published_folder
from tracelake.stream.control_events import Orders
from tracelake.stream.home import Home
from tracelake.training.checkpoints import check_training_state

_ONE_UPDATE = ["rl.updates=1", "rl.batch_size=4", "rl.critic.warmup_updates=0"]


@pytest.mark.usefixtures("no_quality_suites")
def test_each_role_fetches_and_verifies_only_what_it_needs(lake, toy_model, tmp_path):
    run(lake, *from_folder(toy_model), "lora=true", "rl.method=ppo", *_ONE_UPDATE)
    version = History.read(lake, "toy").latest("rl")
    orders = Orders(lane="", start_by=datetime.now(UTC), policy=version.policy, settings={})
    served = orders.model_copy(update={"prompting_hash": prompting_hash(lake.home.path / version.policy.path)})
    with Home(tmp_path / "other") as home:
        home.files = Folder(lake.home.path)

        def large_files():
            return {path.name for path in home.path.glob("runs/**/*") if path.suffix in (".pt", ".safetensors")}

        load_reader(folder := ordered_folder(CheckpointFiles(home), served))
        assert large_files() == set()
        ordered_folder(CheckpointFiles(home), orders)
        assert large_files() == {"model.safetensors", "adapter_model.safetensors"}
        published_folder(home, version.policy)
        check_training_state(home.path, version)
        assert {"optimizer.pt", "critic.pt"} < large_files()
        for damaged, asked in (
            (folder / "adapter_model.safetensors", orders),
            (next(home.path.glob("runs/**/generation_config.json")), served),
        ):
            damaged.write_text("{}")
            with pytest.raises(TracelakeError, match="are not those that"):
                ordered_folder(CheckpointFiles(home), asked)
