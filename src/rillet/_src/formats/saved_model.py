"""Opening a SavedModel folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from rillet._src.core import errors, nest
from rillet._src.core.scope import init_scope
from rillet._src.formats.checkpoint_reader import blaming
from rillet._src.formats.object_graph import LoadedObject, ObjectLoader
from rillet._src.formats.saved_functions import refuse_unsupported
from rillet._src.graph import schemas
from rillet._src.graph.schemas import Message
from rillet._src.graph.wire_reader import unsupported_ops

DEFAULT_SERVING_SIGNATURE_DEF_KEY = "serving_default"
SERVING = "serve"


def load(export_dir: Any, tags: Any = None, options: Any = None) -> Any:
    """The object that a SavedModel holds, with its variables, functions and `signatures`."""
    if options is not None:
        raise NotImplementedError(f"saved_model.load does not support `options`, got {options!r}.")
    folder = Path(os.fsdecode(export_dir))
    source, model = _read(folder)
    meta_graph = _select(source, model.meta_graphs, tags)
    if not meta_graph.HasField("object_graph_def"):
        message = f"{folder} is a TensorFlow 1 SavedModel (it has no object graph), which is not supported."
        raise errors.UnimplementedError(None, None, message)
    with blaming(source), init_scope():
        loader = ObjectLoader(folder, str(source), meta_graph)
        traces = loader.signature_traces()
        missing = {op for trace in traces for op in trace.library.missing_for_function(trace.name)}
        parts = sorted({part for trace in traces for part in trace.unsupported_parts()})
        refuse_unsupported(f"The model in {folder}", parts, missing)
        if missing:
            raise unsupported_ops(missing, f"The model in {folder}")
        root = loader.root()
    if isinstance(root, LoadedObject):
        info = meta_graph.meta_info_def
        vars(root).update(
            tensorflow_version=info.tensorflow_version, tensorflow_git_version=info.tensorflow_git_version
        )
    return root


def _read(folder: Path) -> tuple[Path, Message]:
    for name, parse in ("saved_model.pb", schemas.parse), ("saved_model.pbtxt", schemas.parse_text):
        if (source := folder / name).is_file():
            return source, parse(schemas.SavedModel, source.read_bytes(), source)
    hint = " Pass the folder, not a file." if folder.is_file() else ""
    raise FileNotFoundError(
        f"SavedModel file does not exist at: {folder / 'saved_model.pb'} (or .pbtxt).{hint}"
    )


def _select(source: Path, meta_graphs: Any, tags: Any) -> Message:
    if not meta_graphs:
        raise schemas.corrupt(source, "it holds no graph")
    if tags is None and len(meta_graphs) == 1:
        return meta_graphs[0]
    offered = [sorted(meta_graph.meta_info_def.tags) for meta_graph in meta_graphs]
    if tags is None:
        raise ValueError(f"{source} holds several graphs. Pass `tags` as one of {offered}.")
    wanted = sorted(tags if isinstance(tags, set | frozenset) else set(nest.flatten(tags)))
    if wanted not in offered:
        is_object_based = len(meta_graphs) == 1 and meta_graphs[0].HasField("object_graph_def")
        error = ValueError if is_object_based else RuntimeError
        raise error(f"{source} has no graph with the tags {wanted}. Pass `tags` as one of {offered}.")
    return meta_graphs[offered.index(wanted)]
