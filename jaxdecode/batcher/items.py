"""Encodes a batcher's items, such as image tiles, just before the step that runs them."""

import jax
import numpy as np

from jaxdecode.batcher.device import Device
from jaxdecode.batcher.jobs import Job, Jobs
from jaxdecode.batcher.limits import Limits
from jaxdecode.batcher.request import ItemEncoder
from jaxdecode.core.checks import Checks
from jaxdecode.ops.split_fuse import locate_items


class ItemRows:
    """Makes `PackedBatch.item_rows`, which is None without an `encoder`."""

    def __init__(self, check: Checks, encoder: ItemEncoder | None, token_budget: int) -> None:
        self.placeholder_id, self.max_items = -1, 0
        self.budget: int | None = None
        self._encoder = encoder
        self._blank: jax.Array | None = None
        if encoder is None:
            return
        if not isinstance(encoder, ItemEncoder):
            raise check.type_error("encoder", type(encoder).__name__, "a jaxdecode.ItemEncoder")
        if not callable(encoder.encode_fn):
            got = type(encoder.encode_fn).__name__
            raise check.type_error("encoder.encode_fn", got, "a function")
        self.placeholder_id = check.static_int("encoder.placeholder_id", encoder.placeholder_id)
        self.max_items = check.static_int("encoder.max_items", encoder.max_items)
        if encoder.item_budget is not None:
            self.budget = check.static_int("encoder.item_budget", encoder.item_budget, low=1)
        self._shape = token_budget, check.static_int("encoder.width", encoder.width)

    def warmup(self, limits: Limits) -> None:
        """Compiles what `submit` runs on a prompt with items."""
        for width in limits.widths if self.max_items else ():
            prompt, lens = np.zeros(width, np.int32), np.zeros(self.max_items, np.int32)
            locate_items(prompt, lens, placeholder_id=self.placeholder_id)

    def blank(self, device: Device) -> jax.Array | None:
        """The rows of a step with no items."""
        if self._encoder is not None and self._blank is None:
            self._blank = device.upload(np.zeros(self._shape, self._encoder.dtype))
        return self._blank

    def encode(self, device: Device, jobs: Jobs) -> jax.Array | None:
        """The rows of the coming step."""
        if self._encoder is None or not any(job.payloads for job in jobs.prefilling.values()):
            return self.blank(device)
        plan = device.plan()  # Payloads stay on the host, so it looks ahead.
        if not plan.new_items.any():
            return self.blank(device)
        # Put together on the device, each new length of item would compile a program.
        rows = np.zeros(self._shape, self._encoder.dtype)
        for slot, index in np.argwhere(plan.new_items).tolist():
            job = jobs.running[slot]
            try:
                encoded = self._encoded(device, job, index)
            except Exception as error:
                # It would fail again in every step, and so hold up all the others.
                device.state.empty(slot)
                jobs.fail(job)
                error.add_note(f"Request {job.request_id} has ended. The others can go on.")
                raise
            first = np.argmax((plan.slots == slot) & (plan.positions == job.row.item_starts[index]))
            rows[first : first + len(encoded)] = encoded
        return device.upload(rows)

    def _encoded(self, device: Device, job: Job, index: int) -> np.ndarray:
        assert self._encoder is not None
        if index not in job.encoded:  # It is, if the step is being tried again.
            rows = self._encoder.encode_fn(device.model.params, job.payloads[index])
            shape = f"{job.row.item_lens[index]} {self._shape[1]}"
            rows = Checks("Batcher").data("the rows from encode_fn", rows, shape)
            job.encoded[index] = jax.device_get(rows)
        return job.encoded[index]
