"""Reads the generation settings of transformers 5.27 into the keywords of our loops."""

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxdecode.automata.vocabulary import Vocabulary, check_vocabulary
from jaxdecode.core.checks import INT32_MAX, ArrayLike, Checks
from jaxdecode.core.rule import Rule
from jaxdecode.rules import Epsilon, Eta, SequenceBias, TypicalP
from jaxdecode.xla.repeats import LONGEST_REPEAT

_DEFAULT_NEW_TOKENS = 20
_DEFAULT_TOP_K = 50
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_MAX_FORCED = 2**24  # A forced EOS takes a list with an entry for each new token.
# What would change the output and is not supported, with the values that turn each off.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "assistant_ensemble_weight": (),
    "constraints": (),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": (),
    "guidance_scale": (1,),
    "is_assistant": (False,),
    "max_time": (),
    "remove_invalid_values": (False,),
    "token_healing": (False,),
    "watermarking_config": (),
    # Whisper's timestamps, and its second tries at other temperatures.
    "compression_ratio_threshold": (),
    "condition_on_prev_tokens": (False,),
    "logprob_threshold": (),
    "no_speech_threshold": (),
    "return_timestamps": (False,),
}
# transformers reads the rest only in one mode.
_UNSUPPORTED_IN_SAMPLING: dict[str, tuple[Any, ...]] = {"top_h": ()}
_UNSUPPORTED_IN_BEAMS = {
    "diversity_penalty": (0,),
    "do_sample": (False,),
    "num_beam_groups": (1,),
}


def from_generation_config(
    config: Any, prompt_tokens: ArrayLike, *, vocabulary: Vocabulary | None = None
) -> dict[str, Any]:
    """The keywords that make `generate` or `beam_search` do what transformers would.

    What `config` leaves out takes transformers' default: greedy unless `do_sample`, and then
    `top_k` 50. Bookkeeping keys, `pad_token_id` and the keys that build a prompt are ignored.

    Args:
        config: A mapping, such as a `generation_config.json` holds, or a `GenerationConfig`.
        prompt_tokens: int[B, P], padded with -1. For an encoder-decoder it is the decoder's prompt.
            `max_length` and `min_length` count its width, P. It may be traced.
        vocabulary: A `Vocabulary`, which `stop_strings` needs. Beams do not support that setting.

    Returns:
        Keywords for `beam_search`, with `num_beams` among them, if that is over 1. Otherwise they
        are for `generate`.

    Raises:
        ValueError: A setting has the wrong type, or would change the output and is not supported.

    Example:
        >>> import jaxdecode
        >>> config = {"num_beams": 4, "max_length": 6, "forced_eos_token_id": 2}
        >>> keywords = jaxdecode.from_generation_config(config, [[5, 6, 7]])
        >>> keywords["num_beams"], keywords["max_new_tokens"], keywords["forced_tokens"]
        (4, 3, [-1, -1, 2])
    """
    check = Checks("from_generation_config")
    prompt_tokens = check.ints("prompt_tokens", prompt_tokens, "B P")
    read, width = _Reader(check, config), prompt_tokens.shape[1]
    read.refuse(_UNSUPPORTED)
    if isinstance(read.given.get("temperature"), list | tuple):
        raise read.wrong("temperature", "one number, since trying several is not supported")
    eos_ids = read.ids("eos_token_id", single=True)
    keywords = _mode(read) | _lengths(read, width) | _edits(read, eos_ids)
    if rules := _rules(read, is_sampled="top_k" in keywords):
        keywords["rules"] = rules
    if (texts := read.given.get("stop_strings", [])) != []:
        if "num_beams" in keywords:
            raise read.wrong("stop_strings", "left out, since it is not supported with beams")
        if vocabulary is None:
            raise read.wrong("stop_strings", "left out, unless you pass a vocabulary")
        texts = texts if isinstance(texts, list | tuple) else [texts]
        if not all(isinstance(text, str) for text in texts):
            raise read.wrong("stop_strings", "a string, or a list of them")
        keywords |= {"stop": list(texts), "vocabulary": check_vocabulary(check, vocabulary)}
    keywords |= {"prompt_tokens": prompt_tokens, "eos_ids": eos_ids}
    return keywords | _by_step(read, width, keywords["max_new_tokens"])


class _Reader:
    """The settings that are not None. Any mistake in one is a `ValueError` that names it."""

    def __init__(self, check: Checks, config: Any) -> None:
        if not isinstance(config, Mapping) and not hasattr(config, "to_dict"):
            need = "a mapping or a GenerationConfig. Read a file with json.load"
            raise check.type_error("config", type(config).__name__, need)
        given = config if isinstance(config, Mapping) else config.to_dict()
        self.check = check
        self.given = {name: value for name, value in given.items() if value is not None}

    def wrong(self, name: str, need: str) -> ValueError:
        return self.check.error(name, _shown(self.given[name]), need)

    def refuse(self, settings: Mapping[str, tuple[Any, ...]], when: str = "") -> None:
        for name, off in settings.items():
            if name in self.given and self.given[name] not in off:
                choices = "left out" + "".join(f" or {value}" for value in off)
                raise self.wrong(name, f"{choices}, since it is not supported{when}")

    def integer(self, name: str, default: int, low: int = 0, high: int = INT32_MAX) -> int:
        """transformers takes a whole float too."""
        value = self.given.get(name, default)
        if name in self.given and not (
            _is_number(value) and low <= value <= high and value % 1 == 0
        ):
            raise self.wrong(name, f"an integer from {max(low, 0)} to {high}")
        return int(value)

    def count(self, name: str, default: int, high: int = INT32_MAX) -> int:
        """An integer that is off at 0 or below."""
        return max(self.integer(name, default, -INT32_MAX, high), 0)

    def number(self, name: str, default: float, low: float, high: float = math.inf) -> float:
        value = self.given.get(name, default)
        if not (_is_number(value) and abs(value) <= _FLOAT32_MAX and low <= value <= high):
            bounds = f" from {low} to {high}" if high < math.inf else f" of at least {low}"
            raise self.wrong(name, "a finite float32" + bounds * (low > -math.inf))
        return float(value)

    def flag(self, name: str, *others: str) -> Any:
        value = self.given.get(name, False)
        if not (isinstance(value, bool | np.bool_) or (isinstance(value, str) and value in others)):
            raise self.wrong(name, " or ".join(map(repr, (True, False, *others))))
        return value

    def ids(self, name: str, *, single: bool = False) -> list[int]:
        """A list of ids. If it may be a `single` one, that needs no list."""
        value = self.given.get(name, [])
        if not _is_ids(value := [value] if single and _is_integer(value) else value):
            raise self.wrong(name, "a token id, or " * single + "a list of token ids")
        return list(map(int, value))


def _mode(read: _Reader) -> dict[str, Any]:
    num_beams, samples = read.integer("num_beams", 1, low=1), read.flag("do_sample")
    if read.integer("num_return_sequences", 1, low=1) > num_beams:
        need = f"at most num_beams = {num_beams}. For more samples, repeat the prompt's row"
        raise read.wrong("num_return_sequences", need)
    if num_beams > 1:
        read.refuse(_UNSUPPORTED_IN_BEAMS, " with num_beams")
        return {
            "num_beams": num_beams,
            "length_penalty": read.number("length_penalty", 1.0, -math.inf),
            "early_stopping": read.flag("early_stopping", "never"),
        } | ({"renormalize": True} if read.flag("renormalize_logits") else {})
    top_k = read.count("top_k", _DEFAULT_TOP_K)
    if not samples:
        if top_k > 1:  # With a penalty, that would be contrastive search.
            read.refuse({"penalty_alpha": (0,)})
        return {"temperature": 0}
    read.refuse(_UNSUPPORTED_IN_SAMPLING)
    return {
        "temperature": read.number("temperature", 1.0, 0),
        "top_k": top_k,
        "top_p": read.number("top_p", 1.0, 0, 1),
        "min_p": read.number("min_p", 0.0, 0, 1),
    }


def _lengths(read: _Reader, width: int) -> dict[str, Any]:
    """Where both are given, a count of new tokens overrides a length."""
    room = read.count("max_length", width + _DEFAULT_NEW_TOKENS) - width
    if (most := read.integer("max_new_tokens", room, low=1)) < 1:
        raise read.wrong("max_length", f"over the prompt's {width} tokens, or give max_new_tokens")
    fewest = read.count("min_new_tokens", read.count("min_length", 0) - width)
    return {"max_new_tokens": most, "min_new_tokens": fewest}


def _edits(read: _Reader, eos_ids: list[int]) -> dict[str, Any]:
    keywords: dict[str, Any] = {}
    if (repetition := read.number("repetition_penalty", 1.0, 1e-6)) != 1:
        keywords["repetition"] = repetition
    if size := read.count("no_repeat_ngram_size", 0, LONGEST_REPEAT):
        keywords["no_repeat_ngram"] = size
    if biases := {ids[0]: bias for ids, bias in _biases(read).items() if len(ids) == 1}:
        keywords |= {"bias_ids": list(biases), "bias": list(biases.values())}

    words = read.given.get("bad_words_ids", [])
    if not (isinstance(words, list | tuple) and all(map(_is_ids, words))):
        raise read.wrong("bad_words_ids", "a list of lists of token ids")
    # transformers will not have an EOS for a bad word, though it will suppress one.
    words = [list(word) for word in words if not (len(word) == 1 and word[0] in eos_ids)]
    if words := words + [[token] for token in read.ids("suppress_tokens")]:
        keywords["bad_words"] = words
    return keywords


def _rules(read: _Reader, *, is_sampled: bool) -> list[Rule]:
    rules: list[Rule] = []
    if biases := {ids: bias for ids, bias in _biases(read).items() if len(ids) > 1}:
        rules.append(SequenceBias(list(biases), list(biases.values())))
    if is_sampled:
        if (mass := read.number("typical_p", 1.0, 0)) < 1:
            rules.append(TypicalP(mass))
        for name, rule in (("epsilon_cutoff", Epsilon), ("eta_cutoff", Eta)):
            if 0 < (cutoff := read.number(name, 0.0, -math.inf)) < 1:
                rules.append(rule(cutoff))
    return rules


def _biases(read: _Reader) -> dict[tuple[int, ...], float]:
    """Of two biases for one sequence, the later counts."""
    given = read.given.get("sequence_bias", [])
    need = "a list of [[token ids], bias] pairs"
    if not isinstance(given, Mapping | list | tuple):
        raise read.wrong("sequence_bias", need)
    biases = {}
    for pair in given.items() if isinstance(given, Mapping) else given:
        match pair:
            case [ids, bias] if _is_ids(ids) and ids and _is_bias(bias):
                biases[tuple(map(int, ids))] = float(bias)
            case _:
                raise read.wrong("sequence_bias", need)
    return biases


def _by_step(read: _Reader, width: int, most: int) -> dict[str, Any]:
    """The tokens that are forced or banned at one step."""

    def forced_id(name: str) -> int:
        if len(ids := set(read.ids(name, single=True))) > 1:
            raise read.wrong(name, "one token id, since a choice of several is not supported")
        return ids.pop() if ids else -1

    first, last = forced_id("forced_bos_token_id"), forced_id("forced_eos_token_id")
    if read.flag("_from_model_config") and read.flag("force_bos_token_to_be_generated"):
        first = forced_id("bos_token_id")  # How the first BART checkpoints said it.
    forced = [first] if first >= 0 and width == 1 else []
    keywords: dict[str, Any] = {}
    if banned := read.ids("begin_suppress_tokens"):
        keywords["banned_tokens"] = [[], banned] if forced else [banned]
    if last >= 0:
        if most > _MAX_FORCED:
            length = "max_new_tokens" if "max_new_tokens" in read.given else "max_length"
            raise read.wrong(length, f"at most {_MAX_FORCED} new tokens, with forced_eos_token_id")
        forced = [*(forced + [-1] * most)[: most - 1], last]
    return keywords | ({"forced_tokens": forced} if forced else {})


def _shown(value: Any) -> str:
    try:
        return f"{value!r:.60}"
    except ValueError:  # Python refuses to print an integer of thousands of digits.
        return "a huge number"


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _is_bias(value: Any) -> bool:
    """A float below float32's range bans its token, as -inf does."""
    return (
        _is_number(value)
        and value <= _FLOAT32_MAX
        and (value >= -_FLOAT32_MAX or isinstance(value, float))
    )


def _is_integer(value: Any) -> bool:
    return _is_number(value) and isinstance(value, numbers.Integral)


def _is_ids(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        _is_integer(x) and 0 <= x <= INT32_MAX for x in value
    )
