"""Recipes for `python -m torchtitan.train`: its debug model, made smaller, on local data."""

import tiny
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.data import (
    ConcatThenSplitPackingConfig,
    SingleDatasetConfig,
    sources,
)
from torchtitan.components.data.text_datasets import TextProcessor
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def _recipe(source, **degrees):
    config = llama3_debugmodel(seq_len=16, parallelism=ParallelismConfig(**degrees))
    model = config.model
    model.layers, model.local_compile_regions = model.layers[:1], []
    model.vocab_size = model.tok_embeddings.num_embeddings = tiny.VOCABULARY
    model.lm_head.out_features = config.loss.loss_fn.global_vocab_size = tiny.VOCABULARY
    config.loss.num_chunks = 1
    config.training.mixed_precision_param = "float32"  # Many CPUs are slow at bfloat16.
    config.metrics.log_freq = tiny.SAVE_EVERY
    config.hf_assets_path = tiny.ASSETS
    config.dataloader.dataset = ConcatThenSplitPackingConfig(
        dataset=SingleDatasetConfig(source=source, processor=TextProcessor.Config())
    )
    config.dataloader.max_num_documents = 16
    config.training.steps = tiny.STEPS
    config.training.num_tokens_per_microbatch_per_dp_rank = 32
    config.training.disable_cuda_graphs = True
    config.activation_remat = None  # It needs torch 2.15.
    config.debug.seed = 0
    config.checkpointer = CheckpointManager.Config(interval=tiny.SAVE_EVERY)
    return config


def fsdp():
    """Streams its data, as the recipes for C4 do."""
    files = {"data_files": f"{tiny.ASSETS}/train.jsonl", "cache_dir": "cache"}
    return _recipe(
        sources.HuggingFaceStreamingSource.Config(
            path="json", split="train", load_dataset_kwargs=files
        )
    )


def fsdp_tp():
    source = sources.IndexedJsonlSource.Config(patterns=(f"{tiny.ASSETS}/train.jsonl",))
    return _recipe(source, tensor_parallel_degree=2)
