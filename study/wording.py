"""What a study makes, in a few words."""

from .schema import StudyFile
from .tasks import Task


def describe_study(study: StudyFile) -> str:
    names, data = ", ".join(study.tasks), study.data
    if study.family == "counts":
        return "Counts " + "; ".join(_describe_table(*task) for task in study.tasks.items())
    inputs = {"text": data.text, "a table": data.table, "events": data.events}
    read = " and ".join(name for name, is_read in inputs.items() if is_read)
    read = " from whole cases" if data.cases else "" if data.is_text_only else f" from {read}"
    verb = {"class": "Codes", "labels": "Gives several codes for", "survival": "Predicts"}
    return f"{verb[study.family]} {names}{read} ({study.model.kind})"


def _describe_table(name: str, task: Task) -> str:
    by = [*task.by, *([f"{len(task.intervals) - 1} intervals of {task.time}"] if task.time else [])]
    return f"{name}, by {', '.join(by)}"
