"""Finds a model or an adapter in Hugging Face's format among a job's checkpoints."""

import re
from collections import defaultdict

from gardu.spec.job_folder import JobFolder
from gardu_server.core.platform import Tx
from gardu_server.storage.volumes import checkpoints

MODEL, ADAPTER = "config.json", "adapter_config.json"
_WEIGHTS = {
    MODEL: {
        *("model.safetensors", "model.safetensors.index.json"),
        *("pytorch_model.bin", "pytorch_model.bin.index.json"),
    },
    ADAPTER: {"adapter_model.safetensors", "adapter_model.bin"},
}
# Each is written after the weights: by Gardu's callback, and by the Trainer itself.
_SIGNS_OF_AN_END = ".complete", "trainer_state.json"


def find(tx: Tx, within: JobFolder, settings_name: str) -> JobFolder | None:
    """That folder, if it has those settings and their weights. Or else the latest below it."""
    wanted = {settings_name, *_WEIGHTS[settings_name], *_SIGNS_OF_AN_END}
    names_by_folder = defaultdict(set)
    for path in checkpoints.paths_named(tx, within.job_id, within.path, wanted):
        folder, _, name = path.rpartition("/")
        names_by_folder[folder].add(name)
    usable = [
        folder
        for folder, names in names_by_folder.items()
        if settings_name in names and names & _WEIGHTS[settings_name]
    ]

    def preference(folder: str) -> tuple[object, ...]:
        is_whole = [sign in names_by_folder[folder] for sign in _SIGNS_OF_AN_END]
        attempt_and_step = [int(number) for number in re.findall("[0-9]+", folder)]
        return folder == within.path, is_whole, attempt_and_step, folder

    return within._replace(path=max(usable, key=preference)) if usable else None
