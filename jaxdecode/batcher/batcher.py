"""Continuous batching: requests join and leave between compiled steps."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, Unpack

import jax
import numpy as np
from absl import logging

from jaxdecode.automata.automaton import Automaton, check_automaton, guide_of
from jaxdecode.automata.vocabulary import Vocabulary, check_vocabulary
from jaxdecode.batcher.bitmasks import of_request as check_bitmask
from jaxdecode.batcher.device import Device
from jaxdecode.batcher.drafts import check_draft, next_keys
from jaxdecode.batcher.from_model import ForwardFn, Sizes, copy_slot, run_packed, stacked
from jaxdecode.batcher.items import ItemRows
from jaxdecode.batcher.jobs import Job, Jobs
from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.model_check import check_model
from jaxdecode.batcher.outcome import Outcome, step_report
from jaxdecode.batcher.program import (
    CopyFn,
    HeadFn,
    Model,
    ModelFn,
    Shape,
    StepConfig,
)
from jaxdecode.batcher.request import (
    ItemEncoder,
    Request,
    idle_row,
    key_data,
    request_row,
    shared_prompt,
)
from jaxdecode.batcher.results import generation_of
from jaxdecode.batcher.rules import idle_rules, request_rules
from jaxdecode.batcher.seeds import Seeds
from jaxdecode.batcher.slots import SlotProgress, Slots
from jaxdecode.batcher.step_report import StepReport
from jaxdecode.batcher.steps import Steps
from jaxdecode.batcher.watched import Watched
from jaxdecode.core.backend import Backend, Implementation
from jaxdecode.core.checks import ArrayLike, Checks
from jaxdecode.core.rule import Rule
from jaxdecode.core.settings import suggests_keywords
from jaxdecode.loops.callbacks import Callback
from jaxdecode.loops.eager.program import pinned
from jaxdecode.loops.loop import Generation
from jaxdecode.ops.step.fused import Reported, check_report
from jaxdecode.rules.keywords.registry import SIZES, BatcherKeywords
from jaxdecode.rules.keywords.signatures import documents_sizes, takes_sizes
from jaxdecode.sampling.settings import SamplingSettings

T = TypeVar("T")


@documents_sizes
class Batcher:
    """Runs many requests through one model, a fixed budget of tokens at a time.

    Each `step` runs two compiled programs. One has `schedule_step`, the model, `rebuild_padding`
    and the output head, and the other `next_token` and the slots' update. A slot is the part of
    the cache that one running request uses. A request's tokens do not depend on the budget, its
    slot, the other requests or speculative drafts, as long as the model's logits do not. A batcher
    is not thread-safe.

    Args:
        model_fn: `(params, cache, batch: PackedBatch) -> (hidden[T, D], cache)`. If it is a
            pytree, its arrays are traced, as in `generate`. So are those of `head_fn`.
        head_fn: `(params, hidden[rows, D]) -> logits[rows, V]`. It gets a row for each slot, or
            with `max_draft` one for each draw, or up to 128 rows of a prompt that is scored.
        params: Any pytree of arrays. It is an argument of the compiled step, not a constant.
        cache: Any pytree of arrays, with room for `max_slots` requests of `max_len` tokens. Each
            step donates it, so read it back from the `cache` attribute.
        max_slots: The most requests in flight. The others wait in a queue.
        max_len: The most tokens in a request, its prompt and `max_new_tokens` together.
        token_budget: The most tokens in a step.
        vocab_size: A request with an id beyond it is refused, and a wider head never draws one.
        encoder: Needed for requests with items, such as images.
        copy_fn: `(cache, source, target, length) -> cache`, which puts the first `length` positions
            of one slot into another. It turns on prefix caching: a request starts from the longest
            prefix of its prompt that any slot holds. The cache must keep every position.
        automaton: An `Automaton`, or a stack of them, for requests with an `automaton_index`.
        vocabulary: A `Vocabulary`, for requests that stop on text.
        data: Any pytree of arrays, which the model gets for each slot as `PackedBatch.data`. It is
            the default of `Request.data`, and fixes its structure, shapes and dtypes.
        seed: A PRNG key or an integer. A request with no seed of its own then draws with
            `fold_in(key, request_id)`.
        rules: A `Rule` of each class that requests may use, in the order in which they act. Their
            shapes are the largest that a request's rules may have. Their values do not matter: a
            request gets only the rules that it lists.
        report: As for `next_token`, like `top_n` and `max_kept`. They fill `StepReport.logprobs`.
            With either of those two, None stands for `"filtered"`.
        max_draft: The most tokens that a request drafts in a step, for speculative decoding. They
            come from `propose_draft`, and run in the budget that is left. The cache must allow a
            position to be written again.
        max_stops: The most EOS ids, and the most stops, in a request.
        max_stop_len: The most tokens in a stop sequence.
        **constraints
        min_p_first: As for `sample`, for every request.
        top_p_first: Likewise.
        decode_shape: Whether a step without a prefill runs only `max_slots` rows, plus those of any
            drafts, instead of `token_budget`. Each shape is compiled. It has no effect when
            `max_slots` is the larger.
        implementation: As for `sample` and `rebuild_padding`.

    Example:
        A model that counts, and needs no cache.

        >>> import jax.numpy as jnp
        >>> import jaxdecode
        >>> batcher = jaxdecode.Batcher(
        ...     lambda table, cache, batch: (table[batch.tokens], cache),
        ...     lambda table, hidden: hidden,
        ...     params=jnp.eye(8, k=1), cache=None,
        ...     max_slots=2, max_len=16, token_budget=4, vocab_size=8, decode_shape=False,
        ... )
        >>> batcher.submit(jaxdecode.Request([0, 1, 2], max_new_tokens=2, temperature=0))
        0
        >>> while batcher.pending:
        ...     print([tuple(event) for event in batcher.step().events])
        [(0, 3, None)]
        [(0, 4, <Finish.LENGTH: 3>)]
    """

    @functools.partial(suggests_keywords, partner="Request")
    @takes_sizes
    def __init__(
        self,
        model_fn: ModelFn,
        head_fn: HeadFn,
        params: Any,
        cache: Any,
        *,
        max_slots: int,
        max_len: int,
        token_budget: int,
        vocab_size: int,
        encoder: ItemEncoder | None = None,
        copy_fn: CopyFn | None = None,
        automaton: Automaton | None = None,
        vocabulary: Vocabulary | None = None,
        data: Any = None,
        seed: int | jax.Array | None = None,
        rules: Sequence[Rule | None] | None = (),
        report: Reported = None,
        top_n: int = 0,
        max_kept: int = 0,
        max_draft: int = 0,
        max_stops: int = 8,
        max_stop_len: int = 16,
        min_p_first: bool = False,
        top_p_first: bool = False,
        decode_shape: bool = True,
        implementation: Implementation = "auto",
        **sizes: Unpack[BatcherKeywords],
    ) -> None:
        check = Checks("Batcher")
        max_slots = check.static_int("max_slots", max_slots, low=1)
        token_budget = check.static_int("token_budget", token_budget, low=1)
        max_len = check.static_int("max_len", max_len, low=2)
        self._items = ItemRows(check, encoder, token_budget)
        self._limits = limits = Limits(
            max_len=max_len,
            token_budget=token_budget,
            vocab_size=check.static_int("vocab_size", vocab_size, low=1),
            max_items=self._items.max_items,
            max_stops=check.static_int("max_stops", max_stops),
            max_stop_len=check.static_int("max_stop_len", max_stop_len),
            for_constraints={
                name: check.static_int(name, sizes.get(name, size.default))
                for name, size in SIZES.items()
            },
            # A longer draft would fit neither a step nor a request.
            max_draft=min(check.static_int("max_draft", max_draft), token_budget - 1, max_len),
            has_vocabulary=vocabulary is not None,
            placeholder_id=self._items.placeholder_id,
        )
        self._takes_drafts = bool(max_draft)
        if report is None and (
            check.static_int("top_n", top_n) or check.static_int("max_kept", max_kept)
        ):
            report = "filtered"
        config = StepConfig(
            token_budget=token_budget,
            item_budget=self._items.budget,
            max_draws=min(max_slots * (limits.max_draft + 1), token_budget),
            vocab_size=limits.vocab_size,
            placeholder_id=limits.placeholder_id,
            keeps_prefixes=copy_fn is not None,
            report=check_report(check, limits.vocab_size, report, top_n, max_kept),
            backend=Backend.resolve(check, implementation),
        )
        self._shapes = [Shape.BUDGET]
        if check.flag("decode_shape", decode_shape) and max_slots <= token_budget:
            self._shapes.append(Shape.DECODE)
            self._shapes += [Shape.DRAFTS] * (max_slots < config.max_draws < token_budget)
        order = SamplingSettings(
            min_p_first=check.flag("min_p_first", min_p_first),
            top_p_first=check.flag("top_p_first", top_p_first),
        )
        model = Model(
            pinned(check, "model_fn", model_fn), pinned(check, "head_fn", head_fn), params
        )
        idle = (
            idle_row(limits, order, data),
            idle_rules(check, limits, rules),
            SlotProgress.idle(limits, max_slots),
        )
        copier = None if copy_fn is None else pinned(check, "copy_fn", copy_fn)
        self._device = Device(config, limits, model, cache, copier, *idle)
        if vocabulary is not None:
            self._device.vocabulary = self._device.upload(check_vocabulary(check, vocabulary))
        for shape in self._shapes:
            self._device.trace_model(shape, self._items.blank(self._device))
        self._watched = Watched(params, self._device.model.params)
        self._jobs = Jobs(limits, max_slots, config.report, shares=copy_fn is not None)
        self._steps = Steps(self._device, self._jobs, self._items, self._shapes)
        self.automaton = automaton
        self._seeds = Seeds(seed)

    @staticmethod
    def from_model(
        forward: ForwardFn,
        head_fn: HeadFn,
        params: Any,
        cache: Any,
        *,
        check: bool = True,
        **keywords: Any,
    ) -> "Batcher":
        """A batcher for an ordinary model, which runs one sequence with one sequence's cache.

        The model must be causal, and its cache must keep every position. It may get padding after
        its real tokens, a position that it has run before, and the cache of an earlier request.
        `start + T` never passes `max_len`. Requests share prefixes, with no `copy_fn` of yours.

        Args:
            forward: `(params, cache, tokens[T], start) -> (hidden[T, D], cache)`, which runs tokens
                at the positions from the int32 scalar `start` on. If the batcher has `data`, the
                request's is a fifth argument.
            head_fn: As for `Batcher`.
            params: Likewise.
            cache: An empty cache for one sequence of `max_len` tokens. Each slot gets a copy.
            check: Whether to run `check` on the new batcher.
            **keywords: Those of `Batcher`, except `encoder`. `max_slots`, `max_len`, `token_budget`
                and `vocab_size` are required.
        """
        checks = Checks("Batcher.from_model")
        if keywords.get("encoder") is not None:
            need = "None, since forward takes only ids. For images, build a Batcher from a model_fn"
            raise checks.error("encoder", "an encoder", need)
        for name in sorted({"max_slots", "max_len", "token_budget"} - keywords.keys()):
            raise TypeError(f"{checks.op}: missing the required keyword argument {name!r}.")
        slots, max_len, budget = (
            checks.static_int(name, keywords.get(name), low=1)
            for name in ("max_slots", "max_len", "token_budget")
        )
        max_draft = min(checks.static_int("max_draft", keywords.get("max_draft", 0)), budget - 1)
        run = functools.partial(run_packed, Sizes(max_len, budget, max_draft))
        model_fn = jax.tree_util.Partial(run, Callback.of(checks, "forward", forward))
        keywords = {"copy_fn": copy_slot, **keywords}
        batcher = Batcher(model_fn, head_fn, params, stacked(cache, slots), **keywords)
        if checks.flag("check", check):
            batcher.check()
        return batcher

    @property
    def pending(self) -> int:
        """The number of requests that are queued or running."""
        return len(self._jobs)

    @property
    def params(self) -> Any:
        """The weights. Between steps, set them or any leaf, keeping their shapes and dtypes."""
        self._notice_edits()
        return self._watched.shown

    @params.setter
    def params(self, params: Any) -> None:
        self._use(params, params)

    @property
    def cache(self) -> Any:
        """The model's cache, which is valid until the next step. Set one after a failure."""
        return self._device.cache

    @cache.setter
    def cache(self, cache: Any) -> None:
        self._device.set_cache(cache)
        self._jobs.forget_prefixes()
        self._steps.failure = None

    @property
    def automaton(self) -> Automaton | None:
        """The automaton. Set it only while no request uses it. Equal shapes compile nothing."""
        return self._automaton

    @automaton.setter
    def automaton(self, automaton: Automaton | None) -> None:
        check = Checks("Batcher")
        if automaton is not None:
            check_automaton(check, automaton, self._limits.vocab_size)
        if users := [job.request_id for job in self._jobs if job.has_automaton]:
            need = "set only while no pending request uses it, so finish or cancel those first"
            raise check.error("automaton", f"one while request {users[0]} is pending", need)
        self._automaton, device = automaton, self._device
        guide = None if automaton is None else guide_of(automaton, device.config.backend)
        device.guide = device.upload(guide)
        self._starts: list[int] = jax.device_get(automaton.starts).tolist() if automaton else []

    def warmup(self) -> None:
        """Compiles every program, so that no later request, bitmask or weights compile any.

        It runs each shape of step with all its rows unused. `encode_fn` is not called.
        """
        self._require_cache("warmup")
        self._items.warmup(self._limits)
        seeds: list[Any] = [jax.random.key(0), jax.random.PRNGKey(0), np.zeros(2, np.uint32)]
        for seed in seeds:
            key_data(Checks("Batcher", batch=()), seed)
        self._keys_after(self._device.idle, drawn=0)
        self._seeds.key_data(0)
        with self._steps.noticing_failure():
            self._device.rehearse(self._shapes, self._items.blank(self._device))

    def check(self) -> None:
        """Tests that the model gives a prompt the same logits however this batcher runs it.

        It runs a few prompts whole and in chunks, beside others, in a slot with stale contents,
        from a shared prefix, after a rejected draft, and twice up to `max_len`. The batcher must be
        idle. It is usable afterwards, and has forgotten its prefixes.

        Raises:
            ValueError: The logits differ by more than rounding. It names the likely cause.
        """
        self._require_idle("check")
        self._notice_edits()
        self._jobs.forget_prefixes()
        with self._steps.noticing_failure():
            check_model(self._device, self._limits, self._shapes, self._items.blank(self._device))

    def run(self, requests: Iterable[Request]) -> Generation:
        """Runs requests to their ends, and returns a row for each, in their order.

        The rows are padded to the longest with -1, and `state` is None. A request that ends in
        `Finish.ERROR` keeps its row. If `run` raises, none of the requests is left pending.

        Raises:
            ValueError, TypeError: A request can never run. None has started.
            RuntimeError: The batcher has other requests pending, or has lost its cache.
        """
        self._require_idle("run")
        if not isinstance(requests, Iterable):
            got = type(requests).__name__
            raise Checks("Batcher.run").type_error("requests", got, "a list of jaxdecode.Request")
        first, jobs = self._jobs.submitted, list[Job]()
        for index, request in enumerate(requests):
            try:
                jobs.append(self._job(request, first + index))
            except (TypeError, ValueError) as error:
                why = str(error).removeprefix("Batcher.submit: ")
                raise type(error)(f"Batcher.run: in requests[{index}], {why}") from None

        def outcomes() -> Iterator[Outcome]:
            while self.pending:
                self._notice_edits()
                if outcome := self._steps.step(ahead=True):
                    yield outcome

        ids = range(first, first + len(jobs))
        scored = [len(job.row.prompt) for job in jobs if job.row.scores_prompt]
        try:
            for job in jobs:
                self._jobs.add(job)
            return generation_of(outcomes(), ids, scored, self._device.config.report)
        except BaseException:  # Ctrl-C may have left a slot half filled, which no `cancel` finds.
            self._jobs.clear()
            self._device.state.clear()
            raise
        finally:
            self._steps.discard()

    def submit(self, request: Request) -> int:
        """Queues a request and returns its id. Ids count up from 0.

        Raises:
            ValueError, TypeError: The request can never run. The other requests are unaffected.
            RuntimeError: The model has failed, and no cache has been set since.
        """
        self._require_cache("submit")
        self._jobs.add(job := self._job(request, self._jobs.submitted))
        return job.request_id

    def cancel(self, request_id: int) -> bool:
        """Drops a request, which gets no further events. Returns False if it is not pending."""
        job = self._jobs.get(request_id)
        if job is not None and job.slot is not None:
            held = self._jobs.prefixes.held(job.slot) if self._jobs.prefixes else 0
            self._device.state.empty(job.slot, held)
        return self._jobs.drop(request_id)

    def draft_keys(self, request_id: int) -> jax.Array:
        """The keys of a pending request's next `max_draft` draws.

        A drafter that gives them to `sample`, with the request's settings, guesses right far more
        often than with keys of its own.
        """
        check = Checks("Batcher.draft_keys")
        if (job := self._jobs.get(self._request_id(check, "request_id", request_id))) is None:
            raise check.error("request_id", str(request_id), "that of a pending request")
        return self._keys_after(job.row, self._jobs.drawn(job))

    def step(
        self,
        *,
        bitmasks: Mapping[int, Any] | None = None,
        drafts: Mapping[int, ArrayLike] | None = None,
    ) -> StepReport:
        """Fills the free slots from the queue, and runs the model once if there is any work.

        If the model fails while it runs, its cache is lost. The running requests then end with
        `Finish.ERROR`, and `StepReport.error` has the cause. If `step` raises, as when the model
        fails while it is traced, call it again with the same masks: no token is lost or repeated.

        Args:
            bitmasks: By request id, a bitmask of the tokens that it may draw next, as for
                `apply_token_mask`. A mask is kept until that draw, which takes no draft. One that
                allows only EOS ids overrides `min_new_tokens`. One for an ended request is ignored.
            drafts: By request id, a guess at its next tokens, for this step and in place of its
                own. It is cut to `max_draft` and the spare budget, and the output is the same as
                without it. One for a request that has ended, has yet to draw a token or has a mask
                is ignored.

        Raises:
            ValueError, TypeError: A bitmask, a draft or `params` is bad. Nothing has changed.
            RuntimeError: The model has failed, and no cache has been set since.
        """
        if not self._jobs.failed:
            self._require_cache("step")
        masks = self._by_job("bitmasks", bitmasks, check_bitmask)
        guesses = self._by_job("drafts", drafts, check_draft)
        if drafts and not self._takes_drafts:
            need = "left out, since this batcher has max_draft=0. Build it with max_draft above 0"
            raise Checks("Batcher.step").error("drafts", f"{len(drafts)} of them", need)
        self._notice_edits()
        self._jobs.masks.update((job.request_id, mask) for job, mask in masks)
        outcome, steps = None, self._steps
        try:
            if steps.failure is None:
                outcome = steps.step(guesses)
        except Exception as error:
            if steps.failure is not error:
                raise
            logging.exception("The model of a Batcher failed, and its running requests have ended.")
        failed, self._jobs.failed = self._jobs.failed, []
        return step_report(outcome, failed, self._device.config.report, steps.failure)

    def _job(self, request: Request, request_id: int) -> Job:
        key = self._seeds.key_data(request_id)
        row = request_row(request, key, self._limits, self._device.idle, self._starts)
        payloads = {index: payload for index, (_, payload) in enumerate(request.items)}
        rules = request_rules(request, self._limits, self._device.idle_rules)
        shared = shared_prompt(request, row)
        if row.scores_prompt:
            self._device.try_scoring(self._items.blank(self._device))
        return Job(request_id, row, int(row.prompt_len), rules, shared, payloads)

    def _by_job(
        self, name: str, given: Mapping[int, Any] | None, checked: Callable[[str, Any, int], T]
    ) -> list[tuple[Job, T]]:
        """An argument of `step`, for the requests that are pending."""
        if given is None:
            return []
        check, pairs = Checks("Batcher.step"), []
        if not isinstance(given, Mapping):
            raise check.type_error(name, type(given).__name__, "a mapping from request id to array")
        for key, value in given.items():
            request_id = self._request_id(check, f"a key of {name}", key)
            if job := self._jobs.get(request_id):
                own = checked(f"{name}[{request_id}]", value, self._limits.vocab_size)
                pairs.append((job, own))
        return pairs

    def _request_id(self, check: Checks, name: str, value: object) -> int:
        request_id = check.static_int(name, value, high=np.iinfo(np.int64).max)
        if request_id >= self._jobs.submitted:
            raise check.error(name, str(value), "an id that submit has returned")
        return request_id

    def _keys_after(self, row: Slots, drawn: int) -> jax.Array:
        return next_keys(*jax.device_put((row.key_data, np.int32(drawn))), self._limits.max_draft)

    def _notice_edits(self) -> None:
        if edits := self._watched.edits():
            self._use(*edits)

    def _use(self, given: Any, params: Any) -> None:
        self._device.set_params(params)
        self._watched = Watched(given, self._device.model.params)
        self._jobs.forget_prefixes()
        for job in self._jobs.running.values():
            job.encoded.clear()

    def _require_idle(self, method: str) -> None:
        self._require_cache(method)
        if self.pending:
            raise RuntimeError(
                f"Batcher.{method}: the batcher must be idle, and has {self.pending} requests "
                "pending. Finish them with step, or cancel them."
            )

    def _require_cache(self, method: str) -> None:
        if self._steps.failure is not None:
            raise RuntimeError(
                f"Batcher.{method}: the cache was lost when the model failed. "
                "Set batcher.cache to a new one, and the queued requests will go on."
            ) from self._steps.failure
