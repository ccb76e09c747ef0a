"""The task "image_classification": one class for each picture, through the model's own processor."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import attrs
import torch
from PIL import Image, ImageOps
from torch import nn

from sparseframe.errors import ConfigError, describe, some
from sparseframe.evaluation.batches import LazyBatches
from sparseframe.evaluation.data import media
from sparseframe.evaluation.data.media import Item, Media
from sparseframe.evaluation.labels import class_numbers
from sparseframe.evaluation.settings import DataTable
from sparseframe.evaluation.tasks.base import Amounts, Evaluator, first_suited
from sparseframe.host.extras import require
from sparseframe.model import huggingface
from sparseframe.model.batch import Batch

_PICTURE = media.Kind(
    "picture",
    suffixes=(".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif", ".ppm", ".pgm"),
    columns=("image", "img", "picture", "photo", "image_path"),
    labels=("label", "labels", "class", "category"),
)
_SPLITS = "train", "training", "test", "testing", "val", "valid", "validation", "dev", "calibration", "evaluation"
_BATCH_SIZE = 4

_Processor = Callable[[list[Image.Image]], Batch]


class ImageClassification(Evaluator):
    _AMOUNTS: ClassVar = Amounts(512, 4096, "pictures")

    def fits(self, model: nn.Module, examples: Any) -> bool:
        return _has_head(model) or _is_of_timm(model) or isinstance(examples, Media)

    def read(self, path: Any, table: DataTable, labelled: bool) -> Any:
        return first_suited(lambda: _read(path, table, labelled), lambda: Evaluator().read(path, table, labelled))

    def batches(
        self, examples: Any, model: nn.Module, tokenizer: Any, table: DataTable, limit: int | None
    ) -> Iterable[Any]:
        if not isinstance(examples, Media):
            return super().batches(examples, model, tokenizer, table, limit)
        rows = examples.rows[:limit]
        size = table.batch_size or _BATCH_SIZE
        make = functools.partial(_batch, _processor(model, tokenizer), self._classes(examples, model))
        return LazyBatches([rows[k : k + size] for k in range(0, len(rows), size)], make)

    def _classes(self, pictures: Media, model: nn.Module) -> dict[str, int] | None:
        if pictures.rows[0].label is None:
            return None
        if huggingface.is_model(huggingface.core(model)) and not _has_head(model):
            self.notes.append(f"The labels are not read, since {type(model).__name__} does not classify pictures.")
            return None
        names = huggingface.class_names(model)
        folders = sorted({str(row.label) for row in pictures.rows}) if pictures.in_folders else []
        is_nameless = names is None or names.get(0) == "LABEL_0" or all(re.fullmatch(r"n\d{8}", f) for f in folders)
        is_whole = len(folders) == (len(names) if names else getattr(model, "num_classes", None))
        if is_nameless and is_whole and not all(folder.isdecimal() for folder in folders):
            self.notes.append("The class folders are numbered in the order of their names, as torchvision does it.")
            return {folder: number for number, folder in enumerate(folders)}
        return class_numbers(pictures.rows, names, self.notes)


def _has_head(model: nn.Module) -> bool:
    return huggingface.has_head(model, "ForImageClassification", "ForImageClassificationWithTeacher")


def _is_of_timm(model: nn.Module) -> bool:
    return isinstance(getattr(huggingface.core(model), "pretrained_cfg", None), Mapping)


def _read(source: Any, table: DataTable, labelled: bool) -> Media:
    source = media.metadata_of(source)
    if not media.is_folder(source):
        return media.read_table(source, _PICTURE, table, table.label_column, labelled)
    rows, notes = media.files_in(source, _PICTURE)
    folders = [Path(row.content).relative_to(source).parts[:-1] for row in rows]
    if not labelled or not any(folders):
        return Media(rows, tuple(notes))
    if splits := sorted({own[0] for own in folders if own and own[0].lower() in _SPLITS and own[1:]}):
        raise ConfigError(f"it holds splits with folders of their own; name one of them: {some(splits)}")
    if not all(folders):
        raise ConfigError(f"{rows[folders.index(())].place} is in no class folder, and other pictures are")
    rows = [attrs.evolve(row, label=own[0]) for row, own in zip(rows, folders, strict=True)]
    return Media(media.interleaved(rows), tuple(notes), in_folders=True)


def _processor(model: nn.Module, processor: Any) -> _Processor:
    if processor is None and _is_of_timm(model):
        timm = require("timm.data", "a model of timm")
        transform = timm.create_transform(**timm.resolve_model_data_config(huggingface.core(model)))
        return lambda pictures: Batch((torch.stack(list(map(transform, pictures))),))
    processor = getattr(processor, "image_processor", processor)
    if "pixel_values" not in getattr(processor, "model_input_names", ()):
        raise ConfigError("pictures need the model's image processor; pass it as tokenizer=, or from the factory")

    def process(pictures: list[Image.Image]) -> Batch:
        inputs = dict(processor(pictures, return_tensors="pt"))
        return Batch((), inputs) if huggingface.is_model(huggingface.core(model)) else Batch((inputs["pixel_values"],))

    dtype = getattr(model, "dtype", torch.float32)
    return lambda pictures: process(pictures).mapped(lambda x: x.to(dtype) if x.is_floating_point() else x)


def _batch(process: _Processor, classes: Mapping[str, int] | None, rows: list[Item]) -> Batch:
    pictures = list(map(_decoded, rows))
    try:
        batch = process(pictures)
    except (RuntimeError, TypeError, ValueError) as error:
        raise ConfigError(f"{rows[0].place}: the processor fails on its batch with {describe(error)}") from error
    return batch if classes is None else attrs.evolve(batch, labels=torch.tensor([classes[str(r.label)] for r in rows]))


def _decoded(row: Item) -> Image.Image:
    """Upright and in RGB, as transformers' pipelines load it."""
    try:
        if isinstance(row.content, Image.Image):
            return ImageOps.exif_transpose(row.content).convert("RGB")
        with Image.open(row.opened()) as picture:
            return ImageOps.exif_transpose(picture).convert("RGB")
    except Exception as error:  # Pillow's decoders raise a great many kinds
        raise ConfigError(f"{row.place}: cannot read the picture: {describe(error)}") from error
