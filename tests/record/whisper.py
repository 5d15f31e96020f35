"""Writes tests/data/whisper_tiny.json, from speech.wav, which espeak-ng spoke."""

import json
import wave
from pathlib import Path

import numpy as np
import transformers

NAME, DATA = "openai/whisper-tiny", Path(__file__).parents[1] / "data"

with wave.open(str(DATA / "speech.wav")) as file:
    samples = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 2**15
features = transformers.AutoFeatureExtractor.from_pretrained(NAME)(
    samples, sampling_rate=16_000, return_tensors="pt"
)
model = transformers.WhisperForConditionalGeneration.from_pretrained(NAME)
options = {"language": "en", "task": "transcribe", "force_unique_generate_call": True}
tokens = model.generate(features.input_features, return_timestamps=True, **options)[0, 3:].tolist()
record = {"source": f"transformers {transformers.__version__}, {NAME}", "tokens": tokens}
(DATA / "whisper_tiny.json").write_text(json.dumps(record) + "\n")
