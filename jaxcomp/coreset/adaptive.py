"""A subset of the data that is chosen again as the model learns."""

import numbers
import warnings
import zlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import numpy as np

from jaxcomp.coreset import choice, scores
from jaxcomp.coreset import teacher as teachers
from jaxcomp.coreset.checks import as_labels, check_finite, check_logits
from jaxcomp.distill import Reader, Teacher, in_evaluation_mode
from jaxcomp.numerics.counts import whole_number

VERSION = 1
Method = Literal["sampled", "acs", "redrawn", "random"]


class CoresetState(NamedTuple):
    """Arrays of fixed shape. Save them with the rest of a run, and restore into `Coreset.init()`.

    Attributes:
      coreset_version: of this layout.
      settings: a checksum of the labels and settings.
      chosen_at: the first epoch that the subset is for, or -1 before the first `update`.
      indices: the subset, in ascending order.
    """

    coreset_version: np.ndarray
    settings: np.ndarray
    chosen_at: np.ndarray
    indices: np.ndarray


class Coreset:
    """Chooses a share of the examples every few epochs (after Huang et al., arXiv 2306.07215).

    Args:
      apply: the model in training: `apply(params, *batch)` returns logits, in evaluation mode.
      inputs: an array with a row for each example, a tuple of them for several arguments, or a
        function from an array of indices to such a batch. They should not be augmented.
      labels: a class for each example.
      fraction: the share to keep. A subset has exactly `round(fraction * len(labels))` examples,
        but 1 keeps all that are not excluded.
      epochs: the length of the run.
      every: the number of epochs between choices.
      teacher: a `jaxcomp.Teacher`, or its logits for every example. Without one, examples are
        scored against their labels alone.
      method: "sampled" draws examples with odds that grow with their score. "acs" is the published
        rule, which keeps the highest. "redrawn" draws at random each time, and "random" once.
      schedule: the weight of the error-vector score against disagreement: "cosine" (the default for
        "acs"), "cosine_squared", "linear", "quadratic", "sqrt", or a constant from 0 to 1.
        For "sampled" the default is 0.
      per_class: whether each class keeps its share of the examples that are not excluded.
      exclude: indices that are never chosen, such as those of `find_suspects`.
      batch_size: for scoring.
      sharding: spreads each batch over a mesh for scoring, as in `NamedSharding(mesh, P("data"))`.
        Each process reads only its own rows, and all get the same subset.
      seed: for the draws and for the order of `batches`.
    """

    def __init__(
        self,
        apply: Callable[..., Any],
        inputs: Any,
        labels: Any,
        *,
        fraction: float,
        epochs: int,
        every: int = 5,
        teacher: Teacher | np.ndarray | None = None,
        method: Method = "sampled",
        schedule: str | float | None = None,
        per_class: bool = True,
        exclude: Any = (),
        batch_size: int = 256,
        sharding: jax.NamedSharding | None = None,
        seed: int = 0,
    ) -> None:
        if method not in get_args(Method):
            raise ValueError(f"method must be one of {get_args(Method)}, not {method!r}.")
        self._epochs, self._every = (
            whole_number("epochs", epochs, 1),
            whole_number("every", every, 1),
        )
        self._apply, self._method, self._seed = apply, method, whole_number("seed", seed, 0)
        self._labels, self._fraction, self._exclude = as_labels(labels), fraction, exclude
        size, self._classes = len(self._labels), self._labels if per_class else None
        self._reader = Reader.of(inputs, size, whole_number("batch_size", batch_size, 1), sharding)
        self._teacher, self._cached = teachers.split(teacher, size)
        self._weight = _weight(schedule, method, teacher is not None)
        pool = choice.eligible(exclude, size)
        self._count = choice.count_of(fraction, size, len(pool))
        self._score = self._reader.compile(self._score_batch)
        settings = repr((self._count, self._every, self._seed, method, bool(per_class)))
        data = np.concatenate([self._labels, pool]).astype("<i4")
        self._settings = zlib.crc32(settings.encode() + data.tobytes())
        if method == "acs" and teacher is None and len(pool) == size:
            warnings.warn(
                'method="acs" keeps the examples that are furthest from their labels, so it '
                "collects wrong labels. Pass exclude=, or use the default method.",
                stacklevel=2,
            )

    def __len__(self) -> int:
        return self._count

    def steps(self, batch_size: int) -> int:
        """Returns the number of steps in the whole run, for a rate's schedule or for `geta`."""
        if whole_number("batch_size", batch_size, 1) > self._count:
            raise ValueError(f"A batch of {batch_size} exceeds the subset, of {self._count}.")
        return self._epochs * (self._count // batch_size)

    def init(self) -> CoresetState:
        """Returns the state before the first choice."""
        header = np.int32(VERSION), np.uint32(self._settings), np.int32(-1)
        return CoresetState(*map(np.asarray, (*header, np.zeros(self._count, np.int32))))

    def update(self, state: CoresetState, params: Any, epoch: int) -> CoresetState:
        """Returns the state for an epoch, counted from 0. It chooses only if a choice is due.

        So call it as every epoch starts, and after a restore.
        """
        if (due := self._due(state, epoch)) == state.chosen_at:
            return jax.device_get(state)
        rng = np.random.default_rng([self._seed, 0, due])
        if self._method == "acs":
            keys = self.scores(params, due)
        elif self._method == "sampled":
            keys = choice.drawn(self.scores(params, due), rng)
        else:
            keys = rng.gumbel(size=self._reader.size)
        indices = choice.select(keys, self._classes, self._fraction, exclude=self._exclude)
        return self.init()._replace(
            chosen_at=np.asarray(due, np.int32), indices=indices.astype(np.int32)
        )

    def batches(self, state: CoresetState, epoch: int, batch_size: int) -> np.ndarray:
        """Returns an epoch's shuffled indices as [steps, batch_size], without any remainder."""
        if self._due(state, epoch) != state.chosen_at:
            raise ValueError(f"The subset is not for epoch {epoch}. Call update first.")
        shape = self.steps(batch_size) // self._epochs, batch_size
        order = np.random.default_rng([self._seed, 1, int(epoch)]).permutation(self._count)
        return np.asarray(state.indices)[np.resize(order, shape)]

    def scores(self, params: Any, epoch: int) -> np.ndarray:
        """Returns the score of every example, as it would be at the start of an epoch."""
        weight = np.float32(self._weight(int(epoch) / self._epochs))
        held = in_evaluation_mode(params), self._teacher, weight
        return check_finite(self._reader.map(self._score, held, (self._labels, self._cached)))

    def _score_batch(self, held: Any, arguments: tuple[Any, ...], rows: Any) -> jax.Array:
        (params, teacher, weight), (labels, theirs) = held, rows
        limits = self._reader.batch_size, self._labels.max()
        logits = check_logits(self._apply(params, *arguments), "apply", *limits)
        error = scores.error_vector_scores(logits, labels)
        if teacher is None and theirs is None:
            return error
        theirs = check_logits(teacher(*arguments) if teacher else theirs, "The teacher", *limits)
        if theirs.shape != logits.shape:
            raise ValueError(f"The teacher has {theirs.shape[1]} classes, not {logits.shape[1]}.")
        return weight * error + (1 - weight) * scores.disagreement_scores(logits, theirs)

    def _due(self, state: CoresetState, epoch: int) -> int:
        if state.coreset_version != VERSION:
            raise ValueError(f"This state has version {state.coreset_version}. Upgrade jaxcomp.")
        if int(state.settings) != self._settings:
            raise ValueError(
                "This state is from a coreset with other labels, or another fraction, every, "
                "method, per_class, exclude or seed."
            )
        if whole_number("epoch", epoch, 0) >= self._epochs:
            raise ValueError(f"Epochs count from 0, and {epoch} is past epochs={self._epochs}.")
        return 0 if self._method == "random" else int(epoch - epoch % self._every)


def _weight(schedule: Any, method: str, has_teacher: bool) -> Callable[[float], float]:
    if schedule is None:
        return scores.SCHEDULES["cosine"] if method == "acs" else lambda _: 0.0
    if method not in ("acs", "sampled") or not has_teacher:
        raise ValueError(
            'A schedule mixes two scores, so it needs a teacher and "acs" or "sampled".'
        )
    if isinstance(schedule, numbers.Real) and 0 <= float(schedule) <= 1:
        return lambda _: float(schedule)
    if schedule not in scores.SCHEDULES:
        raise ValueError(
            f"schedule must be from 0 to 1, or one of {[*scores.SCHEDULES]}, not {schedule!r}."
        )
    return scores.SCHEDULES[schedule]
