"""Between a model's weights and its files, in which transformers often keeps older names and layouts."""

import copy
import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from splitfl.core.errors import InputError
from splitfl.core.tensors import Lazy, TensorType
from splitfl.engines.torch import LOCK
from splitfl.engines.torch.splitter import skeleton
from splitfl.models import timm_resnet
from splitfl.models.adapted import Paths
from splitfl.models.auto import Recipe
from splitfl.models.model_files import WAY_OUT, ModelFiles


def paths_in(recipe: Recipe) -> Paths:
    """An adapter that an earlier transformers saved has the older names too."""
    with LOCK:
        model = skeleton.build(recipe)
    slots = skeleton.slots(model)
    renamings = [rule for rule in get_model_conversion_mapping(model) if isinstance(rule, loading.WeightRenaming)]

    def path_of(stored: str) -> str:
        if stored in slots:
            return stored
        tries = (
            loading.rename_source_key(stored, rules, [], model.base_model_prefix, slots) for rules in (renamings, [])
        )
        return next((path for path, _ in tries if path in slots), stored)

    tables, names = None, {path: slot.name for path, slot in slots.items()}
    if (output := model.get_output_embeddings()) is not None:
        by_module = {slot.module: slot.name for slot in slots.values() if slot.attribute == "weight"}
        embedding = model.get_input_embeddings()
        tables = (by_module[embedding], by_module[output]) if {embedding, output} <= by_module.keys() else None
    return Paths(names, path_of, tables)


class Converted:
    """A pretrained model's weights under the names that they have in transformers' modules."""

    def __init__(self, files: ModelFiles, recipe: Recipe) -> None:
        self._files = files
        with LOCK:
            self._model = model = skeleton.build(recipe)
        slots, rules = skeleton.slots(model), get_model_conversion_mapping(model)
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        self._converters = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        # By a weight's name: the stored one, or the first weight that its converter makes.
        self._plain, self._firsts = dict[str, str](), dict[str, str]()
        self._parts = defaultdict[str, list[tuple[str, str]]](list)
        # By a weight's name: all the stored ones, of which a tied weight may have several.
        self._twins = defaultdict[str, list[str]](list)
        # The stored tensors that the model has no place for, other than those that transformers knows to be of no use.
        self.unread: list[str] = []
        for stored in sorted(files.names(), key=loading.dot_natural_key):
            tries: Any = (stored, renamings, converters), (timm_resnet.renamed(stored), renamings, []), (stored, [], [])
            for key, *rule_sets in tries:
                path, pattern = loading.rename_source_key(key, *rule_sets, model.base_model_prefix, slots)
                if path in slots and pattern:
                    self._parts[path].append((stored, pattern))
                    made = self._converters[pattern].target_patterns
                    self._firsts |= {path.replace(made[0], one): path for one in made}
                elif path in slots and (slots[path].name not in self._plain or slots[path].name == path):
                    self._plain[slots[path].name] = stored
                if path in slots and not pattern:
                    self._twins[slots[path].name].append(stored)
                if path in slots:
                    break
            else:
                if not any(re.search(known, stored) for known in model._keys_to_ignore_on_load_unexpected or ()):
                    self.unread.append(stored)

    def __contains__(self, name: str) -> bool:
        return name in self._plain or name in self._firsts

    def check(self, name: str, shape: tuple[int, ...]) -> str:
        if name not in self:
            raise InputError(f"model.pretrained: {self._files.name} lacks the parameter {name}{WAY_OUT}")
        return self._files.check(self._plain[name], shape) if name in self._plain else "float32"

    def read(self, name: str) -> np.ndarray:
        if name in self._plain:
            first = self._plain[name]
            return self._files.read_tied(first, (other for other in self._twins[name] if other != first))
        parts = self._parts[first := self._firsts[name]]
        converter = copy.deepcopy(self._converters[parts[0][1]])
        for stored, pattern in parts:
            converter.add_tensor(first, stored, pattern, torch.from_numpy(self._files.read(stored).astype(np.float32)))
        made = converter.convert(first, model=self._model, config=self._model.config)[name]
        value = (made[0] if isinstance(made, list) else made).contiguous()
        if value.shape != (wanted := self._model.state_dict()[name].shape):
            raise InputError(f"model.pretrained: {name} has the shape {tuple(value.shape)}, not {tuple(wanted)}")
        return value.numpy()


def as_stored(recipe: Recipe, weights: Lazy) -> Lazy:
    """As `save_pretrained` would write them. One block's are in memory at a time."""
    with LOCK:
        model = skeleton.build(recipe)
    groups = defaultdict[str, list[str]](list)
    for name in weights:
        found = re.match(r".*?\.\d+\.", name)
        groups[found[0] if found else name.rpartition(".")[0]].append(name)

    def reverted(names: Iterable[str], read: Callable[[str], Any]) -> dict[str, Any]:
        return loading.revert_weight_conversion(model, {name: read(name) for name in names})

    def empty(name: str) -> torch.Tensor:
        return torch.empty(weights.layout[name].shape, dtype=getattr(torch, weights.layout[name].dtype), device="meta")

    found_in = {name: (group, x) for group, names in groups.items() for name, x in reverted(names, empty).items()}
    layout = {
        name: TensorType(str(x.dtype).removeprefix("torch."), tuple(x.shape)) for name, (_, x) in found_in.items()
    }
    values = functools.lru_cache(1)(lambda group: reverted(groups[group], lambda name: torch.tensor(weights[name])))
    return Lazy(layout, lambda name: values(found_in[name][0])[name].numpy())
