"""Save a trainer's state in the cache between epochs, so that an interrupted run can resume."""

import json
import logging
import time
from dataclasses import asdict

import safetensors.torch
import torch

from ..heads import FORMAT
from ..store.filesystem import Storage
from ..utils.hashing import hash_bytes, serialize_json
from .fused_trainer import FusedTrainer

log = logging.getLogger(__name__)

CHECKPOINT_DIRECTORY = "heads/unfinished"
INTERVAL_SECONDS = 10.0
"""The minimum time between two checkpoints."""


class TrainingCheckpoint:
    """One file, named after the data and the runs. Its tensors are followed by their hash."""

    def __init__(self, storage: Storage, data_digest: str, trainer: FusedTrainer) -> None:
        self._storage, self._save_time = storage, time.monotonic()
        runs = [[asdict(recipe), seed] for recipe, seed in trainer.runs]
        self._name = hash_bytes(serialize_json([FORMAT, data_digest, len(trainer.examples.training), runs]))

    def restore(self, trainer: FusedTrainer) -> None:
        if self._name not in self._storage.list_names(CHECKPOINT_DIRECTORY):
            return
        data = self._storage.read(f"{CHECKPOINT_DIRECTORY}/{self._name}")
        if hash_bytes(data[:-32]).encode() != data[-32:]:
            log.warning(
                "%s/%s/%s is corrupt, so training restarts from epoch 0.",
                self._storage.url,
                CHECKPOINT_DIRECTORY,
                self._name,
            )
            return
        saved = safetensors.torch.load(data[:-32])
        for name, tensor in trainer.get_state().items():
            tensor.copy_(saved[name])
        trainer.epoch, trainer.histories = json.loads(saved["progress"].numpy().tobytes())
        log.info("Resuming after epoch %d of %d.", trainer.epoch, trainer.epochs)

    def save_if_due(self, trainer: FusedTrainer) -> None:
        if time.monotonic() - self._save_time >= INTERVAL_SECONDS:
            progress = torch.frombuffer(
                bytearray(serialize_json([trainer.epoch, trainer.histories])), dtype=torch.uint8
            )
            data = safetensors.torch.save(trainer.get_state() | {"progress": progress})
            self._storage.write(f"{CHECKPOINT_DIRECTORY}/{self._name}", data + hash_bytes(data).encode())
            self._save_time = time.monotonic()

    def discard(self) -> None:
        if self._name in self._storage.list_names(CHECKPOINT_DIRECTORY):
            self._storage.fs.rm_file(f"{self._storage.root}/{CHECKPOINT_DIRECTORY}/{self._name}")
