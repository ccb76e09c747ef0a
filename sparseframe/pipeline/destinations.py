"""Where a run writes, checked before any work."""

import filecmp
import os
import tempfile
from pathlib import Path

import attrs

from sparseframe.checkpoint.folder import check_writable, folder_path
from sparseframe.checkpoint.manifest import EXPORT_RECORD, EXPORT_WEIGHTS, MANIFEST, WEIGHTS
from sparseframe.checkpoint.saving import write_pretrained
from sparseframe.checkpoint.state import check_dtypes, dense_state
from sparseframe.errors import ConfigError, located
from sparseframe.model import huggingface, pretrained
from sparseframe.pipeline.config import Config, resolve
from sparseframe.pipeline.report import page, record
from sparseframe.pipeline.sources import Source

PathLike = str | os.PathLike[str]


@attrs.frozen(kw_only=True)
class Destinations:
    """The checkpoint's folder, the export's, and the file of the HTML report."""

    checkpoint: Path | None
    export: Path | None
    html: Path | None

    @property
    def folders(self) -> dict[Path, str]:
        """Each one, with the name of its list of files."""
        return {path: name for path, name in ((self.checkpoint, MANIFEST), (self.export, EXPORT_RECORD)) if path}

    @property
    def progress(self) -> Path | None:
        """The folder for unfinished work."""
        return next((Path(f"{path.absolute()}.progress") for path in self.folders), None)

    def check_source(self, source: Source) -> None:
        """Raise now what saving would raise because of the model's state, or of the files that go with it."""
        if not self.folders:
            return
        check_dtypes(dense_state(source.model))
        with tempfile.TemporaryDirectory() as scratch:
            if huggingface.is_model(source.model):
                pretrained.write_config(source.model, Path(scratch))
            write_pretrained(source.tokenizer, Path(scratch))
            for folder, name in self.folders.items():
                names = [path.name for path in Path(scratch).iterdir()]
                same = filecmp.cmpfiles(scratch, folder, names)[0]
                check_writable(folder, name, [each for each in names if each not in same])


def checked_destinations(config: Config, base: Path, output: PathLike | None, html: PathLike | None) -> Destinations:
    """`output` and `html` are the caller's, and override the file's."""

    def chosen(given: PathLike | None, written: str | None) -> Path | None:
        return folder_path(given) if given is not None else resolve(base, written) if written else None

    table = config.output
    found = Destinations(
        checkpoint=chosen(output, table.path), export=chosen(None, table.export), html=chosen(html, table.html)
    )
    for folder, name in found.folders.items():
        check_writable(folder, name, [WEIGHTS if name == MANIFEST else EXPORT_WEIGHTS, "config.json", *record.FILES])
    source = chosen(None, config.model and config.model.name)  # type: ignore[arg-type]
    folders = [folder.resolve() for folder in (source, found.checkpoint, found.export) if folder]
    if len(set(folders)) < len(folders):
        raise ConfigError("model.name, output.path and output.export must be different folders")
    if found.html:
        with located(found.html):
            page.check_writable(found.html)
    return found
