"""A graft in the engine's terms: a model on a task, and a donor into a recipient."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch

from nnassay._errors import InputError
from nnassay._seeds import derive_seed
from nnassay.assays.graft import _design as arms
from nnassay.assays.graft._prompts import TaskPrompts
from nnassay.assays.graft._vectors import (
    SOURCES,
    Fitted,
    MappedVectors,
    Route,
    TaskVector,
    VectorSource,
    own_vector,
    scrambled,
)
from nnassay.data import Item, Template
from nnassay.data.items import Items, items_of
from nnassay.evidence import Arm
from nnassay.experiments.bank import Bank, LayerMaps, Text, as_rows, finite_states, layers_in
from nnassay.experiments.engine import CHOSEN, Case, Scored, Strata, Trial
from nnassay.experiments.language import LanguageHolder
from nnassay.lm import ItemScorer, Question, Tokens, preflight, states_at
from nnassay.models import Scores
from nnassay.runs import Job, Needs, Output

_MAPS_SLOT = "fitted"


class ModelOnTask(Case):
    """One task's prompts in one model's tokens, and that model's exact matches under edits.

    Attributes:
        select, test, few_shot_test: Items whose source is a list of `Question`.
    """

    metric = "accuracy"

    def __init__(self, holder: LanguageHolder, bank: Bank, prompts: TaskPrompts) -> None:
        self.holder, self.bank, self.prompts = holder, bank, prompts
        self._template, self._fast = Template(prompts.config.template), True
        self.select = self._questions([[item] for item in prompts.split.select])
        self.test = self._questions([[item] for item in prompts.split.test])
        self.few_shot_test = self._questions(prompts.for_test())
        self._check_context()

    @contextmanager
    def running(self, job: Job, needs: Needs, vectors: str = "") -> Iterator[None]:
        """`vectors` names the job whose preflight says whether the fast path may be used."""
        self._fast = vectors in needs and needs[vectors].facts["fast"]
        with self.holder.running():
            yield

    def score(self, trials: Sequence[Trial], items: Items, split: str) -> list[Scores]:
        """A search takes the cheapest route to the matches, and a test keeps the replies."""
        edits = [trial.fitted and _vector(trial).edit(trial.setting) for trial in trials]
        if split == "select":
            correct, likelihoods = self._scorer(items).screen(edits, items.indices.tolist())
            found = zip(correct.astype(float).tolist(), likelihoods.tolist(), strict=True)
            return [Scores(values, tie_break=finer) for values, finer in found]
        expected = [" | ".join(item.outputs) for item in self.prompts.split.test]
        if trials[0].arm == arms.CONSTANT:
            answer = self._commonest_answer()
            values = [float(answer in item.outputs) for item in self.prompts.split.test]
            return [Scores(values, {"expected": expected, "said": [answer] * len(values)})]
        replies = self._scorer(items).scores(edits, whole_words=trials[0].draw is None)
        return [replace(s, texts={"expected": expected, "said": s.texts["said"]}) for s in replies]

    def bank_states(self, job: Job, needs: Needs) -> Output:
        return self.bank.states(self.holder)

    def task_vectors(self, job: Job, needs: Needs) -> Output:
        """The mean last state of few-shot prompts, and its contrast with the zero-shot mean.

        The job's `checked` holds the columns of each row that the preflight is to have. A model
        that is a `donor` also gives the unrelated task's vector.
        """
        model, output = self.holder.language, Output()
        for prefix in ("unrelated ", "") if job.params["donor"] else ("",):
            few, zero = self._vector_texts(unrelated=bool(prefix))
            arrows = finite_states(model, few)
            last = arrows.split([len(ends) for _, ends in few], dim=1)
            queries = torch.stack([prompt[:, -1] for prompt in last], dim=1)
            state = queries.mean(dim=1)
            output.arrays[f"{prefix}state"] = state.numpy()
            output.arrays[f"{prefix}contrast"] = (
                state - states_at(model, zero).mean(dim=1)
            ).numpy()
        output.arrays |= {"queries": queries.numpy(), **as_rows(arrows)}
        checked = preflight(model, *self.preflight_texts, try_fast=self.prompts.config.fast)
        output.facts = {"fast": checked.obstacle is None}
        row = {"metric": "logit-error", "value": checked.no_op_error, "note": checked.obstacle}
        output.rows = [columns | row | {"split": "fit"} for columns in job.params["checked"]]
        return output

    @cached_property
    def preflight_texts(self) -> tuple[list[Tokens], Tokens]:
        """Prompts of unlike lengths, and a draft. The longest one tries any sliding window."""
        by_length = sorted(self.select.source, key=lambda question: len(question.prompt))
        longest = max((question.prompt for question in self.few_shot_test.source), key=len)
        prompts = (by_length[0].prompt, by_length[-1].prompt, longest)
        room = self.holder.source.context - 2
        return [each[:room] for each in prompts], (by_length[0].spellings[0] * 2)[:2]

    def probe(self) -> list[float | None]:
        """What the model makes of a few select items, which a resume must find again."""
        scorer = ItemScorer(self.holder.language, self.select.spread(4).read(), fast=False)
        with self.holder.running():
            return [each for item in scorer.log_probs([None])[0] for each in item]

    def _scorer(self, items: Items) -> ItemScorer:
        """Only the last one is held, with its prompts' keys and values."""
        make = partial(
            ItemScorer,
            self.holder.language,
            items.source,
            fast=self._fast,
            checked=True,
            repeatable=True,
        )
        return self.holder.latest("scorer", id(items.source), make)

    def _commonest_answer(self) -> str:
        """Where a task has few distinct answers, a vector that conveys only those scores this."""
        split = self.prompts.split
        counts = Counter(output for item in split.fit + split.select for output in item.outputs)
        return counts.most_common(1)[0][0]

    def _questions(self, prompts: Sequence[Sequence[Item]]) -> Items:
        codec, template = self.holder.source.codec, self._template
        asked = [
            Question.of(codec, template.prompt(p), p[-1].outputs, template.gap) for p in prompts
        ]
        items = items_of(asked, self.prompts.task.name).tagged(item=[p[-1].name for p in prompts])
        if any(item.cluster for item in self.prompts.task.items):
            return items.tagged(cluster=[prompt[-1].cluster for prompt in prompts])
        return items

    def _vector_texts(self, *, unrelated: bool = False) -> tuple[list[Text], list[Text]]:
        """The prompts with their examples, and their queries alone."""
        source = self.holder.source

        def text(items: Sequence[Item]) -> Text:
            return source.codec.pieces(self._template.parts(items))

        drawn = self.prompts.for_vector(unrelated=unrelated)
        few, zero = [text(items) for items in drawn], [text(items[-1:]) for items in drawn]
        # These examples are ours, so a short context gets fewer of them and no error.
        for i, items in enumerate(drawn if unrelated else ()):
            while len(few[i][0]) > source.context and len(items) > 1:
                items = items[1:]
                few[i] = text(items)
        return few, zero

    def _check_context(self) -> None:
        """Raises if any prompt, with its answer, is longer than the model can take."""
        split, source = self.prompts.split, self.holder.source
        questions = [*self.select.source, *self.few_shot_test.source]
        lengths = [(q.length, i) for q, i in zip(questions, split.select + split.test, strict=True)]
        texts, drawn = self._vector_texts()[0], self.prompts.for_vector()
        lengths += [(len(ids), items[-1]) for (ids, _), items in zip(texts, drawn, strict=True)]
        longest, item = max(lengths, key=lambda each: each[0])
        if longest > source.context:
            raise InputError(
                f"In the task '{self.prompts.task.name}', the prompt for {item.input[:40]!r} is "
                f"too long: it takes {longest} tokens, and the context of {source.name} holds "
                f"{source.context}. Lower --shots, or shorten the pairs or the template."
            )


@dataclass(eq=False)
class Graft(Case):
    """One donor, recipient and task. A job needs the fits under `donor` and `recipient`.

    Attributes:
        scored: Which of the two models its trials run in.
    """

    donor: ModelOnTask
    recipient: ModelOnTask
    scored: str = "recipient"

    metric = "accuracy"

    def __post_init__(self) -> None:
        self.prompts = self.recipient.prompts
        self.where = {
            "donor": self.donor.holder.name,
            "recipient": self.recipient.holder.name,
            "task": self.prompts.task.name,
        }
        self.columns = self.where | {"seed": self.prompts.config.seed}

    @property
    def model(self) -> ModelOnTask:
        return getattr(self, self.scored)

    def bank_rows(self, of: ModelOnTask, beside: ModelOnTask) -> Any:
        return of.bank.rows_shared_with(beside.bank, self.prompts.left_out)

    def running(self, job: Job, needs: Needs) -> Any:
        if "donor bank" not in needs:
            # The maps' rows and spectra would add to the peak memory of the tests.
            self.recipient.holder.forget(_MAPS_SLOT)
        return self.model.running(job, needs, self.scored)

    def score(self, trials: Sequence[Trial], items: Items, split: str) -> list[Scores]:
        return self.model.score(trials, items, split)

    def trials(self, arm: Arm, job: Job, needs: Needs) -> list[Trial]:
        """A trial's `fitted` is its `VectorSource`, or None for an arm that applies no vector."""
        trials = []
        for trial in super().trials(arm, job, needs):
            source = self._source(trial, job, needs)
            trials.append(replace(trial, read_fitted=lambda source=source: source))  # type: ignore[misc]
        return trials

    def record(self, scored: Scored, strata: Strata, split: str, job: Job, needs: Needs) -> Output:
        """A search stores each draw's chosen vector and, if it is kept, how to apply it."""
        if "narrow" not in needs:
            return Output()
        best, chosen = next(iter(scored)), [_vector(trial) for trial in scored]
        arrays = dict(
            zip(TaskVector._fields, map(torch.stack, zip(*chosen, strict=True)), strict=True)
        )
        facts: dict[str, Any] = {}
        if best.draw is None:
            arrays = chosen[0]._asdict() | {"vector": chosen[0].edit(best.setting).vector.clone()}
        if job.keep:
            model = self.recipient.holder.language
            facts = best.setting | self.where | {"template": self.prompts.config.template}
            facts["site"] = model.sites[best.setting["recipient_layer"]]
            facts["start_token"] = model.codec.names((model.codec.start,))[0]
        if best.arm == arms.GRAFT:
            fitted = self._fitted(needs).bank.maps.fit(*Route.of(best.setting))
            arrays |= {
                f"map_{n}": getattr(fitted, n) for n in ("weight", "source_mean", "target_mean")
            }
        return Output([], {name: each.float().numpy() for name, each in arrays.items()}, facts)

    def _source(self, trial: Trial, job: Job, needs: Needs) -> VectorSource | None:
        arm = trial.arm
        if arm in (arms.SHUFFLED_QUERY, arms.SHUFFLED_LAYER):
            seed = derive_seed(job.seed, arm.name)
            return scrambled(arm, needs["donor"], needs[CHOSEN], len(self.recipient.test), seed)
        if CHOSEN in needs:
            stored = TaskVector.stored(needs[CHOSEN])
            return lambda _: stored if trial.draw is None else stored.row(trial.draw)
        if arm == arms.OWN_VECTOR:
            return own_vector(TaskVector.stored(needs["recipient"]))
        return SOURCES[arm](self._fitted(needs), trial.seed) if arm in SOURCES else None

    def _fitted(self, needs: Needs) -> Fitted:
        def make() -> Fitted:
            donor, recipient = needs["donor"], needs["recipient"]
            vectors = TaskVector.stored(donor), TaskVector.stored(donor, "unrelated ")
            # Every arm goes through all the donor's layers, and only a few of the recipient's.
            layers = partial(layers_in, device=self.recipient.holder.language.device)
            bank = LayerMaps(
                layers(needs["donor bank"], self.bank_rows(self.donor, self.recipient)),
                layers(needs["recipient bank"], self.bank_rows(self.recipient, self.donor), kept=4),
            )
            task_rows = LayerMaps(layers(donor), layers(recipient, kept=4))
            mapped = (MappedVectors(maps, *vectors) for maps in (bank, task_rows))
            return Fitted(next(mapped), next(mapped), TaskVector.stored(recipient))

        return self.recipient.holder.latest(_MAPS_SLOT, id(self), make)


def _vector(trial: Trial) -> TaskVector:
    return trial.fitted(Route.of(trial.setting))
