"""A vLLM platform that needs neither a GPU nor compiled kernels, and decodes only greedily.

vLLM's wheel has its CPU back end's Python, and lacks that back end's operators. These stand in.
"""

import os
from unittest import mock

import torch


def name():
    return f"{__name__}.TorchPlatform"


def __getattr__(attribute):
    # vLLM calls `name` while it is importing the platforms, so the class cannot exist yet.
    if attribute != "TorchPlatform":
        raise AttributeError(attribute)
    from vllm import triton_utils
    from vllm.platforms.cpu import CpuPlatform
    from vllm.utils import system_utils

    class TorchPlatform(CpuPlatform):
        __qualname__ = "TorchPlatform"

        @classmethod
        def uses_standalone_cpu_model_runner(cls):
            return True

        @classmethod
        def check_and_update_config(cls, config):
            # It demands Triton, which that runner never calls.
            with mock.patch.object(triton_utils, "HAS_TRITON", True):
                super().check_and_update_config(config)
            # A forked worker need not import everything again.
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"
            system_utils.cuda_is_in_bad_fork = lambda: False

        @classmethod
        def import_kernels(cls):
            vars(torch.ops._C).update(OPERATORS)

    return globals().setdefault(attribute, TorchPlatform)


def requests(rows, starts):
    """Each request's row in the runner's state, and its part of the batch's tokens."""
    edges = starts.tolist()
    return [(row, slice(*edges[at : at + 2])) for at, row in enumerate(rows.tolist())]


def store(key, value, key_cache, value_cache, slots, *_):
    is_real = slots >= 0
    block_size = key_cache.size(2)
    for new, cache in ((key, key_cache), (value, value_cache)):
        cache[slots[is_real] // block_size, :, slots[is_real] % block_size] = new[: len(slots)][
            is_real
        ]


def attend(query, key_cache, value_cache, output, starts, lengths, scale, *others):
    tables = next(it for it in others if torch.is_tensor(it) and it.ndim == 2)
    for row, tokens in requests(torch.arange(len(starts) - 1), starts):
        past = torch.arange(int(lengths[row]))
        blocks, places = tables[row, past // key_cache.size(2)].long(), past % key_cache.size(2)
        keys, values = key_cache[blocks, :, places], value_cache[blocks, :, places]
        is_later = past > past[len(past) - (tokens.stop - tokens.start) :, None]
        scores = torch.einsum("qhc,khc->hqk", query[tokens], keys) * scale
        weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
        output[tokens] = torch.einsum("hqk,khc->qhc", weights, values)


def gather_tables(tables, gathered, rows, *_):
    gathered[: len(rows)] = tables[rows.long()]


def map_slots(tables, slots, rows, starts, positions, block_size, is_enabled, padding):
    slots[:] = padding
    if is_enabled:
        for row, tokens in requests(rows, starts):
            own = positions[tokens]
            slots[tokens] = tables[row][own // block_size] * block_size + own % block_size


def take_prompt_tokens(inputs, _next, rows, starts, all_tokens, prompt_lengths, computed):
    for row, tokens in requests(rows, starts):
        if computed[row] < prompt_lengths[row]:
            inputs[tokens] = all_tokens[row, computed[row] :][: tokens.stop - tokens.start]


def number_positions(rows, starts, computed, positions, lengths):
    lengths[:] = 0
    for at, (row, tokens) in enumerate(requests(rows, starts)):
        positions[tokens] = computed[row] + torch.arange(tokens.stop - tokens.start)
        lengths[at] = computed[row] + tokens.stop - tokens.start


def take_sampled_tokens(inputs, rows, sampled, starts, lengths, prompt_lengths, *_):
    rows, last = rows.long(), starts[1 : len(rows) + 1].long() - 1
    is_decoding = lengths[: len(rows)] > prompt_lengths[rows]
    inputs[last[is_decoding]] = sampled[rows[is_decoding]].flatten().to(inputs.dtype)
    return last


def record_step(
    rows, computed, last, _counts, sampled, counts, rejected, starts, all_tokens, totals
):
    for at, (row, tokens) in enumerate(requests(rows, starts)):
        if row >= 0:
            computed[row] += tokens.stop - tokens.start - rejected[at]
        if row >= 0 and counts[at]:
            all_tokens[row, totals[row]] = last[row] = sampled[at, 0]
            totals[row] += 1


OPERATORS = {
    "cpu_attn_reshape_and_cache": store,
    "cpu_attention_with_kv_cache": attend,
    "gather_block_table_cpu": gather_tables,
    "compute_slot_mapping_cpu": map_slots,
    "prepare_prefill_inputs_cpu": take_prompt_tokens,
    "prepare_pos_seq_lens_cpu": number_positions,
    "combine_sampled_and_draft_tokens_cpu": take_sampled_tokens,
    "post_update_cpu": record_step,
    "gumbel_sample_cpu": lambda logits, *_: logits.argmax(-1),
    "get_scheduler_metadata": lambda *_: None,
    "init_cpu_memory_env": lambda *_: None,
    # Only looked up.
    "gelu_new": None,
    "silu_and_mul": None,
}
