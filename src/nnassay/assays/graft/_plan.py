"""The jobs of a graft. Each touches one model, so only one is ever in memory."""

from nnassay._seeds import derive_seed
from nnassay.assays.graft import _arms as arms
from nnassay.assays.graft._experiment import Experiment
from nnassay.runs import Job, Stage, slug

_SAVED = (arms.GRAFT, arms.OWN_VECTOR)


def plan(experiment: Experiment) -> list[Stage]:
    """The stages in order, with the jobs of each sorted by the model that they need."""
    stages: dict[str, list[Job]] = {name: [] for name in ("fit", "narrow", "select", "test")}
    banks, vectors = {}, {}
    for m, model in enumerate(experiment.models):
        banks[m] = Job(
            f"model{m + 1}-bank", f"{model.name} on the bank", {"do": "bank", "model": m}
        )
        stages["fit"].append(banks[m])
        for t, prompts in enumerate(experiment.tasks):
            name = prompts.task.name
            vectors[m, t] = Job(
                slug(f"model{m + 1}", f"task{t + 1}", "vectors"),
                f"{model.name} on {name}",
                {"do": "vectors", "model": m, "task": t},
            )
            stages["fit"].append(vectors[m, t])
    for c, case in enumerate(experiment.cases):
        needs = {
            "donor bank": banks[case.donor],
            "recipient bank": banks[case.recipient],
            "donor": vectors[case.donor, case.task],
            "recipient": vectors[case.recipient, case.task],
        }
        for stage, job in _case_jobs(experiment, c, needs):
            stages[stage].append(job)
    # Going back and forth lets each stage start with the model that is already loaded.
    for name in ("narrow", "select", "test"):
        stages[name].sort(key=lambda job: job.params["model"], reverse=name != "select")
    return [Stage(name, jobs) for name, jobs in stages.items()]


def _case_jobs(experiment: Experiment, c: int, fitted: dict[str, Job]) -> list[tuple[str, Job]]:
    case = experiment.cases[c]
    task = experiment.tasks[case.task].task
    label = (
        f"{task.name} ({c + 1} of {len(experiment.cases)})" if experiment.cases[1:] else task.name
    )

    def job(
        do: str,
        name: str,
        needs: dict[str, Job],
        *,
        model: int = case.recipient,
        keep: bool = False,
    ) -> Job:
        return Job(
            key=slug(str(c + 1), task.name, name if do == "search" else f"{do}-{name}"),
            title=f"{label}, {name}",
            params={"do": do, "model": model, "task": case.task, "case": c, "arm": name},
            seed=derive_seed(experiment.config.seed, task.digest, name),
            needs=needs,
            keep=keep,
        )

    recipient = {"recipient": fitted["recipient"]}
    narrow = job("narrow", "recipient layers", recipient)
    searches = {
        arm: job("search", arm.name, fitted | {"narrow": narrow}, keep=arm in _SAVED)
        for arm in arms.SEARCHED
    }
    graft, own = searches[arms.GRAFT], searches[arms.OWN_VECTOR]
    tests = [
        job("prompted", "recipient", recipient),
        job("prompted", "donor", {"donor": fitted["donor"]}, model=case.donor),
        *(job("test", arm.name, recipient | {"chosen": each}) for arm, each in searches.items()),
        *(
            job("scrambled", arm.name, recipient | {"donor": fitted["donor"], "chosen": graft})
            for arm in (arms.SHUFFLED_QUERY, arms.SHUFFLED_LAYER)
        ),
    ]
    # These two describe the choice, on select, and take no part in it.
    curves = [
        job("grid", "layer by layer", fitted | {"chosen": graft}),
        job("dose", "strengths", recipient | {arms.GRAFT.name: graft, arms.OWN_VECTOR.name: own}),
    ]
    return [
        ("narrow", narrow),
        *(("select", each) for each in searches.values()),
        *(("test", each) for each in curves + tests),
    ]
