"""Checks of a command's plans that need no loaded model. Each raises `InputError`."""

from collections.abc import Sequence
from itertools import combinations
from pathlib import PurePosixPath

from more_itertools import map_reduce

from tellback.models.checks import check_images_fit, check_spec
from tellback.models.record import check_checker_is_independent
from tellback.models.spec import ModelSpec
from tellback.runner.plan import Plan
from tellback.stage import Stage
from tellback.tasks.benchmark import Benchmark
from tellback.tasks.control_tasks import CONTROL_OPTIONS
from tellback.tasks.definition import CONTROLS, Role
from tellback.tasks.documents import collect_input_captions, get_caption_id
from tellback.utils.errors import InputError, join_few
from tellback.utils.files import digest
from tellback.utils.identity import drop_suffix


def validate_readers(plans: Sequence[Plan]) -> None:
    """Raises if the stages lack a reader or a checker that they need, or if one cannot run them."""
    stages, readers = [stage for plan in plans for stage in plan.stages], plans[0].readers
    tasks = map_reduce((stage.task for stage in stages), lambda task: task.answered_by)
    if "reader" in tasks and "reader" not in readers:
        task = tasks["reader"][0]
        other = f", or only caption with --task {task.captioning.name}" if task.captioning else ""
        raise InputError(
            f"{task.name} needs a text-only reader. Add --reader hf --reader_args "
            f"pretrained=NAME{other}."
        )
    if "checker" in tasks and "checker" not in readers:
        raise InputError(
            f"{tasks['checker'][0].name} needs a second vision model. Add --checker_args "
            "pretrained=NAME."
        )
    if "checker" in readers and "checker" not in tasks:
        raise InputError("None of these tasks has a checker. Leave out --checker_args.")
    for role, spec in readers.items():
        if role in tasks:
            _validate_spec(spec, role, stages)


def validate_model(plans: Sequence[Plan], model: ModelSpec | None) -> None:
    """Raises if the model under test is missing, cannot run its stages, or is also the checker."""
    stages = [stage for plan in plans for stage in plan.stages]
    if tasks := [stage.task for stage in stages if not stage.task.is_for_reader]:
        if model is None:
            raise InputError(
                f"{tasks[0].name} needs a model. Add --model hf-multimodal "
                "--model_args pretrained=NAME."
            )
        _validate_spec(model, "model", stages)
    if checker := plans[0].readers.get("checker"):
        given = [stage.earlier for stage in stages if stage.earlier and not stage.reads]
        captioners = [record.captioner or record.model for record in given]
        for tested in filter(None, [model.describe() if model else None, *captioners]):
            check_checker_is_independent(tested, checker.describe())


def _validate_spec(spec: ModelSpec, role: Role, stages: Sequence[Stage]) -> None:
    """Raises if the model cannot be loaded, or cannot take the images of its role's stages."""
    visual = [s for s in stages if s.task.answered_by == role and s.task.shows_images]
    check_spec(spec, shows_images=bool(visual))
    if visual:
        check_images_fit(
            spec, (i for s in visual for doc in s.docs for i in s.task.load_images(doc))
        )


def validate_prompt_options(stages: Sequence[Stage]) -> None:
    """Raises if an option words the captioning prompt, although the captions were given."""
    if any(stage.task.writes_captions for stage in stages):
        return
    for stage in stages:
        if not stage.task.reads or stage.reads:
            continue
        given = stage.options.dump_with_paths()
        used = stage.task.default_options | (stage.earlier.options if stage.earlier else {})
        unused = [
            name for name in stage.options.list_prompt_options() if given[name] != used.get(name)
        ]
        if unused:
            raise InputError(
                f"The option {unused[0]} says how to ask for captions, but --captions gives "
                "captions that are written already. Leave one of them out."
            )


def validate_controls(wanted: Sequence[Stage], benchmark: Benchmark) -> None:
    """Raises if the options ask for a control that these scored stages cannot have."""
    first = wanted[0]
    asked = [name for name in CONTROL_OPTIONS if getattr(first.options, name, None)]
    named = [name for name in asked if name in CONTROLS]
    offered = {name for task in benchmark.tasks for name in benchmark.get_task(task).controls}
    if lacking := [name for name in named if name not in offered]:
        raise InputError(
            f"{benchmark.name} has no control {lacking[0]}. Leave that option out, or add "
            f"`controls: [{lacking[0]}]` to its task's file."
        )
    if asked and first.task.name not in benchmark.tasks:
        raise InputError(
            f"The option {asked[0]} adds a score beside the reader's, and this run only captions. "
            "Leave it out, or leave out --task."
        )
    offered = {name for stage in wanted for name in stage.task.controls}
    if lacking := [name for name in named if name not in offered]:
        raise InputError(f"{first.task.name} has no control {lacking[0]}. Leave that option out.")
    if "direct" in asked and getattr(first.options, "captions", None):
        raise InputError(
            "The option direct has the captioning model answer the questions itself, so it does "
            "not go with --captions. Add it to the command that wrote them, which reuses them."
        )


def validate_caption_media(stage: Stage) -> None:
    """Raises if a stage's given captions were written about other media with the same ids."""
    described = {get_caption_id(doc): doc["inputs"].get("described") for doc in stage.documents}
    written_on = stage.earlier.options.get("data") if stage.earlier else None
    if written_on == stage.options.dump_with_paths()["data"] or not any(described.values()):
        return
    media = _digest_media(stage)
    if other := [name for name in media if described.get(name) not in (None, [], [media[name]])]:
        raise InputError(
            f"--captions were written about other images or frames than this data has for "
            f"{len(other)} item(s): {join_few(other)}. Give the --data that they were made from."
        )


def validate_shared_captions(plans: Sequence[Plan]) -> None:
    """Raises if one file of captions serves two data sets in which an id means different media."""
    for first, second in combinations(plans, 2):
        a, b = first.stages[0], second.stages[0]
        captions = getattr(a.options, "captions", None)
        if first.benchmark is not second.benchmark or not (captions and a.task.reads):
            continue
        if captions != getattr(b.options, "captions", None):
            continue
        ids_a, ids_b = _index_captions(a), _index_captions(b)
        shared = sorted((ids_a[key], ids_b[key]) for key in ids_a.keys() & ids_b.keys())
        media_a, media_b = (_digest_media(a), _digest_media(b)) if shared else ({}, {})
        if other := [x for x, y in shared if x not in media_a or media_a[x] != media_b.get(y)]:
            raise InputError(
                f"{captions} would serve both {first.data_set.name} and {second.data_set.name}, "
                f"in which the same ids may mean different images or clips: {join_few(other)}. "
                "Run each set with its own --captions, in the same --output_path."
            )


def _index_captions(stage: Stage) -> dict[tuple[str, str | None], str]:
    """Returns the ids of a stage's images or clips, by their bare file name and their caption. Two
    sets took the same entry of a file wherever both of those are equal."""
    captions = collect_input_captions(stage.docs)
    names = set(map(get_caption_id, stage.docs))
    return {(drop_suffix(PurePosixPath(name).name), captions.get(name)): name for name in names}


def _digest_media(stage: Stage) -> dict[str, str]:
    """Returns a digest of each image or clip that a reader's stage asks about, by its id. A file
    that is missing, since the reader does not need it, is identified by its absolute path."""
    task, options = stage.task.captioning, stage.options
    if task is None:
        return {}
    given = stage.earlier.options if stage.earlier else {}
    given = given | options.model_dump(exclude_unset=True, exclude={"captions"})
    known = {name: given[name] for name in given.keys() & task.options.model_fields}
    try:
        docs = task.load_documents(task.options.parse(known | {"data": options.data}), inputs=True)
    except InputError:
        return {}
    digests = {}
    for doc in docs:
        try:
            digests[doc["id"]] = digest([image.source.digest() for image in task.load_images(doc)])
        except InputError:
            if paths := doc["inputs"].get("images") or doc["inputs"].get("video"):
                digests[doc["id"]] = digest(paths)
    return digests
