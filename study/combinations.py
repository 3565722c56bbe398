"""Which inputs, tasks and models go together, and the defaults that suit each kind of study."""

from typing import TYPE_CHECKING, Any

from .coders import Linear, Network
from .errors import suggest
from .kinds import MAX_CELLS
from .names import column_key

if TYPE_CHECKING:
    from .schema import StudyFile

_MOST_LEVELS = 5_000


def fill_defaults(given: Any) -> Any:
    """Return a study file's keys with the defaults of its kind. Report coders keep the schema's."""
    match given:
        case {"data": dict(data), "tasks": dict(tasks)}:
            model, training = given.get("model", {}), given.get("training", {})
        case _:
            return given
    if not (isinstance(model, dict) and isinstance(training, dict)):
        return given
    kinds = [task.get("kind") for task in tasks.values() if isinstance(task, dict)]
    if "incidence" in kinds or "kaplan-meier" in kinds:
        return given | {"data": {"text": ""} | data, "training": _NO_TRAINING | training}
    is_tabular = any(data.get(key) for key in ("numeric", "categorical", "events"))
    if data.get("cases") is not None:
        defaults = {"rounds": 20, "sampling_rate": 0.25, "clip": 1.0}
    elif model.get("kind") in ("cnn", "lstm"):
        defaults = {"sampling_rate": 0.2, "clip": 1.0}
    elif is_tabular or "survival" in kinds or "labels" in kinds:
        defaults = {"clip": 1.0}
    else:
        return given
    return given | {"training": defaults | training}


_NO_TRAINING = {"rounds": 0, "held_back": 0}


def check_combination(study: StudyFile) -> None:
    """Raise `ValueError` for parts that are each valid, but do not fit together."""
    if len({task.family for task in study.tasks.values()}) > 1:
        kinds = " and ".join(sorted({task.kind for task in study.tasks.values()}))
        raise ValueError(f"tasks: One study cannot have {kinds} tasks. Make a study of each kind")
    _check_columns(study)
    if study.family == "counts":
        _check_counts(study)
    else:
        _check_model(study)
    events = study.data.events
    for name, task in study.tasks.items():
        if task.within and not (events and (events.before or events.index)):
            raise ValueError(f"tasks.{name}.within: Say where inputs end, with data.events.before")


def _check_columns(study: StudyFile) -> None:
    data = study.data
    taken = {column_key(data.patient)}
    for name in (*filter(None, [data.text] if not data.is_text_only else []), *data.table):
        if column_key(name) in taken:
            raise ValueError(f"data: The column {name!r} is given twice. Keep one")
        taken.add(column_key(name))
    inputs = set(map(column_key, [*data.table, *(data.events.columns if data.events else ())]))
    for name in study.outcome_columns:
        if column_key(name) in inputs:
            raise ValueError(f"data: {name!r} is both an input and an outcome. Remove the input")
    further = [*data.inputs[bool(data.text) :], *study.outcome_columns[len(study.label_columns) :]]
    for name in further:
        if column_key(name) in (column_key(data.patient), column_key(data.text)):
            raise ValueError(f"{name!r} is the patient or text column. Give another")
    if sum(len(levels.codes) for levels in data.levels.values()) > _MOST_LEVELS:
        raise ValueError(f"data.categorical: There are over {_MOST_LEVELS:,} levels. List fewer")


def _check_counts(study: StudyFile) -> None:
    data = study.data
    for name, task in study.tasks.items():
        for column in task.by:
            if column not in data.categorical:
                hint = suggest(column, data.categorical) if data.categorical else "Add it there"
                raise ValueError(f"tasks.{name}.by: {column!r} is not in data.categorical. {hint}")
            if task.by.count(column) > 1:
                raise ValueError(f"tasks.{name}.by: {column!r} is given twice. Keep one")
    if sum(study.tallies) > MAX_CELLS:
        raise ValueError(f"tasks: The tables have over {MAX_CELLS:,} cells. Use fewer levels")
    if data.text or data.numeric or data.events or data.cases:
        raise ValueError("data: Counts read only categorical columns. Remove the other inputs")
    if study.training.rounds or study.training.held_back or study.model != Linear():
        raise ValueError("Counts train nothing and hold nobody back. Remove [training] and [model]")
    if study.abstaining_classes:
        raise ValueError("abstention: Counts never abstain. Remove this table")


def _check_model(study: StudyFile) -> None:
    data, model = study.data, study.model
    if not (data.text or data.table or data.events):
        raise ValueError("data.text: The study has no input. Name a column")
    if study.is_composite and not isinstance(model, Linear | Network):
        raise ValueError(
            f"model.kind: {model.kind!r} gives a report one code for each task, and reads nothing "
            "else. Use 'linear', 'cnn' or 'lstm'"
        )
    if study.abstaining_classes and (study.is_composite or data.cases):
        raise ValueError(
            "abstention.method: Only a report coder has an abstaining class. Remove it"
        )
    if isinstance(model, Linear) and model.l1:
        if not study.is_composite:
            raise ValueError("model.l1: A report coder has no such penalty. Remove it")
        if study.training.strategy != "nesterov":
            raise ValueError("model.l1: This needs the default training.strategy. Remove either")
    if isinstance(model, Network):
        if not (data.text or data.events):
            raise ValueError(f"model.kind: {model.kind!r} reads text or events. Use 'linear'")
        if (model.label_attention or model.language_loss) and not data.text:
            raise ValueError("model: label_attention and language_loss need data.text. Name it")
        if model.label_attention and study.family == "survival":
            raise ValueError("model.label_attention: Survival has no codes. Remove this key")
    if data.cases and (study.is_composite or model.start is None):
        raise ValueError(
            "data.cases: This builds on a report coder. Train one first, and give it as model.start"
        )
