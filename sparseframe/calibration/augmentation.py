"""Makes up inputs that are like the data, and that no model has been trained on.

A model is sure of the examples that it was trained on, and says little about itself there. And a student that sees few
examples learns those alone.
"""

import math

import attrs
import torch
from torch import Tensor, nn

from sparseframe.calibration.data import Data, batch_at, spread_sample
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch

_POOLED_BATCHES = 2048
_MOST_SPLICED = 0.6  # of a text's tokens, which runs from other texts replace
_MOST_RANDOM = 0.2  # of a text's tokens, which any of the vocabulary replace
_MEAN_RUN = 4  # tokens
_LEAST_SIDE = 0.45  # of a picture, that a crop keeps


class Augmenter:
    """Varies the tokens and the pictures that a Hugging Face model takes. `varies` says whether the data has any."""

    def __init__(self, model: nn.Module, data: Data) -> None:
        inner = next(filter(huggingface.is_model, model.modules()), None)
        sample = spread_sample(data, _POOLED_BATCHES) or [data.probe]
        texts = [row for batch in sample for row in _texts(batch)] if inner is not None else []
        self._special = _special_tokens(inner, texts)
        self._pool = torch.cat(texts) if texts else self._special
        self._pool = self._pool[~torch.isin(self._pool, self._special)]
        self._vocabulary = huggingface.vocabulary_size(inner) or (int(self._pool.max()) + 1 if len(self._pool) else 0)
        self._pictures = [batch for batch in sample if _has_pictures(batch)] if inner is not None else []
        self.varies = bool(len(self._pool) or self._pictures) and not (len(self._pool) and self._pictures)

    def varied(self, batch: Batch, seed: int) -> Batch:
        """One of the same shapes, without labels."""
        if not self.varies:
            return batch
        generator = torch.Generator().manual_seed(seed % 2**63)
        if _has_pictures(batch):
            other = self._pictures[int(torch.randint(len(self._pictures), (), generator=generator, device="cpu"))]
            changes = {"pixel_values": _mixed(batch.kwargs["pixel_values"], other.kwargs["pixel_values"], generator)}
        else:
            changes = {"input_ids": self._spliced(batch.kwargs["input_ids"], generator)} if _texts(batch) else {}
        return attrs.evolve(batch, kwargs={**batch.kwargs, **changes})

    def drawn(self, data: Data, count: int, seed: int, *, is_sure: bool) -> Data:
        """About `count` batches over all ranks, chosen by the seed. Made-up ones follow once the data is used up.

        If the model `is_sure` of the data, and there is more than enough, every other one is made up.
        """
        own = -(-count // data.group.size)
        total = len(data.batches)
        batches = []
        for k in range(own if self.varies and total else min(own, total)):
            batch = data.batches[batch_at(k, total, seed)]
            is_made_up = k >= total or (is_sure and k % 2 and total > own)
            batches.append(self.varied(batch, hash((seed, k, data.group.rank))) if is_made_up else batch)
        return attrs.evolve(data, batches=batches, most=own if self.varies else min(own, data.most))

    def _spliced(self, tokens: Tensor, generator: torch.Generator) -> Tensor:
        def uniform(*shape: int) -> Tensor:
            return torch.rand(shape or tokens.shape, generator=generator, device="cpu")

        runs = (uniform() < 1 / _MEAN_RUN).cumsum(1).clamp(max=tokens.shape[1] - 1)
        starts = (uniform() * len(self._pool)).long().gather(1, runs)
        others = self._pool[(starts + torch.arange(tokens.shape[1], device="cpu")) % len(self._pool)]
        varied = others.where(uniform().gather(1, runs) < _MOST_SPLICED * uniform(len(tokens), 1), tokens.cpu())
        anything = (uniform() * self._vocabulary).long()
        is_random = (uniform() < _MOST_RANDOM * uniform(len(tokens), 1)) & ~torch.isin(anything, self._special)
        varied = anything.where(is_random, varied).to(tokens)
        return tokens.where(torch.isin(tokens, self._special.to(tokens)), varied)


def _texts(batch: Batch) -> list[Tensor]:
    """Each row's tokens, without padding."""
    tokens = batch.kwargs.get("input_ids")
    if not isinstance(tokens, Tensor) or tokens.dim() != 2:
        return []
    mask = batch.kwargs.get("attention_mask")
    is_real = mask.bool() if isinstance(mask, Tensor) and mask.shape == tokens.shape else torch.ones_like(tokens).bool()
    return [row[real].cpu().long() for row, real in zip(tokens, is_real, strict=True) if real.any()]


def _special_tokens(model: nn.Module | None, texts: list[Tensor]) -> Tensor:
    """Those that the configuration names, and any that every text starts or ends with."""
    found = set() if model is None else huggingface.special_tokens(model)
    for end in 0, -1:
        tokens = {int(text[end]) for text in texts}
        found |= tokens if len(tokens) == 1 else set()
    return torch.tensor(sorted(found), dtype=torch.long, device="cpu")


def _has_pictures(batch: Batch) -> bool:
    pictures = batch.kwargs.get("pixel_values")
    return isinstance(pictures, Tensor) and pictures.dim() == 4 and len(batch.tensors) == 1


def _mixed(pictures: Tensor, others: Tensor, generator: torch.Generator) -> Tensor:
    """Random crops, half of them mirrored. Half have a patch from another picture."""
    results = []
    size = list(pictures.shape[2:])
    for k, picture in enumerate(pictures):
        draws = torch.rand(4, generator=generator, device="cpu").tolist()
        result = _crop(picture, size, generator)
        result = result.flip(-1) if draws[0] < 0.5 else result
        if draws[1] < 0.5:
            patch = _window(result, 0.8 * math.sqrt(draws[2]), generator)
            patch.copy_(_crop(others[(k + 1) % len(others)], list(patch.shape[1:]), generator))
        results.append(result)
    return torch.stack(results)


def _crop(picture: Tensor, size: list[int], generator: torch.Generator) -> Tensor:
    side = _LEAST_SIDE + (1 - _LEAST_SIDE) * float(torch.rand((), generator=generator, device="cpu"))
    return nn.functional.interpolate(_window(picture, side, generator)[None], size, mode="bilinear")[0]


def _window(picture: Tensor, side: float, generator: torch.Generator) -> Tensor:
    """A view of that fraction of its height and its width, anywhere."""
    for axis in 1, 2:
        length = max(1, round(side * picture.shape[axis]))
        start = torch.randint(picture.shape[axis] - length + 1, (), generator=generator, device="cpu")
        picture = picture.narrow(axis, int(start), length)
    return picture
