"""The `edit` function, which edits texts and optionally writes them to an output directory."""

import hashlib
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson

from smoothmark_attacker.edits.base import Edit
from smoothmark_attacker.edits.output import EditOutput
from smoothmark_attacker.edits.settings import EDITS, EditSettings, ParaphraseOptions
from smoothmark_shared.arrow_files import is_arrow_source
from smoothmark_shared.errors import InputError, validate_model
from smoothmark_shared.settings import DeviceSettings, Settings
from smoothmark_shared.storage import lock_directory
from smoothmark_shared.text_files import (
    TEXT_FIELDS,
    TextRow,
    decode_text,
    has_records,
    parse_rows,
    read_arrow_rows,
    read_bytes,
    select_fields,
    warn_invalid_rows,
)

if TYPE_CHECKING:
    from smoothmark_attacker.client.endpoint import Endpoint

# These may change on resume, and are not stored. A URL can contain credentials.
OPERATIONAL_FIELDS = {"backend", "paraphraser_url"}


def edit(
    texts: Sequence[str] | Path,
    edit: str,
    *,
    rate: float | None = None,
    seed: int = 0,
    out: Path | str | None = None,
    lines: bool = False,
    text_field: str | None = None,
    measure: bool = True,
    completion_endpoint: "Endpoint | None" = None,
    **options: Any,
) -> list[str]:
    """Apply the edit named `edit` to `texts`, and return the edited texts.

    An invalid row of a file is skipped with a warning, and recorded in `out` with its `error`.

    Args:
        rate: The fraction of each text to change. The default is the edit's `default_rate`.
        out: The output directory. Its rows have `meaning_kept` and `entailed_fraction` unless `measure` is false.
        lines: Whether each line of a plain text file is a separate text.
        text_field: The field or column of a file that holds the text. The default is `text`.
        completion_endpoint: An endpoint that the edit may call, as `self.endpoint`.
        options: Fields of the edit's `Options` model.
    """
    settings = validate_model(EditSettings, {"edit": edit, "rate": rate, "seed": seed})
    edit_class: type[Edit] = EDITS.load_class(settings.edit)
    if unknown_names := options.keys() - edit_class.Options.model_fields.keys():
        raise InputError(f"the edit {edit!r} has no option {min(unknown_names)!r}")
    edit_options = validate_model(edit_class.Options, options)
    rate = edit_class.default_rate if settings.rate is None else settings.rate
    rows = _load_rows(texts, lines, text_field)
    warn_invalid_rows(rows)
    originals = [row.text for row in rows if not row.error]
    generators = [
        np.random.default_rng([settings.seed % 2**64, index]) for index, row in enumerate(rows) if not row.error
    ]
    editor = edit_class(rate, edit_options)
    with _open_endpoint(edit_options, completion_endpoint) as editor.endpoint:
        if out is None:
            return editor.rewrite_all(originals, generators)
        operational_fields = OPERATIONAL_FIELDS if isinstance(edit_options, DeviceSettings) else None
        run_settings = {
            "edit": edit,
            "rate": rate,
            "seed": seed,
            "options": edit_options.model_dump(mode="json", exclude=operational_fields),
            "source": hashlib.sha256(orjson.dumps(originals)).hexdigest(),
        } | ({"model": editor.endpoint.model} if editor.endpoint else {})
        with lock_directory(out := Path(out)):
            output = EditOutput(out, run_settings, edit_class)
            if edit_class.costly:
                editor.checkpoint = output.open_checkpoint()
            edited = editor.rewrite_all(originals, generators)
            # Write the texts first, so that an error in the measurement loses no costly edit.
            output.write_results(rows, edited, None)
            if measure:
                from smoothmark_attacker.edits.meaning import measure_meaning  # Most edits do not need torch.

                output.write_results(rows, edited, measure_meaning(originals, edited))
    return edited


def _open_endpoint(options: Settings, endpoint: "Endpoint | None") -> AbstractContextManager["Endpoint | None"]:
    """Return a connection to `paraphraser_url` if `options` has one, and otherwise the caller's `endpoint`."""
    if not isinstance(options, ParaphraseOptions) or options.paraphraser_url is None:
        return nullcontext(endpoint)
    from smoothmark_attacker.edits.paraphraser import connect_paraphraser  # Most edits do not need torch.

    return connect_paraphraser(options.paraphraser_url, options)


def _load_rows(texts: Sequence[str] | Path, lines: bool, text_field: str | None) -> list[TextRow]:
    if isinstance(texts, Path):
        fields = select_fields(text_field, TEXT_FIELDS)
        if is_arrow_source(texts):
            return read_arrow_rows(texts, fields)
        content = decode_text(read_bytes(texts), texts)
        if lines or not content.strip() or has_records(content, texts, text_field):
            return parse_rows(content, texts, fields)
        return [TextRow(content, str(texts))]
    rows = [TextRow(text, f"text {ordinal}") for ordinal, text in enumerate(texts, 1)]
    if isinstance(texts, str) or not all(isinstance(row.text, str) for row in rows):
        raise InputError("texts must be a Path or a list of strings")
    return rows
