"""Multi-turn episodes through Transformers' batched `generate`, with its cache kept from turn to turn."""

import itertools

import torch

Script = list[tuple[list[int], int]]
"""For each turn of an episode, the new prompt ids and how many tokens to sample."""
_SAMPLING = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "eos_token_id": None, "pad_token_id": 0}


def generate_turns(model, scripts: list[Script]) -> None:
    """Episodes that have ended leave the batch. A turn lasts as long as its longest, and the surplus is masked."""
    ids, kept = torch.empty(len(scripts), 0, dtype=torch.long, device=model.device), {}
    mask = torch.empty_like(ids)
    for turn in itertools.count():
        if not (rows := [row for row, script in enumerate(scripts) if turn < len(script)]):
            return
        if len(rows) < len(scripts):
            scripts, ids, mask = [scripts[row] for row in rows], ids[rows], mask[rows]
            kept["cache"].batch_select_indices(torch.tensor(rows))
        prompts, counts = zip(*(script[turn] for script in scripts), strict=True)
        width = max(map(len, prompts))
        new = ids.new_tensor([[-1] * (width - len(each)) + each for each in prompts])
        ids, mask = torch.cat([ids, new.clamp(min=0)], 1), torch.cat([mask, new >= 0], 1)
        output = model.generate(
            ids, attention_mask=mask, max_new_tokens=max(counts), return_dict_in_generate=True, **_SAMPLING, **kept
        )
        assert output.sequences.shape[1] == ids.shape[1] + max(counts)
        ids, kept = output.sequences, {"cache": output.cache}
        mask = torch.cat(
            [mask, ids.new_tensor([[place < count for place in range(max(counts))] for count in counts])], 1
        )
